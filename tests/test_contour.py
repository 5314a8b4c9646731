import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunetv2_slender.losses import contour, contour_loss, contour_weight

both_dimensions = pytest.mark.parametrize("dims", [2, 3])


def bar(dims):
    """One class: a vessel three voxels wide that leaves the patch at both ends of the last axis."""
    target = torch.zeros(1, 1, *[9] * dims)
    target[(0, 0, *[slice(3, 6)] * (dims - 1))] = 1
    return target


@both_dimensions
@given(data=st.data(), classes=st.integers(1, 6), masked=st.booleans(), seed=st.integers(0, 999))
def test_equals_numpy(dims, data, classes, masked, seed):
    size = data.draw(st.tuples(*[st.integers(1, 5)] * dims))
    weights = data.draw(st.none() | st.lists(st.integers(0, 3), min_size=classes, max_size=classes))
    torch.manual_seed(seed)
    probabilities = torch.rand(2, classes, *size)
    target = torch.rand(2, classes, *size) < torch.rand(1, classes, *[1] * dims) - 0.2
    mask = torch.rand(2, 1, *size) < 0.7 if masked else None
    expected = references.contour_loss(probabilities, target, weights, mask)
    assert contour_loss(probabilities, target, weights, mask).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(2, 2, 4, 5), (1, 5, 3, 3, 3)])
def test_gradient_equals_finite_differences(shape):
    probabilities = torch.rand(shape, dtype=torch.double, requires_grad=True)
    target, mask = torch.rand(shape) < 0.4, torch.rand(shape[0], 1, *shape[2:]) < 0.8
    assert torch.autograd.gradcheck(lambda p: contour_loss(p, target, mask=mask), probabilities)


@both_dimensions
def test_a_perfect_prediction_has_loss_0_and_a_finite_gradient(dims):
    prediction = bar(dims).requires_grad_()
    loss = contour_loss(prediction, bar(dims))
    loss.backward()
    assert loss == 0
    assert prediction.grad.isfinite().all()


@both_dimensions
def test_no_contour_along_the_border_or_an_ignored_cut(dims):
    target = bar(dims)
    whole = contour(target)
    assert torch.equal(whole, whole[..., 4:5].expand_as(whole))
    assert whole.sum() == 9 * (5 ** (dims - 1) - 1)

    mask = torch.ones_like(target, dtype=torch.bool)
    mask[..., 4:6] = False
    assert torch.equal(contour(target * mask, mask), whole * mask)


@both_dimensions
def test_ignored_predictions_get_no_gradient(dims):
    prediction = torch.rand_like(bar(dims), requires_grad=True)
    mask = torch.ones_like(prediction, dtype=torch.bool)
    mask[..., 3:7] = False
    contour_loss(prediction, bar(dims), mask=mask).backward()
    assert not prediction.grad[~mask].any()
    assert prediction.grad[mask].any()


def test_half_precision_inputs_are_summed_in_float32():
    target = torch.rand(1, 1, 400, 400) < 0.5  # more contour pixels than float16 can count
    prediction = torch.rand(target.shape).half()
    assert contour_loss(prediction, target) == contour_loss(prediction.float(), target)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(1, 1, 4, 4),), "one shape"),
        ((torch.zeros(1, 2, 4, 4), [1]), "2 class weights"),
        ((torch.zeros(1, 2, 4, 4), None, torch.ones(1, 4, 4)), r"mask of shape \(1, 1, 4, 4\)"),
    ],
)
def test_wrong_shapes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        contour_loss(torch.zeros(1, 2, 4, 4), *arguments)


@pytest.mark.parametrize(("progress", "beta"), [(0, 0.002008), (0.25, 0.022757), (0.5, 0.15), (1, 0.297992)])
def test_schedule(progress, beta):
    assert contour_weight(progress) == pytest.approx(beta, abs=1e-6)
