import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from workspace import TINY

from nnunetv2_slender.trainers.muon import Muon, orthogonalize_matrix


@given(st.integers(8, 40), st.integers(2, 200), st.sampled_from([1e-6, 1, 1e6]))
def test_the_singular_vectors_stay_and_their_values_come_near_1(rows, columns, scale):
    u, _, v = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    values = torch.logspace(-1, 0, len(v)) * scale
    found = u.T @ orthogonalize_matrix(u * values @ v) @ v.T
    assert_close(found, found.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < found.diag().min() <= found.diag().max() < 1.25


def test_a_zero_gradient_stays_zero():
    assert not orthogonalize_matrix(torch.zeros(8, 9)).any()


def step(network, *optimizers, seed=0):
    network.zero_grad()
    network(torch.randn(32, 12, generator=torch.Generator().manual_seed(seed))).sin().sum().backward()
    for optimizer in optimizers:
        optimizer.step()


def layers():
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 2))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")
def test_it_steps_as_pytorchs_muon_and_adam_do():
    ours = layers()
    theirs, start = copy.deepcopy(ours), ours[0].weight.detach().clone()
    hidden, *others = theirs.parameters()
    optimizer = Muon(ours, 0.01, weight_decay=0.4)
    references = (
        torch.optim.Muon([hidden], lr=0.02, momentum=0.9, weight_decay=0.2),
        torch.optim.Adam(others, lr=0.01, betas=(0.9, 0.99)),
    )
    for seed in range(3):
        step(ours, optimizer, seed=seed)
        step(theirs, *references, seed=seed)
    assert (ours[0].weight - hidden).norm() < 0.05 * (hidden - start).norm()  # PyTorch's works in bfloat16.
    assert_close(list(ours.parameters())[1:], others, atol=1e-3, rtol=0)


def test_it_goes_on_from_its_state():
    network = layers()
    step(network, optimizer := Muon(network, 0.01, 0.1))
    resumed = copy.deepcopy(network)
    (second := Muon(resumed, 0.5, 0.5)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(network, optimizer, seed=1)
    step(resumed, second, seed=1)
    assert_close(resumed.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_its_rate_falls_with_every_step(phantoms):
    options = f"{TINY} --width 8 --patch-size 16 16 --optimizer muon --warmup 0.5"
    trainer, rates = phantoms.trainer(options, configuration="2d"), []
    batch = next(trainer.get_dataloaders()[0])
    for trainer.current_epoch in range(2):
        trainer.on_train_epoch_start()
        for _ in trainer.schedule.iterate_steps():
            trainer.train_step(batch)
            rates.append(trainer.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.005, *(0.01 * left**0.9 for left in (0.75, 0.5, 0.25))])
    names = {parameter: name for name, parameter in trainer.network.named_parameters()}
    hidden = {names[weight].split(".")[-2] for weight in trainer.optimizer.param_groups[0]["params"]}
    assert hidden == {"conv", "pointwise", "residual", "upsample"}
