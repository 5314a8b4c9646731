"""What nnU-Net expects of a network, written once for all of ours."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnunetv2_slender.architectures.layers import ConvOp, Layers, per_axis


@dataclass(frozen=True)
class Stage:
    """One resolution of a U-Net, as the plans describe it."""

    input_channels: int
    width: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    depth: int
    decoder_depth: int


class Decoder(nn.Module):
    """Holds the stages and the layers that give logits, both from the coarsest to the finest."""

    def __init__(self, stages: Iterable[nn.Module], seg_layers: Iterable[nn.Module], deep_supervision: bool):
        super().__init__()
        # nnU-Net knows both by name: it flips the switch, and skips seg_layers in pretrained weights.
        self.deep_supervision = deep_supervision
        self.seg_layers = nn.ModuleList(seg_layers)
        self.stages = nn.ModuleList(stages)

    def forward(self, skips: Sequence[Tensor], *arguments: Any, checkpointed: bool = False) -> list[Tensor]:
        """The features of every stage from those of the encoder, both with the finest first."""
        features = [skips[-1]]
        for stage, skip in zip(self.stages, skips[-2::-1], strict=True):
            features.append(stage(features[-1], skip, *arguments, checkpointed=checkpointed))
        return features[:0:-1]

    def logits(self, features: Sequence[Tensor]) -> list[Tensor]:
        count = len(self.seg_layers) if self.deep_supervision else 1
        return [self.seg_layers[-1 - scale](features[scale]) for scale in range(count)]


class PlannedNetwork(nn.Module):
    """A segmentation network in 2D or 3D. A subclass builds ``decoder`` and defines `logits`.

    The arguments are those of dynamic-network-architectures' ``PlainConvUNet``, so nnU-Net's plans fit.
    ``layer_options`` are the fields of `Layers`: norm, nonlinearity and so on.

    Maps ``(batch, input_channels, *spatial)`` to logits ``(batch, num_classes, *spatial)``, for any size
    that is a multiple of the strides. With deep supervision it returns ``n_stages - 1`` of them, the
    largest first. Set ``gradient_checkpointing`` to train in less memory, with the same results.
    """

    decoder: Decoder
    #: Set by `with_packing`.
    packing: Sequence[int] = ()

    def __init__(
        self,
        input_channels: int,
        n_stages: int,
        features_per_stage: int | Sequence[int],
        conv_op: ConvOp,
        kernel_sizes: int | Sequence[int | Sequence[int]],
        strides: Sequence[int | Sequence[int]],
        n_conv_per_stage: int | Sequence[int],
        num_classes: int,
        n_conv_per_stage_decoder: int | Sequence[int],
        *,
        deep_supervision: bool = False,
        gradient_checkpointing: bool = False,
        **layer_options: Any,
    ):
        super().__init__()
        widths = _per_stage("features_per_stage", features_per_stage, n_stages)
        kernels = [per_axis(conv_op, k) for k in _per_stage("kernel_sizes", kernel_sizes, n_stages)]
        steps = [per_axis(conv_op, stride) for stride in _per_stage("strides", strides, n_stages)]
        depths = _per_stage("n_conv_per_stage", n_conv_per_stage, n_stages)
        decoder_depths = _per_stage("n_conv_per_stage_decoder", n_conv_per_stage_decoder, n_stages - 1)
        if n_stages < 2 or min(depths + decoder_depths) < 1:
            raise ValueError("A network needs at least two stages, and at least one block in each")
        inputs = [input_channels, *widths[:-1]]
        columns = (inputs, widths, kernels, steps, depths, [*decoder_depths[::-1], 0])
        self.plan = [Stage(*row) for row in zip(*columns, strict=True)]
        self.layers = Layers(conv_op, **layer_options)
        self.size_multiple = [math.prod(axis) for axis in zip(*steps, strict=True)]
        self.num_classes = num_classes
        self.gradient_checkpointing = gradient_checkpointing
        self._starts_deeply_supervised = deep_supervision

    def make_decoder(self, stages: Iterable[nn.Module], widths: Sequence[int] | None = None) -> Decoder:
        """With an output for features of each of these widths, the finest first. By default, the plan's."""
        widths = widths or [stage.width for stage in self.plan[:-1]]
        seg_layers = (self.layers.conv(width, self.num_classes, bias=True) for width in reversed(widths))
        return Decoder(list(stages), seg_layers, self._starts_deeply_supervised)

    def logits(self, x: Tensor) -> list[Tensor]:
        """One for each supervised scale, the largest first."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        self._check_size(x.shape[2:])
        logits = self.logits(x)
        return logits if self.decoder.deep_supervision else logits[0]

    def compute_conv_feature_map_size(self, input_size: Sequence[int]) -> int:
        """How many values per sample the network keeps for the backward pass, as it is set now."""
        # A copy on the meta device has shapes but no data. In eval mode, norms need no batch and no peers.
        shapes = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in self.parameters()}
        network = copy.deepcopy(self, memo=shapes).to("meta").eval()
        channels = self.plan[0].input_channels // math.prod(self.packing)
        x = next(network.parameters()).new_empty(1, channels, *input_size)
        kept = set()

        def keep(tensor: Tensor) -> Tensor:
            kept.add(tensor.untyped_storage())
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            network(x)
        kept -= {parameter.untyped_storage() for parameter in network.parameters()}
        return sum(storage.nbytes() for storage in kept) // x.itemsize

    def _check_size(self, size: Sequence[int]) -> None:
        if len(size) != len(self.size_multiple):
            raise ValueError(f"Expected {len(self.size_multiple)} spatial axes, but got size {tuple(size)}")
        padding = [-n % multiple for n, multiple in zip(size, self.size_multiple, strict=True)]
        if any(missing != 0 for missing in padding):
            padded = tuple(n + missing for n, missing in zip(size, padding, strict=True))
            raise ValueError(
                f"Size {tuple(size)} is not a multiple of the strides {tuple(self.size_multiple)}. "
                f"Pad it to {padded}."
            )


def _per_stage(name: str, value: int | Sequence[Any], count: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} needs {count} entries, not {len(values)}")
    return values
