"""The whole BoT-UNet, with backward fusion (the BoT-UNet paper's Fig. 1)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from nnunetv2_slender.architectures.bot.block import BoTBlock
from nnunetv2_slender.architectures.bot.cfeb import CFEB
from nnunetv2_slender.architectures.bot.hfib import HFIB
from nnunetv2_slender.architectures.layers import Blocks, call
from nnunetv2_slender.architectures.network import PlannedNetwork, Stage


class Level(nn.Module):
    """Brings features to its resolution, appends those from the other side of the U, and runs its blocks."""

    def __init__(self, resample: nn.Module, first: BoTBlock, *others: nn.Module):
        super().__init__()
        self.resample = resample
        self.first = first
        self.others = Blocks(*others)

    def forward(self, x: Tensor, across: Tensor | None, turn: int, checkpointed: bool = False) -> Tensor:
        x = call(self._enter, x, across, turn, checkpointed=checkpointed)
        return self.others(x, turn, checkpointed=checkpointed)

    def _enter(self, x: Tensor, across: Tensor | None, turn: int) -> Tensor:
        x = self.resample(x)
        # Under autocast the image is float32, and would make the whole concatenation so.
        return self.first(x if across is None else torch.cat((x.to(across.dtype), across), dim=1), turn)


class BoTEncoder(nn.Module):
    """Gives the features of every level, the finest first."""

    def __init__(self, stages: Sequence[Level], cfeb: CFEB | None):
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.cfeb = cfeb

    def forward(self, x: Tensor, fed_back: Sequence[Tensor], turn: int, checkpointed: bool) -> list[Tensor]:
        skips = []
        for s, stage in enumerate(self.stages):
            x = stage(x, fed_back[s] if s < len(fed_back) else None, turn, checkpointed)
            skips.append(x)
        return skips if self.cfeb is None else [*skips[:-1], self.cfeb(x, turn)]


class BoTUNet(PlannedNetwork):
    """A U-Net of bottleneck transformers. `PlannedNetwork` has its other arguments and its shapes.

    A `BoTBlock` has two spatial convolutions, so it takes the place of two of a stage's. The defaults give
    the paper's whole network, and the switches its ablations.

    Args:
        hfib: An `HFIB` ends each encoder level.
        cfeb: A `CFEB` lies between the encoder and the decoder.
        backward_fusion: The network runs twice, and the second time each encoder level but the deepest
            also receives the decoder's features of the first.
    """

    def __init__(
        self, *args: Any, hfib: bool = True, cfeb: bool = True, backward_fusion: bool = True, **kwargs: Any
    ):
        super().__init__(*args, **kwargs)
        self.passes = 2 if backward_fusion else 1
        layers, deepest = self.layers, self.plan[-1]
        levels = []
        for stage in self.plan:
            fed_back = stage.width if backward_fusion and stage is not deepest else 0
            blocks = self._blocks(stage, stage.input_channels + fed_back, stage.depth)
            hfibs = [HFIB(layers, stage.width, stage.kernel, self.passes)] if hfib else []
            levels.append(Level(layers.max_pool(stage.stride), *blocks, *hfibs))
        self.encoder = BoTEncoder(
            levels, CFEB(layers, deepest.width, deepest.kernel, self.passes) if cfeb else None
        )
        self.decoder = self.make_decoder(
            Level(
                layers.upsample(below.width, stage.width, below.stride),
                *self._blocks(stage, 2 * stage.width, stage.decoder_depth),
            )
            for below, stage in pairwise(self.plan[::-1])
        )

    def logits(self, x: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for turn in range(self.passes):
            skips = self.encoder(x, features, turn, self.gradient_checkpointing)
            features = self.decoder(skips, turn, checkpointed=self.gradient_checkpointing)
        return self.decoder.logits(features)

    def _blocks(self, stage: Stage, inputs: int, convs: int) -> list[BoTBlock]:
        widths = [inputs, *[stage.width] * (math.ceil(convs / 2) - 1)]
        return [BoTBlock(self.layers, width, stage.width, stage.kernel, self.passes) for width in widths]
