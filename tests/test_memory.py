"""A GPU that trains the stock U-Net trains ours: tensors are counted at real sizes, in half precision."""

import functools
from unittest import mock

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from tensor_memory import PeakBytes
from torch import nn

from nnunetv2_slender.architectures import BoTUNet, CMRUNet
from nnunetv2_slender.trainers.compound_loss import CompoundLoss
from nnunetv2_slender.trainers.memory import estimate_step_bytes

# Spacing, patch size and classes.
PLANS = {
    "KiPA22": ((1, 1, 1), (160, 128, 112), 5),
    "anisotropic": ((5, 1, 1), (16, 320, 320), 2),
    "many classes": ((1, 1, 1), (96, 96, 96), 40),
    "CHASE_DB1": ((1, 1), (1024, 1024), 2),
}


def fused(q, k, v, mask, scale):
    """On the meta device PyTorch would store the logits, which it does not on a real one."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)[0]


@functools.cache
def peak_of_a_step(plan, network_class, **options):
    spacing, patch, classes = PLANS[plan]
    _, strides, kernels, _, _ = get_pool_and_conv_props(spacing, patch, 4, 99)
    flat = len(patch) == 2
    scales = torch.tensor(strides).cumprod(0)[:-1].tolist()
    weights = [1] * (len(scales) - 1) + [0]
    with torch.device("meta"):
        network = network_class(
            1,
            len(strides),
            [min(32 * 2**stage, 512 if flat else 320) for stage in range(len(strides))],
            nn.Conv2d if flat else nn.Conv3d,
            kernels,
            strides,
            2,
            classes,
            2,
            norm_op=nn.InstanceNorm2d if flat else nn.InstanceNorm3d,
            norm_op_kwargs={"affine": True},
            nonlin=nn.LeakyReLU,
            nonlin_kwargs={"inplace": True},
            deep_supervision=True,
            **options,
        )
        estimate = estimate_step_bytes(network, 2, patch, classes, is_half_precision=True)
        if network_class is CMRUNet:
            loss = CompoundLoss([1] * (classes - 1), weights, alpha=0.8)
        else:
            dice = {"do_bg": False, "ddp": False}
            loss = DeepSupervisionWrapper(
                DC_and_CE_loss(dice, {}, dice_class=MemoryEfficientSoftDiceLoss), weights
            )
        sizes = [[n // step for n, step in zip(patch, scale, strict=True)] for scale in scales]
        targets = [torch.zeros(2, 1, *size, dtype=torch.short) for size in sizes]
        x = torch.zeros(2, 1, *patch, dtype=torch.half)
        network.half()
    with PeakBytes() as counter, mock.patch.object(nn.functional, "scaled_dot_product_attention", fused):
        # Autocast computes both losses in float32.
        loss([output.float() for output in network(x)], targets).backward()
    return counter.peak, estimate


@pytest.mark.parametrize("plan", PLANS)
def test_checkpointing_needs_no_more_memory_than_the_stock_unet(plan):
    stock, _ = peak_of_a_step(plan, PlainConvUNet)
    plain, _ = peak_of_a_step(plan, CMRUNet)
    checkpointed, _ = peak_of_a_step(plan, CMRUNet, gradient_checkpointing=True)
    assert checkpointed < stock < plain


def test_a_checkpointed_bot_unet_needs_under_half_as_much_again():
    stock, _ = peak_of_a_step("KiPA22", PlainConvUNet)
    checkpointed, _ = peak_of_a_step("KiPA22", BoTUNet, gradient_checkpointing=True)
    needed, estimate = peak_of_a_step("KiPA22", BoTUNet)
    assert checkpointed < 1.5 * stock
    assert needed < estimate < 2 * needed


@pytest.mark.parametrize("plan", PLANS)
def test_the_estimate_is_a_little_above_the_need(plan):
    needed, estimate = peak_of_a_step(plan, CMRUNet)
    assert needed < estimate < 2 * needed
