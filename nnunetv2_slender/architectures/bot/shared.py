"""Backward fusion runs the network twice. The passes share their convolutions, but not their norms."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunetv2_slender.architectures.fast.convolution import convolve
from nnunetv2_slender.architectures.layers import Layers


class Norms(nn.ModuleList):
    """One norm for each pass. `turn` counts the passes from 0."""

    def __init__(self, layers: Layers, channels: int, passes: int):
        super().__init__(layers.norm(channels) for _ in range(passes))

    def forward(self, x: Tensor, turn: int) -> Tensor:
        return self[turn](x)


class ConvNorm(nn.Module):
    """``norm(conv(x))``. Channels that are missing at the end of x count as zeros."""

    def __init__(self, layers: Layers, inputs: int, outputs: int, kernel: int | Sequence[int], passes: int):
        super().__init__()
        self.conv = layers.conv(inputs, outputs, kernel)
        self.norms = Norms(layers, outputs, passes)

    def forward(self, x: Tensor, turn: int) -> Tensor:
        # The first pass has no decoder features to append yet.
        weight = self.conv.weight[:, : x.shape[1]]
        return self.norms(convolve(x, weight, self.conv.bias, padding=self.conv.padding), turn)
