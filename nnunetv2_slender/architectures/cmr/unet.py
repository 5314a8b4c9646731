"""The CMR U-Net (Liu et al. 2025, Fig. 4)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from torch import Tensor, nn

from nnunetv2_slender.architectures.cmr.block import CMRBlock
from nnunetv2_slender.architectures.cmr.bottlenecks import AxialAttentionBlock
from nnunetv2_slender.architectures.cmr.gate import GatedSkip
from nnunetv2_slender.architectures.layers import Blocks, call
from nnunetv2_slender.architectures.network import PlannedNetwork, Stage


class CMREncoder(nn.Module):
    """Gives the features of every stage, the finest first."""

    def __init__(self, stages: Sequence[Blocks], bottleneck: Blocks):
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.bottleneck = bottleneck

    def forward(self, x: Tensor, checkpointed: bool = False) -> list[Tensor]:
        skips = []
        for stage in self.stages:
            x = stage(x, checkpointed=checkpointed)
            skips.append(x)
        return [*skips[:-1], self.bottleneck(x, checkpointed=checkpointed)]


class DecoderStage(nn.Module):
    """Upsamples the features from below, adds the skip, and refines the sum with CMR blocks."""

    def __init__(self, blocks: Blocks, upsample: nn.Module, gate: GatedSkip | None):
        super().__init__()
        self.upsample = upsample
        self.gate = gate
        self.blocks = blocks

    def forward(self, below: Tensor, skip: Tensor, checkpointed: bool = False) -> Tensor:
        merged = call(self._merge, below, skip, checkpointed=checkpointed)
        return self.blocks(merged, checkpointed=checkpointed)

    def _merge(self, below: Tensor, skip: Tensor) -> Tensor:
        upsampled = self.upsample(below)
        return skip + upsampled if self.gate is None else self.gate(skip, upsampled)


class CMRUNet(PlannedNetwork):
    """A U-Net of CMR blocks with gated skips. `PlannedNetwork` has its other arguments and its shapes.

    Each "conv" of a stage is one `CMRBlock`. It keeps PyTorch's initial weights: with nnU-Net's larger He
    weights it learns far more slowly.

    Args:
        bottleneck: The blocks that follow the deepest stage's downsampling block, or None for none.
        gated_skips: If false, the skips are simply added.
    """

    def __init__(
        self,
        *args: Any,
        bottleneck: Literal["cmr", "axial"] | None = "cmr",
        gated_skips: bool = True,
        **kwargs: Any,
    ):
        super().__init__(*args, **kwargs)
        *upper, deepest = self.plan
        stages = [Blocks(self._entry(stage), *self._blocks(stage, stage.depth - 1)) for stage in upper]
        self.encoder = CMREncoder([*stages, Blocks(self._entry(deepest))], self._bottleneck(bottleneck))
        self.decoder = self.make_decoder(
            DecoderStage(
                self._blocks(stage, stage.decoder_depth),
                self.layers.upsample(below.width, stage.width, below.stride),
                GatedSkip(self.layers.conv_op, stage.width) if gated_skips else None,
            )
            for below, stage in pairwise(self.plan[::-1])
        )

    def logits(self, x: Tensor) -> list[Tensor]:
        skips = self.encoder(x, self.gradient_checkpointing)
        return self.decoder.logits(self.decoder(skips, checkpointed=self.gradient_checkpointing))

    def _entry(self, stage: Stage) -> CMRBlock:
        return self._block(stage, stage.input_channels, stage.stride)

    def _blocks(self, stage: Stage, count: int) -> Blocks:
        return Blocks(*[self._block(stage, stage.width, 1) for _ in range(count)])

    def _block(self, stage: Stage, channels: int, stride: int | Sequence[int]) -> CMRBlock:
        shape: Any = {"output_channels": stage.width, "kernel_size": stage.kernel, "stride": stride}
        return CMRBlock(input_channels=channels, **shape, **vars(self.layers))

    def _bottleneck(self, kind: str | None) -> Blocks:
        stage = self.plan[-1]
        match kind:
            case "cmr":
                return self._blocks(stage, stage.depth - 1)
            case "axial":
                options = vars(self.layers)
                return Blocks(
                    *[AxialAttentionBlock(channels=stage.width, **options) for _ in range(stage.depth - 1)]
                )
            case None:
                return Blocks()
        raise ValueError(f"bottleneck must be 'cmr', 'axial' or None, not {kind!r}")
