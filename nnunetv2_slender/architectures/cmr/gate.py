"""The skip connection with gated spatial attention, GSA (Liu et al. 2025, Fig. 5)."""

from torch import Tensor, nn

from nnunetv2_slender.architectures.fast.sums import weighted_sum
from nnunetv2_slender.architectures.layers import ConvOp, pointwise_over_concatenation


class GatedSkip(nn.Module):
    """``decoder + encoder · sigmoid(conv1x1(concat(encoder, decoder)))``, with one gate value per voxel.

    Both inputs and the output are ``(batch, channels, *spatial)``.
    """

    def __init__(self, conv_op: ConvOp, channels: int):
        super().__init__()
        self.conv = conv_op(2 * channels, 1, 1)

    def forward(self, encoder: Tensor, decoder: Tensor) -> Tensor:
        gate = pointwise_over_concatenation(self.conv, (encoder, decoder)).sigmoid()
        return weighted_sum(gate, [encoder], plus=decoder)
