"""The fused optimizers, and loading the state of other implementations into them."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nnunetv2_slender.trainers.optimizers import build_optimizer, fuse_sgd

NAMES = ["sgd", "adamw", "muon"]


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 3))


def create_optimizer(name, network, learning_rate, weight_decay, fused=True):
    if name != "sgd":
        return build_optimizer(name, network, learning_rate, weight_decay)
    optimizer = torch.optim.SGD(
        network.parameters(), learning_rate, 0.99, weight_decay=weight_decay, nesterov=True
    )
    if fused:
        fuse_sgd(optimizer)
    return optimizer


def take_steps(network, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        network(torch.randn(2, 3, 9, 9, generator=torch.Generator().manual_seed(seed))).sin().sum().backward()
        optimizer.step()


def test_sgd_equals_nnunets_unfused_sgd():
    actual, expected = build_network(), build_network()
    take_steps(actual, create_optimizer("sgd", actual, 0.01, 3e-5), range(3))
    reference = create_optimizer("sgd", expected, 0.01, 3e-5, fused=False)
    take_steps(expected, reference, range(3))
    assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("name", NAMES)
def test_unfused_contiguous_state_resumes_a_channels_last_network(name):
    expected = build_network()
    take_steps(expected, optimizer := create_optimizer(name, expected, 0.01, 0.1), range(2))
    state_dict = copy.deepcopy(optimizer.state_dict())
    for group in state_dict["param_groups"]:
        group["fused"] = None
    actual = copy.deepcopy(expected).to(memory_format=torch.channels_last)
    (resumed := create_optimizer(name, actual, 0.5, 0.5)).load_state_dict(state_dict)
    assert all(group["fused"] for group in resumed.param_groups)

    take_steps(expected, optimizer, [2])
    take_steps(actual, resumed, [2])
    assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_gradient_scaler_unscales_inside_the_step(name):
    actual, expected = build_network(), build_network()
    take_steps(expected, create_optimizer(name, expected, 0.01, 0.1), [0])
    optimizer, scaler = create_optimizer(name, actual, 0.01, 0.1), torch.amp.GradScaler("cpu", 1024)
    images = torch.randn(2, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    scaler.scale(actual(images).sin().sum()).backward()
    scaler.step(optimizer)
    assert_close(actual.state_dict(), expected.state_dict())
