"""oneDNN's own convolution on channels-last float32, steered past its slow weight gradients."""

from typing import Any

import torch
from torch import Tensor

from nnunetv2_slender.architectures.fast.layout import dense, voxels
from nnunetv2_slender.architectures.fast.patches import Geometry, planes
from nnunetv2_slender.architectures.fast.pointwise import sum_over_voxels

# Up to here, as in a network's first layer, most of the kernel's vectors would be empty.
_FEW_CHANNELS = 4


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int = 1) -> Tensor:
    """``conv2d`` and ``conv3d`` would take a kernel that is several times slower for a single small tile."""
    stride, padding, dilation = geometry
    return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return convolved(x, weight, bias, geometry)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient, is_narrow = dense(gradient), x.shape[1] <= _FEW_CHANNELS
        of_x, of_weight = gradients(
            gradient, x, weight, ctx.geometry, (ctx.needs_input_grad[0], not is_narrow)
        )
        if is_narrow:
            of_weight = sum(
                sum_over_voxels(voxels(own), planes(sample, weight.shape[2:], ctx.geometry).flatten(1).T)
                for own, sample in zip(gradient.split(1), x.split(1), strict=True)
            )
        of_bias = voxels(gradient).sum(dim=0) if ctx.needs_input_grad[2] else None
        return of_x, of_weight.reshape(weight.shape), of_bias, None


def gradients(gradient: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: tuple[bool, bool]) -> Any:
    """Of x and of the weight. An image counts as a flat volume, for which the latter is twice as fast."""
    if x.ndim == 5:
        options = (*geometry, False, (0, 0, 0), 1, (*wanted, False))
        return torch.ops.aten.convolution_backward(gradient, x, weight, None, *options)[:2]
    gradient, x = (t.movedim(1, -1).unsqueeze(2).movedim(-1, 1) for t in (gradient, x))
    geometry = [(rows, unit, columns) for (rows, columns), unit in zip(geometry, (1, 0, 1), strict=True)]
    both = gradients(gradient, x, weight.unsqueeze(3), geometry, wanted)
    return [t.squeeze(3) if is_wanted else None for t, is_wanted in zip(both, wanted, strict=True)]
