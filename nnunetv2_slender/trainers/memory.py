"""Deciding whether a training step fits on a device without gradient checkpointing."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import distributed

from nnunetv2_slender.architectures.fast.allocator import memory_limit

# Intermediate gradients and allocator fragmentation, relative to the tensors that the forward pass saves.
_OVERHEAD_FACTOR = 1.3
# For cuDNN's workspace, the data loaders' batches and similar allocations.
_RESERVED_BYTES = 2**30
# The loss saves about a dozen float32 values for each class and voxel.
_LOSS_BYTES = 48


def estimate_step_bytes(
    network: Any, batch_size: int, patch_size: Sequence[int], class_count: int, is_half_precision: bool
) -> int:
    """Return an upper estimate of the memory that a step needs in addition to the network's weights."""
    feature_bytes = network.compute_conv_feature_map_size(patch_size) * (2 if is_half_precision else 4)
    loss_bytes = _LOSS_BYTES * class_count * math.prod(patch_size)
    gradient_and_momentum_bytes = 2 * sum(parameter.nbytes for parameter in network.parameters())
    return int(_OVERHEAD_FACTOR * batch_size * (feature_bytes + loss_bytes)) + gradient_and_momentum_bytes


def get_available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return max(0, torch.cuda.mem_get_info(device)[0] - _RESERVED_BYTES)
    free_bytes = psutil.virtual_memory().available  # Apple's GPUs share the host's memory.
    if sys.platform == "linux":
        free_bytes = min(free_bytes, memory_limit() - psutil.Process().memory_info().rss)
    return max(0, free_bytes - _RESERVED_BYTES)


def decide_gradient_checkpointing(step_bytes: int, device: torch.device, is_ddp: bool) -> tuple[bool, str]:
    """Return whether a step of `step_bytes` needs gradient checkpointing, and the reason."""
    free_bytes = get_available_bytes(device)
    if is_ddp:  # All ranks must agree, because a recomputed SyncBatchNorm communicates again.
        worst_case = torch.tensor([step_bytes, -free_bytes], device=device)
        distributed.all_reduce(worst_case, distributed.ReduceOp.MAX)
        step_bytes, free_bytes = worst_case.abs().tolist()
    reason = (
        f"a step needs about {step_bytes / 1e9:.1f} GB without it, and {free_bytes / 1e9:.1f} GB are free"
    )
    return step_bytes > free_bytes, reason


def reset_grad_scaler(grad_scaler: torch.amp.GradScaler, device: torch.device) -> torch.amp.GradScaler:
    """Return a copy for retrying a step. `grad_scaler` would reject unscaling gradients twice."""
    new_scaler = torch.amp.GradScaler(device.type)
    new_scaler.load_state_dict(grad_scaler.state_dict())
    return new_scaler
