"""The CMR block: common convolution, multi-directional attention and residual (Liu et al. 2025, Fig. 3)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nnunetv2_slender.architectures.cmr.attention import MultiDirectionalAttention
from nnunetv2_slender.architectures.fast.norm import sum_of_norms
from nnunetv2_slender.architectures.layers import ConvOp, Layers, per_axis, spanned_axes


class CMRBlock(nn.Module):
    """``nonlin(norm(conv(x)) + norm(attention(maxpool(x))) + residual(x))``.

    Maps ``(batch, input_channels, *spatial)`` to ``(batch, output_channels, *ceil(spatial / stride))``.
    The max-pooling acts only with a stride. The residual is a 1x1 convolution where the shape changes.

    An axis whose ``kernel_size`` is 1 gets no attention strip. ``layer_options`` are the fields of
    `Layers`: ``conv_bias``, ``norm_op``, ``nonlin`` and so on, as in dynamic-network-architectures.
    """

    def __init__(
        self,
        conv_op: ConvOp,
        input_channels: int,
        output_channels: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int | Sequence[int] = 1,
        **layer_options: Any,
    ):
        super().__init__()
        layers = Layers(conv_op, **layer_options)
        strides = per_axis(conv_op, stride)

        self.conv = layers.conv(input_channels, output_channels, kernel_size, stride=strides)
        self.conv_norm = layers.norm(output_channels)

        self.pool = layers.max_pool(strides)
        axes = spanned_axes(conv_op, kernel_size)
        self.attention = MultiDirectionalAttention(
            conv_op, input_channels, output_channels, axes, layers.conv_bias
        )
        self.attention_norm = layers.norm(output_channels)

        self.residual: nn.Module = nn.Identity()
        if max(strides) > 1 or input_channels != output_channels:
            self.residual = layers.conv(input_channels, output_channels, stride=strides, bias=False)
        self.dropout = layers.dropout()
        self.nonlin = layers.activation()

    def forward(self, x: Tensor) -> Tensor:
        # Attention first: its backward pass needs the most memory, and so runs when the rest is freed.
        y = sum_of_norms((self.attention_norm, self.conv_norm), (self.attention(self.pool(x)), self.conv(x)))
        return self.nonlin(self.dropout(y).add_(self.residual(x)))
