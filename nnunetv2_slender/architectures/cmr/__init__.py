"""The CMR U-Net of Liu et al. 2025, doi:10.20517/ir.2025.42."""
