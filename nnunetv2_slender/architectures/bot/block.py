"""The bottleneck transformer block (the BoT-UNet paper's section 3.1)."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from nnunetv2_slender.architectures.bot.shared import ConvNorm
from nnunetv2_slender.architectures.layers import Layers, spanned_axes, spanning
from nnunetv2_slender.architectures.self_attention import WindowAttention

HEADS = 4
REDUCTION = 4


class BoTBlock(nn.Module):
    """Eq. 1 with a residual: ``σ(Conv3(σ(Conv2(MHSA(σ(Conv1(x)))))) + residual(x))``.

    Each convolution has a norm. Conv1 narrows to a quarter of the output's width, and the 1x1 Conv3 widens
    again. MHSA attends within windows of 8x8, or 4x4x4 if the kernel spans three axes. The residual is a
    convolution where the width changes. Eq. 1's AvgPool is the identity, since the block has no stride.

    Maps ``(batch, inputs, *spatial)`` to ``(batch, outputs, *spatial)``, at any size.
    """

    def __init__(
        self, layers: Layers, inputs: int, outputs: int, kernel: int | Sequence[int] = 3, passes: int = 1
    ):
        super().__init__()
        narrow = HEADS * math.ceil(outputs / REDUCTION / HEADS)
        edge = 4 if len(spanned_axes(layers.conv_op, kernel)) == 3 else 8
        self.conv1 = ConvNorm(layers, inputs, narrow, kernel, passes)
        self.mhsa = WindowAttention(layers.conv_op, narrow, spanning(layers.conv_op, kernel, edge), HEADS)
        self.conv2 = ConvNorm(layers, narrow, narrow, kernel, passes)
        self.conv3 = ConvNorm(layers, narrow, outputs, 1, passes)
        self.residual = None if inputs == outputs else ConvNorm(layers, inputs, outputs, kernel, passes)
        self.dropout = layers.dropout()
        self.nonlin = layers.activation()

    def forward(self, x: Tensor, turn: int = 0) -> Tensor:
        y = self.nonlin(self.conv1(x, turn))
        y = self.nonlin(self.conv2(self.mhsa(y), turn))
        y = self.dropout(self.conv3(y, turn))
        return self.nonlin(y + (x if self.residual is None else self.residual(x, turn)))
