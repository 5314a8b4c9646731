"""Small pieces that every network shares, in 2D and 3D."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnunetv2_slender.architectures.fast.convolution import convolve

type Conv = nn.Conv2d | nn.Conv3d
type ConvOp = type[nn.Conv2d] | type[nn.Conv3d]


@dataclass(frozen=True)
class Layers:
    """Makes a network's kinds of layer.

    The fields have dynamic-network-architectures' names, with nnU-Net's usual choices as defaults.
    """

    conv_op: ConvOp
    conv_bias: bool = True
    norm_op: type[nn.Module] | Literal["instance"] | None = "instance"
    norm_op_kwargs: dict[str, Any] | None = None
    dropout_op: type[nn.Module] | None = None
    dropout_op_kwargs: dict[str, Any] | None = None
    nonlin: type[nn.Module] | None = nn.LeakyReLU
    nonlin_kwargs: dict[str, Any] | None = None

    def conv(
        self,
        inputs: int,
        outputs: int,
        kernel_size: int | Sequence[int] = 1,
        dilation: int = 1,
        **options: Any,
    ) -> Conv:
        """Padded so that it keeps the size, strides aside."""
        kernel = per_axis(self.conv_op, kernel_size)
        if any(size % 2 == 0 for size in kernel):
            raise ValueError(f"kernel_size must be odd, not {kernel_size}")
        padding: Any = tuple(size // 2 * dilation for size in kernel)
        options = {"bias": self.conv_bias, **options}
        return self.conv_op(inputs, outputs, kernel, padding=padding, dilation=dilation, **options)

    def norm(self, channels: int) -> nn.Module:
        if self.norm_op == "instance":
            op = nn.InstanceNorm2d if self._is_flat else nn.InstanceNorm3d
            return _optional(op, {"affine": True, **(self.norm_op_kwargs or {})}, channels)
        return _optional(self.norm_op, self.norm_op_kwargs, channels)

    def dropout(self) -> nn.Module:
        return _optional(self.dropout_op, self.dropout_op_kwargs)

    def activation(self) -> nn.Module:
        return _optional(self.nonlin, self.nonlin_kwargs)

    def max_pool(self, stride: Any) -> nn.Module:
        op = nn.MaxPool2d if self._is_flat else nn.MaxPool3d
        return op(stride, ceil_mode=True) if max(stride) > 1 else nn.Identity()

    def upsample(self, inputs: int, outputs: int, stride: Any) -> nn.Module:
        return (nn.ConvTranspose2d if self._is_flat else nn.ConvTranspose3d)(inputs, outputs, stride, stride)

    @property
    def _is_flat(self) -> bool:
        return spatial_dims(self.conv_op) == 2


def _optional(op: type[nn.Module] | None, kwargs: dict[str, Any] | None, *args: int) -> nn.Module:
    return nn.Identity() if op is None else op(*args, **(kwargs or {}))


def spatial_dims(conv_op: ConvOp) -> int:
    if conv_op not in (nn.Conv2d, nn.Conv3d):
        raise ValueError(f"conv_op must be torch.nn.Conv2d or torch.nn.Conv3d, not {conv_op!r}")
    return 2 if conv_op is nn.Conv2d else 3


def per_axis(conv_op: ConvOp, value: int | Sequence[int]) -> Any:
    """A tuple with one number for each spatial axis, from one for all or one each."""
    dims = spatial_dims(conv_op)
    values = tuple(value) if isinstance(value, Sequence) else (value,) * dims
    if len(values) != dims:
        raise ValueError(f"{conv_op.__name__} needs one number or {dims}, not {value}")
    return values


def spanned_axes(conv_op: ConvOp, kernel_size: int | Sequence[int]) -> list[int]:
    """The axes along which a stage looks. nnU-Net plans a kernel of 1 for those that are much coarser."""
    axes = [axis for axis, size in enumerate(per_axis(conv_op, kernel_size)) if size > 1]
    if not axes:
        raise ValueError(f"kernel_size must be at least 3 on one axis, not {kernel_size}")
    return axes


def spanning(conv_op: ConvOp, kernel_size: int | Sequence[int], size: int) -> tuple[int, ...]:
    """`size` along the axes that the kernel spans, and 1 along the others."""
    axes = spanned_axes(conv_op, kernel_size)
    return tuple(size if axis in axes else 1 for axis in range(spatial_dims(conv_op)))


def pointwise_over_concatenation(conv: Conv, parts: Sequence[Tensor]) -> Tensor:
    """`conv(torch.cat(parts, 1))` for a 1x1 convolution and equally wide parts, without that copy."""
    weights = conv.weight.chunk(len(parts), dim=1)
    total = convolve(parts[0], weights[0], conv.bias)
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        total = total + convolve(part, weight)
    return total


def padded(x: Tensor, multiples: Sequence[int]) -> Tensor:
    """With zeros after each spatial axis, up to the next multiple."""
    missing = [-n % multiple for n, multiple in zip(x.shape[2:], multiples, strict=True)]
    return nn.functional.pad(x, [n for end in missing[::-1] for n in (0, end)]) if max(missing) > 0 else x


def cropped(x: Tensor, size: Sequence[int]) -> Tensor:
    return x[(slice(None),) * 2 + tuple([slice(n) for n in size])]


def call(function: Callable[..., Tensor], *inputs: Any, checkpointed: bool) -> Tensor:
    """`function(*inputs)`. If checkpointed, it keeps only the inputs and runs again in the backward pass."""
    if checkpointed and torch.is_grad_enabled():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


class Blocks(nn.Sequential):
    """Blocks in a row, each checkpointed on its own if asked. All get the same further arguments."""

    def forward(self, x: Tensor, *arguments: Any, checkpointed: bool = False) -> Tensor:
        for block in self:
            x = call(block, x, *arguments, checkpointed=checkpointed)
        return x
