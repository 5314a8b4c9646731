"""Making nnU-Net datasets: converters and phantoms. Nothing here imports torch."""
