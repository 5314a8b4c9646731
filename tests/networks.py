"""Every trainer's network, built as nnU-Net's predictor builds it, from small plans."""

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn
from torch.testing import assert_close

from nnunetv2_slender import trainers

CONV = {2: nn.Conv2d, 3: nn.Conv3d}
# Kernels, strides and an input size. No deepest stage is a whole number of attention windows.
TOPOLOGIES = {
    "2d": ([(3, 3)] * 3, [(1, 1), (2, 2), (2, 2)], (12, 20)),
    "3d": ([(3, 3, 3)] * 3, [(1, 1, 1), (2, 2, 2), (2, 2, 1)], (8, 12, 6)),
    "anisotropic": ([(1, 3, 3), (1, 3, 3), (3, 3, 3)], [(1, 1, 1), (1, 2, 2), (2, 2, 2)], (6, 8, 12)),
}
TRAINERS = [name.removeprefix("nnUNetTrainer") for name in trainers.__all__ if name.startswith("nnUNet")]


def build(trainer, topology, classes=3, channels=2, deep_supervision=True, residual=False, **changes):
    kernels, strides, size = TOPOLOGIES[topology] if isinstance(topology, str) else topology
    arguments = {
        "n_stages": len(strides),
        "features_per_stage": [4, 6, 24, 24, 24, 24, 24][: len(strides)],
        "conv_op": f"torch.nn.Conv{len(size)}d",
        "kernel_sizes": kernels,
        "strides": strides,
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 3, 2] if residual else 2,
        "n_conv_per_stage_decoder": 1 if residual else 2,
        "conv_bias": True,
        "norm_op": f"torch.nn.InstanceNorm{len(size)}d",
        "norm_op_kwargs": {"affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    unet = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    architecture = {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{unet}",
        "arch_kwargs": arguments | changes,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }
    plans = PlansManager({"plans_name": "small", "configurations": {"only": {"architecture": architecture}}})
    network = getattr(trainers, f"nnUNetTrainer{trainer}").build_network_architecture(
        plans, plans.get_configuration("only"), channels, classes, deep_supervision
    )
    return network, torch.randn(2, channels, *size)


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.double()


def assert_same_function(actual, expected, leaves, tolerance=1e-6):
    """Equal outputs, and equal gradients for a random function of them."""
    assert_close(actual, expected)
    direction = [torch.randn_like(output) for output in actual]
    assert_close(
        torch.autograd.grad(actual, leaves, direction),
        torch.autograd.grad(expected, leaves, direction),
        rtol=tolerance,
        atol=tolerance,
    )
