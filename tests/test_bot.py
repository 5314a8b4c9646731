import math

import pytest
import references
import torch
from networks import TOPOLOGIES, assert_same_function, build, randomised
from tensor_memory import PeakBytes
from torch import nn

# The paper's Table 2: CFEB, HFIB and the number of passes.
ROWS = {
    "BoT_Base": (False, False, 1),
    "BoT_CFEB": (True, False, 1),
    "BoT_HFIB": (False, True, 1),
    "BoT_CFEB_HFIB": (True, True, 1),
    "BoT": (True, True, 2),
}


@pytest.mark.parametrize(
    ("trainer", "topology"), [*((row, "2d") for row in ROWS), ("BoT", "3d"), ("BoT", "anisotropic")]
)
def test_each_row_equals_the_equations(trainer, topology):
    network, x = build(trainer, topology)
    network, x = randomised(network), x.double()
    weights = dict(network.named_parameters())
    expected = references.bot_unet(x, weights, *TOPOLOGIES[topology][:2], *ROWS[trainer])
    assert_same_function(network(x), expected, list(network.parameters()))


def test_the_passes_share_their_convolutions_but_not_their_norms():
    network, x = build("BoT", "2d", norm_op="torch.nn.BatchNorm2d")
    network(x)
    single, _ = build("BoT_CFEB_HFIB", "2d", norm_op="torch.nn.BatchNorm2d")
    convs, norms = (
        [[module for module in each.modules() if isinstance(module, kind)] for each in (network, single)]
        for kind in (nn.Conv2d, nn.BatchNorm2d)
    )
    assert len(convs[0]) == len(convs[1])
    assert len(norms[0]) == 2 * len(norms[1])
    assert {norm.num_batches_tracked.item() for norm in norms[0]} == {1}


def test_memory_grows_linearly_with_the_patch():
    def bytes_per_voxel(size):
        network, _ = build("BoT", ([3] * 6, [1, *[2] * 5], size), features_per_stage=32)
        network.to("meta")
        with PeakBytes() as counter:
            outputs = network(torch.zeros(2, 2, *size, device="meta"))
            sum(output.sum() for output in outputs).backward()
        assert outputs[0].shape[2:] == size
        return counter.peak / math.prod(size)

    # The first has a deepest stage of 3x5x5, and more than 65,535 windows at the top.
    assert bytes_per_voxel((96, 160, 160)) <= 1.02 * bytes_per_voxel((64, 64, 64))
