"""Convolutions that pick a good kernel for channels-last features on a CPU, and are PyTorch's otherwise."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunetv2_slender.architectures.fast import direct, patches, pointwise, strip, winograd
from nnunetv2_slender.architectures.fast.layout import channels_last, last_layout
from nnunetv2_slender.architectures.fast.machine import computes_in_float32, is_on_fast_path
from nnunetv2_slender.architectures.fast.patches import Geometry


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Any = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """``conv2d`` or ``conv3d``."""
    plain = functional.conv2d if weight.ndim == 4 else functional.conv3d
    if not is_on_fast_path(x) or isinstance(padding, str):
        return plain(x, weight, bias, stride, padding, dilation, groups)
    kernel = weight.shape[2:]
    if max(kernel) == 1 and max(stride) > 1 and max(padding) == 0:
        # With a stride and few channels, oneDNN's 1x1 kernel writes past its weight gradient.
        picked = x[(slice(None),) * 2 + tuple([slice(None, None, n) for n in _each_axis(stride, x)])]
        x, stride = picked.clone(memory_format=last_layout(x)), (1,)
    if computes_in_float32(x):
        geometry = Geometry(*[_each_axis(numbers, x) for numbers in (stride, padding, dilation)])
        if groups > 1:
            return direct.convolved(x, weight, bias, geometry, groups)
        return _ungrouped(x, weight, bias, geometry)
    # In bfloat16, oneDNN's backward pass is far slower with groups, and wrong if the kernel spans an axis.
    spans_an_axis = any(taps >= max(2, n) for taps, n in zip(kernel, x.shape[2:], strict=True))
    if (groups > 1 or spans_an_axis) and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            y = convolve(x.float(), weight, bias, stride, padding, dilation, groups)
        return y.to(torch.get_autocast_dtype("cpu"))
    return channels_last(plain(x, weight, bias, stride, padding, dilation, groups))


def _each_axis(numbers: Sequence[int], x: Tensor) -> tuple[int, ...]:
    return tuple(numbers) * ((x.ndim - 2) // len(numbers))


def _ungrouped(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if max(weight.shape[2:]) == 1 and max(geometry.padding) == 0:
        return pointwise.Convolution.apply(x, weight, bias)
    if winograd.pays(x, weight, geometry):
        return winograd.Convolution.apply(x, weight, bias, geometry.dilation[-1])
    is_deep = 2 * x.numel() <= weight.shape[:2].numel() * math.prod(geometry.stride)  # Two filters to a voxel
    if is_deep or x.shape[-1] <= geometry.stride[-1]:  # oneDNN can misread rows of a single step.
        return patches.convolved(x, weight, bias, geometry)
    return direct.Convolution.apply(x, weight, bias, geometry)


def separable_strip(x: Tensor, depthwise: Any, mixing: Any) -> Tensor:
    """``mixing(depthwise(x))``, for a depthwise strip without a bias and a 1x1 convolution."""
    if computes_in_float32(x):
        return strip.Separable.apply(x, depthwise.weight, mixing.weight, mixing.bias)
    if not (is_on_fast_path(x) and torch.is_autocast_enabled("cpu")):
        return mixing(depthwise(x))
    with torch.autocast("cpu", enabled=False):
        x = strip.Depthwise.apply(x.float(), depthwise.weight)
    return mixing(x)


class _Convolution:
    def _conv_forward(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class _Upsampling:
    """A transposed convolution whose kernel is its stride: each voxel becomes a block of its own."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not is_on_fast_path(x):
            plain = functional.conv_transpose2d if x.ndim == 4 else functional.conv_transpose3d
            return plain(x, self.weight, self.bias, self.stride)
        return patches.upsampled(x, self.weight, self.bias)


class AvgPool3d(nn.AvgPool3d):
    """PyTorch's leaves the layout. ResEnc's skips have it."""

    def forward(self, x: Tensor) -> Tensor:
        return channels_last(super().forward(x)) if is_on_fast_path(x) else super().forward(x)


class Conv2d(_Convolution, nn.Conv2d): ...


class Conv3d(_Convolution, nn.Conv3d): ...


class ConvTranspose2d(_Upsampling, nn.ConvTranspose2d): ...  # type: ignore[misc]


class ConvTranspose3d(_Upsampling, nn.ConvTranspose3d): ...  # type: ignore[misc]
