"""Cross-validation: nnU-Net's commands as jobs, run here or on Slurm."""
