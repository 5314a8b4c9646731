"""The networks that the CMR paper compares with, from their libraries, fitted to nnU-Net's plans."""
