import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from nnunetv2_slender.architectures import CMRUNet, accelerate, with_packing
from nnunetv2_slender.architectures.packing import pack, unpack


def test_in_2d_it_is_pytorchs_pixel_shuffle():
    x = torch.randn(2, 4, 6, 10)
    assert torch.equal(pack(x, (2, 2)), functional.pixel_unshuffle(x, 2))
    assert torch.equal(unpack(x, (2, 2)), functional.pixel_shuffle(x, 2))


@given(st.lists(st.integers(1, 3), min_size=3, max_size=3))
def test_each_block_becomes_one_voxel_and_comes_back(block):
    x = torch.randn(2, 3, 6, 12, 18)
    packed = pack(x, block)
    assert torch.equal(packed[..., 0, 0, 0], x[..., : block[0], : block[1], : block[2]].flatten(1))
    assert torch.equal(unpack(packed, block), x)


def network():
    torch.manual_seed(0)
    return CMRUNet(4, 3, (4, 8, 8), nn.Conv2d, 3, (1, 2, 2), 1, 8, 1, deep_supervision=True)


@pytest.mark.parametrize("is_accelerated_first", [False, True])
def test_packed_network_can_be_copied_and_pickled(is_accelerated_first):
    if is_accelerated_first:
        packed = with_packing(accelerate(network()), (2, 2))
    else:
        packed = accelerate(with_packing(network(), (2, 2)))
    expected = packed(x := torch.randn(2, 1, 16, 24))
    copies = [copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))]
    nn.init.zeros_(packed.decoder.seg_layers[-1].weight)
    for network_copy in copies:
        assert isinstance(network_copy, CMRUNet)
        assert_close(network_copy(x), expected, atol=0, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_packed_network_gives_every_scale_at_the_images_resolution(compiled):
    x, packed = torch.randn(2, 1, 16, 24), with_packing(accelerate(network()), (2, 2))
    expected = [functional.pixel_shuffle(y, 2) for y in network()(functional.pixel_unshuffle(x, 2))]
    run = torch.compile(packed, backend="eager", fullgraph=True) if compiled else packed
    assert_close(run(x), expected, atol=1e-4, rtol=1e-4)
    assert packed.compute_conv_feature_map_size((16, 24)) == pytest.approx(
        network().compute_conv_feature_map_size((8, 12)), rel=0.02
    )
