"""Features of shape ``(batch, channels, *spatial)``, stored with the channels last."""

import torch
from torch import Tensor


def last_layout(x: Tensor) -> torch.memory_format:
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def channels_last(x: Tensor) -> Tensor:
    # Not x.contiguous(), which takes a single channel to be in either layout already.
    return x if x.stride(1) == 1 else x.clone(memory_format=last_layout(x))


def dense(x: Tensor) -> Tensor:
    """Without gaps, too, as gradients may have them."""
    return x.contiguous(memory_format=last_layout(x))


def voxels(x: Tensor) -> Tensor:
    """``(voxels, channels)``, which is a view if x is dense."""
    return dense(x).movedim(1, -1).view(-1, x.shape[1])


def empty_like(x: Tensor, channels: int) -> Tensor:
    """For a layer's result, which must not be a view: that would slow the in-place layers after it."""
    shape = (x.shape[0], channels, *x.shape[2:])
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=last_layout(x))
