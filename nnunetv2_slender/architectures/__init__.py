"""Networks and layers. They need PyTorch, not nnU-Net."""

from nnunetv2_slender.architectures.bot.block import BoTBlock
from nnunetv2_slender.architectures.bot.cfeb import CFEB
from nnunetv2_slender.architectures.bot.hfib import HFIB
from nnunetv2_slender.architectures.bot.unet import BoTUNet
from nnunetv2_slender.architectures.cmr.attention import MultiDirectionalAttention
from nnunetv2_slender.architectures.cmr.block import CMRBlock
from nnunetv2_slender.architectures.cmr.bottlenecks import AxialAttentionBlock, with_cmr_bottleneck
from nnunetv2_slender.architectures.cmr.gate import GatedSkip
from nnunetv2_slender.architectures.cmr.unet import CMRUNet
from nnunetv2_slender.architectures.fast.network import accelerate
from nnunetv2_slender.architectures.layers import Layers
from nnunetv2_slender.architectures.network import PlannedNetwork
from nnunetv2_slender.architectures.packing import with_packing
from nnunetv2_slender.architectures.rivals.deeplab import DeepLabV3
from nnunetv2_slender.architectures.rivals.mednext import MedNeXt
from nnunetv2_slender.architectures.self_attention import WindowAttention

__all__ = [
    "CFEB",
    "HFIB",
    "AxialAttentionBlock",
    "BoTBlock",
    "BoTUNet",
    "CMRBlock",
    "CMRUNet",
    "DeepLabV3",
    "GatedSkip",
    "Layers",
    "MedNeXt",
    "MultiDirectionalAttention",
    "PlannedNetwork",
    "WindowAttention",
    "accelerate",
    "with_cmr_bottleneck",
    "with_packing",
]
