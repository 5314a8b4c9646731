"""An nnU-Net v2 plugin for segmenting thin structures."""

__version__ = "0.1.0.dev0"
