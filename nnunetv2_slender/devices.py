"""Choosing the device that nnU-Net's commands are told to use."""

import torch

from nnunetv2_slender.errors import SlenderError


def best_device() -> str:
    """The value for `-device`: "cuda", "mps" or "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and _mps_has_3d_layers() else "cpu"


def chosen_device(wanted: str | None) -> str:
    if (wanted == "cuda" and not cuda_gpus()) or (wanted == "mps" and not torch.backends.mps.is_available()):
        raise SlenderError(f"PyTorch finds no {wanted.upper()} GPU. Give -device cpu.")
    return wanted or best_device()


def cuda_gpus() -> int:
    return torch.cuda.device_count()


def _mps_has_3d_layers() -> bool:
    """They came to Apple's GPUs one by one, with releases of PyTorch and macOS."""
    layers = torch.nn.Sequential(torch.nn.ConvTranspose3d(1, 1, 2, 2), torch.nn.MaxPool3d(3, 1, 1))
    try:
        layers.to("mps")(torch.ones(1, 1, 2, 2, 2, device="mps")).sum().backward()
    except RuntimeError:
        return False
    return True
