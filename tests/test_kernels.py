"""Each kernel of the fast path against PyTorch's own layer in float64: outputs and gradients."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import CONV
from torch import nn
from torch.nn import functional

from nnunetv2_slender.architectures import CMRBlock, WindowAttention, accelerate
from nnunetv2_slender.architectures.fast import attention, direct, patches, winograd
from nnunetv2_slender.architectures.fast.convolution import convolve, separable_strip
from nnunetv2_slender.architectures.fast.layout import channels_last
from nnunetv2_slender.architectures.fast.norm import sum_of_norms
from nnunetv2_slender.architectures.fast.sums import weighted_sum

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
dimensions = st.sampled_from([2, 3])


def assert_alike(fast, module, *inputs, plain=None, tolerance=2e-5, dtype=torch.float32):
    """`fast(module, *inputs)` with the channels last, against `plain` or the module in float64."""
    inputs = [x.to(dtype) for x in inputs]
    tolerance = 0.02 if dtype == torch.bfloat16 else tolerance
    exact = copy.deepcopy(module).double()
    results = []
    for function, own, given_inputs in (
        (fast, module, [channels_last(x).detach() for x in inputs]),
        (plain or nn.Module.__call__, exact, [x.double() for x in inputs]),
    ):
        y = function(own, *[x.requires_grad_() for x in given_inputs])
        direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
        results.append([y, *torch.autograd.grad(y, [*given_inputs, *own.parameters()], direction)])
    for ours, theirs in zip(*results, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * (1 + theirs.abs().max())


def geometry_of(conv):
    return patches.Geometry(conv.stride, conv.padding, conv.dilation)


def as_chosen(conv, x):
    return convolve(x, conv.weight, conv.bias, *geometry_of(conv), conv.groups)


@st.composite
def convolutions(draw, groups=(1,), sizes=(1, 2, 5, 6), margins=(0, 0, 1)):
    def each_axis(*among):
        return draw(st.tuples(*[st.sampled_from(among)] * dims))

    dims, count = draw(dimensions), draw(st.sampled_from(groups))
    kernel, dilation = each_axis(3, 1, 5), each_axis(1, 1, 2)
    padding = [
        n // 2 * gap + more for n, gap, more in zip(kernel, dilation, each_axis(*margins), strict=True)
    ]
    inputs, outputs = (count * draw(st.sampled_from([1, 3, 9, 40])) for _ in range(2))
    conv = CONV[dims](
        inputs, outputs, kernel, each_axis(1, 1, 2), padding, dilation, count, draw(st.booleans())
    )
    return conv, torch.randn(draw(st.integers(1, 2)), inputs, *each_axis(*sizes))


@settings(max_examples=150)
@given(convolutions(groups=(1, 1, 4)))
def test_the_chosen_convolution(case):
    assert_alike(as_chosen, *case)


@settings(max_examples=150)
@given(convolutions(groups=(1, 1, 1, 4), sizes=(6, 7, 8, 1, 2, 3, 4, 5), margins=(0,)))
def test_the_chosen_convolution_in_bfloat16(case):
    with torch.autocast("cpu", torch.bfloat16):
        assert_alike(as_chosen, *case, tolerance=0.03)


def test_one_channel_whose_rows_are_a_single_step():
    assert_alike(as_chosen, nn.Conv3d(1, 64, 3, (1, 1, 2), 1), torch.randn(3, 1, 8, 10, 2))


@pytest.mark.parametrize("kernel", [direct.Convolution.apply, patches.convolved], ids=["direct", "patches"])
@given(convolutions().filter(lambda case: max(case[0].kernel_size) > 1))
def test_the_general_convolutions(kernel, case):
    assert_alike(lambda conv, x: kernel(x, conv.weight, conv.bias, geometry_of(conv)), *case)


@pytest.mark.parametrize("channels", [(1, 4), (3, 16), (32, 2), (40, 70)])
@pytest.mark.parametrize(("size", "stride"), [((12, 20), 2), ((130, 141), 1)])
def test_pointwise_convolutions(channels, size, stride):
    assert_alike(as_chosen, nn.Conv2d(*channels, 1, stride), torch.randn(2, channels[0], *size))


@settings(max_examples=100)
@given(st.data())
def test_winograds_convolution_at_any_size_and_in_any_slabs(data):
    kernel = data.draw(st.sampled_from([(3, 3), (1, 3, 3), (3, 3, 3)]))
    gap, bias = data.draw(st.integers(1, 3)), data.draw(st.booleans())
    size = data.draw(st.tuples(st.integers(1, 3), *[st.integers(1, 19)] * len(kernel)))
    conv = CONV[len(kernel)](3, 5, kernel, 1, [n // 2 * gap for n in kernel], gap, bias=bias)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_SLAB_VALUES_PER_THREAD", data.draw(st.sampled_from([1, 400, 2000, 10**6])))
        patch.setattr(winograd, "_FEWEST_TILES_IN_A_SLAB", 1)
        x = torch.randn(size[0], 3, *size[1:])
        assert_alike(lambda conv, x: winograd.Convolution.apply(x, conv.weight, conv.bias, gap), conv, x)


@pytest.mark.parametrize("size", [(72, 64), (20, 32, 28)])
def test_a_wide_block_is_the_same_with_winograds_convolution(size, monkeypatch):
    monkeypatch.setattr(winograd, "_NARROWEST", 24)
    block, x = CMRBlock(CONV[len(size)], 48, 48, nonlin=nn.Softplus), torch.randn(2, 48, *size) + 3
    assert winograd.pays(x, block.conv.weight, geometry_of(block.conv))
    with torch.inference_mode():  # whose tensors, kept for later calls, must not spoil a training
        accelerate(copy.deepcopy(block))(x)
    block.conv.bias = None  # Before a norm, its gradient is all rounding.
    assert_alike(lambda own, x: accelerate(own)(x), block, x, tolerance=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"padding": 0},
        {"dilation": (1, 2), "padding": (1, 2)},
        {"kernel_size": (1, 3), "padding": (0, 1)},
    ],
    ids=str,
)
def test_wide_convolutions_that_winograds_cannot_replace(options):
    conv = nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1} | options)
    assert_alike(as_chosen, conv, torch.randn(1, 128, 32, 40))


@given(st.data())
def test_a_strip_along_each_axis(data):
    dims, channels = data.draw(dimensions), data.draw(st.sampled_from([1, 9, 16]))
    kernel = data.draw(st.permutations([5, *[1] * (dims - 1)]))
    depthwise = CONV[dims](
        channels, channels, kernel, 1, [n // 2 for n in kernel], groups=channels, bias=False
    )
    both = nn.Sequential(depthwise, CONV[dims](channels, 7, 1, bias=data.draw(st.booleans())))
    x = torch.randn(2, channels, *data.draw(st.tuples(*[st.integers(1, 7)] * dims)))
    assert_alike(lambda own, x: separable_strip(x, *own), both, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_alike(lambda own, x: separable_strip(x, *own), both, x, tolerance=0.03)


@pytest.mark.parametrize("shape", [(2, 5, 6, 7), (1, 5, 6, 7), (1, 3, 70, 70), (3, 1, 4, 5, 6)], ids=str)
@pytest.mark.parametrize("terms", [1, 3])
@precisions
def test_a_sum_of_norms(shape, terms, dtype):
    kind = nn.InstanceNorm2d if len(shape) == 4 else nn.InstanceNorm3d
    norms = nn.ModuleList(kind(shape[1], eps=0.1**k, affine=True) for k in range(terms))
    for parameter in norms.parameters():
        nn.init.normal_(parameter)
    assert_alike(
        lambda own, *parts: sum_of_norms(accelerate(own), parts),
        norms,
        *[torch.randn(shape) + (3 if dtype == torch.float32 else 60) for _ in norms],
        plain=lambda own, *parts: sum(norm(x) for norm, x in zip(own, parts, strict=True)),
        dtype=dtype,
    )


def test_the_norm_does_not_drift_over_a_large_patch_with_a_flat_background():
    x = torch.full((1, 2, 128, 128, 128), 3.3)
    x[..., :9] += torch.randn(1, 2, 128, 128, 9)
    norm = accelerate(nn.Sequential(nn.InstanceNorm3d(2, affine=True)))
    torch.testing.assert_close(norm(x).double(), functional.instance_norm(x.double()), rtol=2e-3, atol=2e-3)


@precisions
def test_a_weighted_sum(dtype):
    assert_alike(
        lambda _, weights, plus, *parts: weighted_sum(weights, parts, plus),
        nn.Module(),
        *[torch.randn(2, channels, 3, 4) for channels in (2, 5, 5, 5)],
        plain=lambda _, weights, plus, a, b: plus + weights[:, :1] * a + weights[:, 1:] * b,
        dtype=dtype,
    )


@pytest.mark.parametrize("logits_at_once", [1, 50_000, 2**20])
@pytest.mark.parametrize(
    ("window", "size"), [((8, 8), (20, 24)), ((4, 4, 4), (8, 4, 8)), ((1, None), (3, 21))]
)
def test_attention_in_any_chunks(window, size, logits_at_once, monkeypatch):
    monkeypatch.setattr(attention, "_LOGITS_AT_ONCE", logits_at_once)
    assert_alike(
        nn.Module.__call__, WindowAttention(CONV[len(size)], 12, window), 3 * torch.randn(2, 12, *size)
    )
