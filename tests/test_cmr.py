import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import CONV, TOPOLOGIES, assert_same_function, build, randomised
from torch import nn

from nnunetv2_slender.architectures import CMRBlock, CMRUNet, MultiDirectionalAttention

# The paper's Table 1.
ROWS = {
    "CMR": {},
    "CMR_AAB": {"bottleneck": "axial"},
    "CMR_NoBL": {"bottleneck": None},
    "CMR_NoGC": {"gated": False},
}


@st.composite
def block_arguments(draw):
    dims = draw(st.sampled_from([2, 3]))
    kernel = draw(st.tuples(*[st.sampled_from([3, 1])] * dims).filter(lambda sizes: 3 in sizes))
    stride = draw(st.tuples(*[st.sampled_from([1, 2])] * dims))
    return kernel, stride, draw(st.tuples(*[st.integers(3, 7)] * dims))


# 70 channels is past the width up to which strips are folded.
@pytest.mark.parametrize("channels", [(1, 4), (4, 4), (70, 5)])
@given(arguments=block_arguments())
def test_block_equals_the_equations(channels, arguments):
    kernel, stride, size = arguments
    block = randomised(CMRBlock(CONV[len(size)], *channels, kernel, stride))
    x = torch.randn(2, channels[0], *size, dtype=torch.double, requires_grad=True)
    expected = references.block(x, dict(block.named_parameters()), kernel, stride)
    assert_same_function([block(x)], [expected], [x, *block.parameters()])


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("trainer", ROWS)
def test_each_row_equals_the_equations(trainer, topology):
    network, x = build(trainer, topology)
    network, x = randomised(network), x.double()
    expected = references.unet(
        x, dict(network.named_parameters()), *TOPOLOGIES[topology][:2], **ROWS[trainer]
    )
    assert_same_function(network(x), expected, list(network.parameters()))


@pytest.mark.parametrize("residual", [False, True], ids=["plain", "ResEnc"])
def test_cmrb_differs_from_the_plans_own_network_in_the_bottleneck_alone(residual):
    stock, changed = (build(trainer, "3d", residual=residual)[0] for trainer in ("Baseline", "UNet_CMRB"))
    assert type(changed) is type(stock)
    [name] = (name for name, module in changed.named_modules() if isinstance(module, CMRBlock))
    assert name == ("encoder.stages.2.blocks.1" if residual else "encoder.stages.2.0.convs.1")
    assert all(name in key for key in stock.state_dict().keys() ^ changed.state_dict().keys())


def test_attention_sees_a_cross_of_five_voxels_along_its_axes():
    x = torch.randn(1, 2, 9, 9, 9, requires_grad=True)
    MultiDirectionalAttention(nn.Conv3d, 2, axes=[1, 2])(x)[0, :, 4, 4, 4].sum().backward()
    cross = torch.zeros(9, 9, 9, dtype=torch.bool)
    cross[4, 2:7, 4] = cross[4, 4, 2:7] = True
    assert torch.equal(x.grad[0].any(dim=0), cross)


def test_half_precision_stays_half():
    network, x = build("CMR", "2d")
    widths = set()
    for module in network.modules():
        if isinstance(module, MultiDirectionalAttention | CMRBlock):
            module.register_forward_hook(lambda _module, _input, output: widths.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        network(x)
    assert widths == {torch.bfloat16}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CMRBlock(3, 4, 4), "conv_op must be"),
        (lambda: CMRBlock(nn.Conv2d, 4, 4, kernel_size=2), "must be odd"),
        (lambda: CMRBlock(nn.Conv2d, 4, 4, stride=(1, 2, 2)), "one number or 2"),
        (lambda: MultiDirectionalAttention(nn.Conv2d, 4, axes=[2]), r"one or more of \(0, 1\)"),
        (lambda: CMRUNet(1, 3, (4, 8), nn.Conv2d, 3, (1, 2, 2), 2, 2, 2), "features_per_stage needs 3"),
        (
            lambda: CMRUNet(1, 2, 4, nn.Conv2d, 3, (1, 2), 2, 2, 2, bottleneck="axis"),
            "'cmr', 'axial' or None",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
