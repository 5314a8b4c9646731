"""nnU-Net's files: checkpoints, training logs, and the differences between its versions."""
