"""Convolutions as one matrix product with the features' patches, on channels-last features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nnunetv2_slender.architectures.fast.layout import last_layout


class Geometry(NamedTuple):
    """Of a convolution, each with a number for every axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def planes(x: Tensor, kernel: Sequence[int], geometry: Geometry) -> Tensor:
    """``(channels * taps, batch, *spatial)``: the features as each tap of a kernel sees them."""
    x = functional.pad(x.transpose(0, 1), [n for n in geometry.padding[::-1] for _ in range(2)]).contiguous()
    for axis, (size, step, gap) in enumerate(zip(kernel, geometry.stride, geometry.dilation, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * gap + 1, step)
        x = x[..., ::gap] if gap > 1 else x
    dims = len(kernel)
    return x.permute(0, *range(2 + dims, x.ndim), *range(1, 2 + dims)).flatten(0, dims)


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """It rearranges the features instead of the weights, which is cheaper deep in a network."""
    seen = planes(x, weight.shape[2:], geometry)
    factors = weight.flatten(1), seen.flatten(1)
    y = torch.mm(*factors) if bias is None else torch.addmm(bias[:, None], *factors)
    return y.view(-1, *seen.shape[1:]).transpose(0, 1).clone(memory_format=last_layout(x))


def upsampled(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A transposed convolution whose kernel is its stride: each voxel becomes a block of its own."""
    dims, weight = x.ndim - 2, weight.movedim(1, -1)
    bias = None if bias is None else bias.expand(weight.shape[1:]).flatten()
    blocks = functional.linear(x.movedim(1, -1), weight.flatten(1).T, bias).unflatten(-1, weight.shape[1:])
    interleaved = blocks.permute(0, *[a + half for a in range(1, dims + 1) for half in (0, dims)], -1)
    size = [n * stride for n, stride in zip(x.shape[2:], weight.shape[1:-1], strict=True)]
    return interleaved.reshape(len(x), *size, -1).movedim(-1, 1)
