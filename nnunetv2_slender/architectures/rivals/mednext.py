"""MONAI's MedNeXt (Roy et al. 2023)."""

from typing import Any

from torch import Tensor, nn

from nnunetv2_slender.architectures.layers import Blocks, call, cropped, padded
from nnunetv2_slender.architectures.network import PlannedNetwork
from nnunetv2_slender.architectures.rivals.monai import import_monai
from nnunetv2_slender.architectures.rivals.scales import at_planned_scales

_MOST_HALVINGS = 4


class UpStage(nn.Module):
    def __init__(self, upsample: nn.Module, blocks: Any):
        super().__init__()
        self.upsample = upsample
        self.blocks = Blocks(*blocks)

    def forward(self, below: Tensor, skip: Tensor, checkpointed: bool = False) -> Tensor:
        merged = call(self.upsample, below, checkpointed=checkpointed) + skip
        return self.blocks(merged, checkpointed=checkpointed)


class MedNeXt(PlannedNetwork):
    """MedNeXt-S with kernel 3. `PlannedNetwork` has its arguments and its shapes.

    From the plans it takes the first width, and fewer than its five stages if they have fewer. It halves
    every axis at every stage, and pads an input that this does not divide.

    MONAI's layers are run here, since its own forward pass has no gradient checkpointing, and no deep
    supervision in eval mode.
    """

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        try:
            nets = import_monai("networks.nets")
        except ImportError as error:
            raise ImportError("MedNeXt needs MONAI, of the extra [rivals]. Run: pip install monai") from error
        first, halvings = self.plan[0], min(_MOST_HALVINGS, len(self.plan) - 1)
        monai: Any = nets.MedNeXt(
            spatial_dims=len(first.kernel),
            init_filters=first.width,
            in_channels=first.input_channels,
            kernel_size=3,
            use_residual_connection=True,
            blocks_down=[2] * halvings,
            blocks_up=[2] * halvings,
        )
        entries, stages = [monai.stem, *monai.down_blocks], [*monai.enc_stages, monai.bottleneck]
        self.encoder = nn.ModuleList(Blocks(e, *blocks) for e, blocks in zip(entries, stages, strict=True))
        widths = [first.width * 2**scale for scale in range(min(halvings + 1, len(self.plan) - 1))]
        self.decoder = self.make_decoder(map(UpStage, monai.up_blocks, monai.dec_stages, strict=True), widths)

    def logits(self, x: Tensor) -> list[Tensor]:
        size = x.shape[2:]
        x = padded(x, [2 ** len(self.decoder.stages)] * len(size))
        skips = []
        for stage in self.encoder:
            x = stage(x, checkpointed=self.gradient_checkpointing)
            skips.append(x)
        logits = self.decoder.logits([*self.decoder(skips, checkpointed=self.gradient_checkpointing), x])
        unpadded = [cropped(own, [(n - 1) // 2**scale + 1 for n in size]) for scale, own in enumerate(logits)]
        return at_planned_scales(self, size, unpadded)
