"""A front for nnU-Net's predictor, which takes files as they are."""
