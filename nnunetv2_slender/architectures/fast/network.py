"""Putting a network on the fast path."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nnunetv2_slender.architectures.fast import allocator, convolution, layout, machine, norm


def accelerate[Network: nn.Module](network: Network) -> Network:
    """Changes a network in place, and returns it. Its ``state_dict`` and its results stay the same.

    On a CPU it then works with the channels last, and in bfloat16 if the CPU has it, and the process keeps
    freed memory for the next pass. On other devices, and when compiled, it runs as before.
    """
    for module in network.modules():
        module.__class__ = _faster_class(module) or type(module)
    forward = vars(network).get("forward") or partial(type(network).forward, network)
    network.forward = partial(_forward, network, forward)
    return network


def _faster_class(module: Any) -> type | None:
    kind = type(module)
    if kind in (nn.Conv2d, nn.Conv3d) and module.padding_mode == "zeros":
        return getattr(convolution, kind.__name__)
    if kind in (nn.ConvTranspose2d, nn.ConvTranspose3d) and module.kernel_size == module.stride:
        is_plain = (
            max(*module.padding, *module.output_padding) == 0 and max(module.groups, *module.dilation) == 1
        )
        return getattr(convolution, kind.__name__) if is_plain else None
    if kind in (nn.InstanceNorm2d, nn.InstanceNorm3d) and module.affine and not module.track_running_stats:
        return getattr(norm, kind.__name__)
    if kind is nn.AvgPool3d:
        return convolution.AvgPool3d
    if kind is nn.GroupNorm and module.affine and module.num_groups == module.num_channels:
        return norm.GroupNorm
    return None


def _forward(network: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> Any:
    if not machine.suits_channels_last(x):
        return forward(x)
    if not getattr(network, "gradient_checkpointing", False):  # which is on because memory is short
        allocator.keep_freed_memory()
    halves = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and machine.uses_bfloat16()
    with torch.autocast("cpu", torch.bfloat16) if halves else nullcontext():
        logits = forward(layout.channels_last(x))

    def as_usual(own: Tensor) -> Tensor:
        return (own.float() if halves else own).contiguous()

    return as_usual(logits) if isinstance(logits, Tensor) else [as_usual(own) for own in logits]
