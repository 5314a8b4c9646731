"""A rival has strides of its own, but nnU-Net supervises at the scales of the plans."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from nnunetv2_slender.architectures.network import PlannedNetwork


def at_planned_scales(network: PlannedNetwork, size: Sequence[int], logits: Sequence[Tensor]) -> list[Tensor]:
    """The logits for an input of this size, each resized if need be. The last serves all further scales."""
    outputs = []
    for scale, stage in enumerate(network.plan[: -1 if network.decoder.deep_supervision else 1]):
        size = [n // stride for n, stride in zip(size, stage.stride, strict=True)]
        own = logits[min(scale, len(logits) - 1)]
        if list(own.shape[2:]) != size:
            own = functional.interpolate(own, size, mode="bilinear" if len(size) == 2 else "trilinear")
        outputs.append(own)
    return outputs
