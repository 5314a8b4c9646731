"""Multi-directional attention (Liu et al. 2025, section 3.2)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nnunetv2_slender.architectures.fast.convolution import convolve, separable_strip
from nnunetv2_slender.architectures.fast.machine import computes_in_float32
from nnunetv2_slender.architectures.fast.sums import weighted_sum
from nnunetv2_slender.architectures.layers import ConvOp, pointwise_over_concatenation, spatial_dims

STRIP_LENGTH = 5

# Up to this width, moving the feature maps costs more than the arithmetic that folding adds.
_WIDEST_FOLDED = 64
_WIDEST_FOLDED_IN_FLOAT32 = 8  # on a CPU


class Strip(nn.Module):
    """Eq. 3: a depthwise convolution of five voxels along one axis, then a pointwise convolution."""

    def __init__(self, conv_op: ConvOp, input_channels: int, output_channels: int, axis: int, bias: bool):
        super().__init__()
        kernel: Any = tuple(STRIP_LENGTH if a == axis else 1 for a in range(spatial_dims(conv_op)))
        self.padding: Any = tuple(size // 2 for size in kernel)
        self.depthwise = conv_op(
            input_channels, input_channels, kernel, padding=self.padding, groups=input_channels, bias=False
        )
        self.pointwise = conv_op(input_channels, output_channels, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] > (_WIDEST_FOLDED_IN_FLOAT32 if computes_in_float32(x) else _WIDEST_FOLDED):
            return separable_strip(x, self.depthwise, self.pointwise)
        # Both are linear, so they are one dense strip whose weight is their product.
        weight = self.pointwise.weight * self.depthwise.weight.transpose(0, 1)
        return convolve(x, weight, self.pointwise.bias, padding=self.padding)


class MultiDirectionalAttention(nn.Module):
    """Lets each voxel choose the axis along which it gathers features.

    Eq. 4: ``y = Σ_k w_k · y_k``, where ``y_k`` is the strip along axis k, and the Map-Attention
    ``w = softmax_k(conv1x1(concat(y_1, y_2, ...)))`` has one weight per axis and voxel.

    Maps ``(batch, input_channels, *spatial)`` to ``(batch, output_channels, *spatial)``, at any size.

    Args:
        conv_op: ``nn.Conv2d`` or ``nn.Conv3d``.
        output_channels: The default is ``input_channels``.
        axes: The spatial axes that get a strip, counted from 0. The default is all.
        conv_bias: Whether the pointwise convolutions have a bias.
    """

    def __init__(
        self,
        conv_op: ConvOp,
        input_channels: int,
        output_channels: int | None = None,
        axes: Sequence[int] | None = None,
        conv_bias: bool = True,
    ):
        super().__init__()
        all_axes = tuple(range(spatial_dims(conv_op)))
        self.axes = all_axes if axes is None else tuple(axes)
        if not self.axes or not set(self.axes) <= set(all_axes):
            raise ValueError(f"axes must be one or more of {all_axes}, not {self.axes}")
        width = input_channels if output_channels is None else output_channels
        self.strips = nn.ModuleList(Strip(conv_op, input_channels, width, a, conv_bias) for a in self.axes)
        self.map_attention = conv_op(len(self.axes) * width, len(self.axes), 1)
        self.softmax = nn.Softmax(dim=1)  # A hook on it sees the weights.

    def forward(self, x: Tensor) -> Tensor:
        strips = [strip(x) for strip in self.strips]
        logits = pointwise_over_concatenation(self.map_attention, strips)
        # Autocast makes the softmax float32, which would double the size of everything after it.
        return weighted_sum(self.softmax(logits).to(logits.dtype), strips)
