import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st
from networks import CONV, assert_same_function, randomised
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from nnunetv2_slender.architectures import WindowAttention


@st.composite
def windows_and_sizes(draw):
    dims = draw(st.sampled_from([2, 3]))
    window = draw(st.tuples(*[st.sampled_from([4, 3, 1, None])] * dims).filter(lambda w: set(w) != {1}))
    return window, draw(st.tuples(*[st.integers(1, 10 if dims == 2 else 4)] * dims))


@given(shapes=windows_and_sizes(), channels=st.sampled_from([4, 5, 12]))
def test_it_equals_a_loop_over_voxels(shapes, channels):
    window, size = shapes
    attention = randomised(WindowAttention(CONV[len(size)], channels, window))
    x = torch.randn(2, channels, *size, dtype=torch.double, requires_grad=True)
    expected = references.self_attention(x, dict(attention.named_parameters()), window)
    assert_same_function([attention(x)], [expected], [x, *attention.parameters()])


def test_a_window_that_sticks_out_sees_only_its_real_voxels():
    attention = randomised(WindowAttention(nn.Conv3d, 8, (4, 4, 4)))
    x = torch.randn(1, 8, 5, 4, 7, dtype=torch.double)
    assert_close(attention(x), references.self_attention(x, attention.state_dict(), (4, 4, 4)))
    # Whatever its weights, a mean over real voxels leaves a constant as it is. Padding would dilute it.
    constant = attention(x[..., :1, :1, :1].expand_as(x))
    assert_close(constant, constant[..., :1, :1, :1].expand_as(constant))


@pytest.mark.parametrize("size", [(8, 8, 8), (5, 4, 7)])
def test_it_runs_on_the_fused_kernel_which_stores_no_logits(size):
    x = torch.randn(2, 8, *size, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        WindowAttention(nn.Conv3d, 8, (4, 4, 4))(x).sum().backward()
    assert x.grad.all()


def test_more_windows_than_cuda_takes_at_once(monkeypatch):
    calls = []
    real = nn.functional.scaled_dot_product_attention

    def counted(q, *others, **options):
        calls.append(q.shape)
        return real(q, *others, **options)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", counted)
    attention = WindowAttention(nn.Conv2d, 4, (2, 2), heads=1).requires_grad_(False)
    x = torch.randn(2, 4, 364, 363)
    y = attention(x)
    assert sum(shape[0] for shape in calls) == 2 * 182 * 182 > 65535
    assert all(shape[0] <= 65535 and shape[-1] % 8 == 0 for shape in calls)
    corner = (slice(1, 2), slice(None), slice(360, None), slice(358, None))
    assert_close(y[corner], references.self_attention(x[corner], attention.state_dict(), (2, 2), heads=1))


def test_logits_beyond_half_precision_stay_finite():
    attention = WindowAttention(nn.Conv2d, 16, (8, 8))
    x = 2000 * torch.randn(1, 16, 12, 12)  # q · k is in the millions
    with torch.autocast("cpu", torch.float16):
        y = attention(x)
    assert y.dtype == torch.float16
    assert y.isfinite().all()


@pytest.mark.parametrize("window", [(8,), (8, 0), (1, 1)])
def test_a_bad_window_is_named(window):
    with pytest.raises(ValueError, match="window needs 2"):
        WindowAttention(nn.Conv2d, 4, window)
