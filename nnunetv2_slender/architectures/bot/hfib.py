"""The hierarchical feature integration block, HFIB (the BoT-UNet paper's section 3.3)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nnunetv2_slender.architectures.bot.shared import ConvNorm, Norms
from nnunetv2_slender.architectures.fast.norm import sum_of_norms
from nnunetv2_slender.architectures.layers import Blocks, Layers, spanning


class Integration(nn.Module):
    """Eq. 7, and again Eq. 8: ``x + Σ_k norm(σ(f_k(x)))``, for convolutions that are 1, 3 and 5 wide.

    The widest is atrous: three taps at dilation 2.
    """

    def __init__(self, layers: Layers, channels: int, kernel: int | Sequence[int], passes: int):
        super().__init__()
        self.convs = nn.ModuleList(
            layers.conv(channels, channels, spanning(layers.conv_op, kernel, taps), dilation)
            for taps, dilation in ((1, 1), (3, 1), (3, 2))
        )
        self.norms = nn.ModuleList(Norms(layers, channels, passes) for _ in self.convs)
        self.nonlin = layers.activation()

    def forward(self, x: Tensor, turn: int) -> Tensor:
        branches = [self.nonlin(conv(x)) for conv in self.convs]
        norms: Any = self.norms
        return sum_of_norms([each[turn] for each in norms], branches).add_(x)


class HFIB(nn.Module):
    """Two integrations, then a 1x1 bottleneck. Keeps the shape ``(batch, channels, *spatial)``."""

    def __init__(self, layers: Layers, channels: int, kernel: int | Sequence[int] = 3, passes: int = 1):
        super().__init__()
        self.integrations = Blocks(*[Integration(layers, channels, kernel, passes) for _ in range(2)])
        self.bottleneck = ConvNorm(layers, channels, channels, 1, passes)
        self.nonlin = layers.activation()

    def forward(self, x: Tensor, turn: int = 0) -> Tensor:
        return self.nonlin(self.bottleneck(self.integrations(x, turn), turn))
