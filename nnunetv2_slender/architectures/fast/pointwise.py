"""1x1 convolutions on channels-last float32, as matrix products."""

import math
from typing import Any

import torch
from torch import Tensor

from nnunetv2_slender.architectures.fast.layout import dense, empty_like, voxels

# oneDNN's kernel is the faster one once the features outgrow the cache, if they fill its vectors.
_CACHED_VALUES = 2**19
_FEWEST_CHANNELS = 8
_VOXELS_IN_A_SUM = 1024


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() > _CACHED_VALUES and x.shape[1] >= _FEWEST_CHANNELS:
        return torch.mkldnn_convolution(x, weight, bias, (0,), (1,), (1,), 1)
    y, factors = empty_like(x, weight.shape[0]), (voxels(x), weight.flatten(1).T)
    if bias is None:
        torch.mm(*factors, out=voxels(y))
    else:
        torch.addmm(bias, *factors, out=voxels(y))
    return y


def sum_over_voxels(left: Tensor, right: Tensor) -> Tensor:
    """``left.T @ right``, in many short sums, which threads share better than a long one."""
    length = _VOXELS_IN_A_SUM * math.ceil(min(left.shape[1], right.shape[1]) / 32) ** 2
    whole = len(left) - len(left) % length
    total = left[whole:].T @ right[whole:]
    if whole:
        left, right = (matrix[:whole].unflatten(0, (-1, length)) for matrix in (left, right))
        total += (left.mT @ right).sum(dim=0)
    return total


def parameter_gradients(gradient: Tensor, x: Tensor, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    of_weight = sum_over_voxels(voxels(gradient), voxels(x))
    of_bias = voxels(gradient).sum(dim=0) if has_bias else None
    return of_weight.view(*of_weight.shape, *[1] * (x.ndim - 2)), of_bias


class Convolution(torch.autograd.Function):
    """`product`, with a faster backward pass than oneDNN's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient = dense(gradient)
        of_x = product(gradient, weight.transpose(0, 1)) if ctx.needs_input_grad[0] else None
        return of_x, *parameter_gradients(gradient, x, ctx.needs_input_grad[2])
