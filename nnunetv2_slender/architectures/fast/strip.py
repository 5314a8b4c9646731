"""Depthwise convolutions along one axis, on channels-last float32.

oneDNN's fast depthwise kernels are 2D, and a strip does not mind if the axes on either side of it are merged.
"""

import math
from typing import Any

import torch
from torch import Tensor

from nnunetv2_slender.architectures.fast import pointwise
from nnunetv2_slender.architectures.fast.layout import dense, voxels


def _upright(weight: Tensor, x: Tensor) -> tuple[int, int, int]:
    """The size of x as a batch of images, down whose columns the strip runs."""
    axis = 2 + weight.shape[2:].index(max(weight.shape[2:]))
    return -1, x.shape[axis], math.prod(x.shape[axis + 1 :])


def _images(x: Tensor, size: tuple[int, int, int]) -> Tensor:
    return voxels(x).view(*size, x.shape[1]).movedim(-1, 1)


def _along(x: Tensor, weight: Tensor) -> Tensor:
    count, height, width = _upright(weight, x)
    # This kernel runs along rows. That of the weight gradient is 25 times as fast with the strip upright.
    size, taps = ((count, height, width), (-1, 1)) if width > 1 else ((count, 1, height), (1, -1))
    kernel = weight.reshape(x.shape[1], 1, *taps)
    padding = [n // 2 for n in kernel.shape[2:]]
    y = torch.mkldnn_convolution(_images(x, size), kernel, None, padding, (1,), (1,), x.shape[1])
    return voxels(y).view(x.shape[0], *x.shape[2:], -1).movedim(-1, 1)


def _gradients(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    size, kernel = _upright(weight, x), weight.reshape(x.shape[1], 1, -1, 1)
    options = ((1, 1), (kernel.shape[2] // 2, 0), (1, 1), False, (0, 0), x.shape[1], (False, True, False))
    of_kernel = torch.ops.aten.convolution_backward(
        _images(gradient, size), _images(x, size), kernel, None, *options
    )
    return _along(gradient, weight.flip(*range(2, weight.ndim))), of_kernel[1].reshape(weight.shape)


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _along(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return _gradients(dense(gradient), *ctx.saved_tensors)


class Separable(torch.autograd.Function):
    """A strip and then a 1x1 convolution. What lies between them is cheaper to compute again than to keep."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, depthwise: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, depthwise, weight)
        return pointwise.product(_along(x, depthwise), weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, depthwise, weight = ctx.saved_tensors
        gradient = dense(gradient)
        of_pointwise = pointwise.parameter_gradients(gradient, _along(x, depthwise), ctx.needs_input_grad[3])
        return *_gradients(pointwise.product(gradient, weight.transpose(0, 1)), x, depthwise), *of_pointwise
