"""The contextual feature enhancement block, CFEB (the BoT-UNet paper's section 3.4)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunetv2_slender.architectures.bot.shared import Norms
from nnunetv2_slender.architectures.fast.sums import weighted_sum
from nnunetv2_slender.architectures.layers import Layers, spanning

LEVELS = (3, 5, 7)


class CFEB(nn.Module):
    """Eq. 9: ``Query(x) + W(Modulator(Σ_i c_i · sigmoid(Gate_i(c_i))))``, and then a norm.

    The context ``c_i`` is a depthwise convolution of the one before it, 3, 5 and 7 wide. The other layers
    are 1x1 convolutions, and a gate has one value per voxel. The norm is ours: without one, this chain
    of linear layers could outgrow half precision.

    Keeps the shape ``(batch, channels, *spatial)``.
    """

    def __init__(self, layers: Layers, channels: int, kernel: int | Sequence[int] = 3, passes: int = 1):
        super().__init__()
        self.levels = nn.ModuleList(
            layers.conv(
                channels, channels, spanning(layers.conv_op, kernel, size), groups=channels, bias=False
            )
            for size in LEVELS
        )
        self.gates = nn.ModuleList(layers.conv(channels, 1, bias=True) for _ in LEVELS)
        self.query, self.modulator, self.fusion = (layers.conv(channels, channels) for _ in range(3))
        self.norms = Norms(layers, channels, passes)

    def forward(self, x: Tensor, turn: int = 0) -> Tensor:
        context, gathered = x, torch.zeros_like(x)
        for level, gate in zip(self.levels, self.gates, strict=True):
            context = level(context)
            gathered = weighted_sum(gate(context).sigmoid(), [context], plus=gathered)
        return self.norms(self.query(x) + self.fusion(self.modulator(gathered)), turn)
