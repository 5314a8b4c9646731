"""The paper's experiments with the bottleneck (Liu et al. 2025, Fig. 6 and Table 1)."""

from dataclasses import fields
from typing import Any

from torch import Tensor, nn

from nnunetv2_slender.architectures.cmr.block import CMRBlock
from nnunetv2_slender.architectures.layers import ConvOp, Layers, spatial_dims
from nnunetv2_slender.architectures.self_attention import WindowAttention


class AxialAttentionBlock(nn.Module):
    """For one axis after the other, ``x + conv1x1(attention(norm(x)))`` along the whole of that axis.

    Keeps the shape ``(batch, channels, *spatial)``, at any size.
    """

    def __init__(self, conv_op: ConvOp, channels: int, **layer_options: Any):
        super().__init__()
        layers = Layers(conv_op, **layer_options)
        axes = range(spatial_dims(conv_op))
        self.axes = nn.ModuleList()
        for axis in axes:
            attention = WindowAttention(conv_op, channels, [None if a == axis else 1 for a in axes])
            projection = layers.conv(attention.output_channels, channels)
            self.axes.append(nn.Sequential(layers.norm(channels), attention, projection))

    def forward(self, x: Tensor) -> Tensor:
        for branch in self.axes:
            x = x + branch(x)
        return x


def with_cmr_bottleneck(unet: Any) -> nn.Module:
    """U-Net-CMRB: makes CMR blocks of what follows the deepest downsampling of nnU-Net's own U-Net.

    It takes a ``PlainConvUNet`` or a ``ResidualEncoderUNet``, changes it in place and returns it.
    """
    encoder = unet.encoder
    deepest = encoder.stages[-1]
    blocks = deepest.blocks if hasattr(deepest, "blocks") else deepest[-1].convs
    options = {field.name: getattr(encoder, field.name) for field in fields(Layers)}
    width = encoder.output_channels[-1]
    for i in range(1, len(blocks)):
        blocks[i] = CMRBlock(
            input_channels=width, output_channels=width, kernel_size=encoder.kernel_sizes[-1], **options
        )
    return unet
