import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch.nn import functional
from torch.testing import assert_close
from workspace import IS_NNUNET_2_8

from nnunetv2_slender.trainers.compound_loss import CompoundLoss

REGIONS = [[1, 3, 5], [2, 3], [4, 5]]
WEIGHTS = [0.5, 0.2, 0.3]
IGNORE = 6

labels_and_regions = pytest.mark.parametrize("regions", [False, True], ids=["labels", "regions"])
with_and_without_ignore = pytest.mark.parametrize("ignore", [None, IGNORE], ids=["whole", "ignore"])


def as_target(ids, regions, ignore):
    """What nnU-Net's loader makes of label ids."""
    if not regions:
        return ids.short()
    groups = REGIONS if ignore is None else [*REGIONS, [ignore]]
    return torch.cat([torch.isin(ids, torch.tensor(group)) for group in groups], dim=1)


def random_batch(size, regions, ignore):
    ids = torch.randint(6 if regions else 4, (2, 1, *size))
    if ignore is not None:
        ids[torch.rand(ids.shape) < 0.3] = ignore
    logits = torch.randn(2, 3 if regions else 4, *size, requires_grad=True)
    return logits, as_target(ids, regions, ignore)


@labels_and_regions
@with_and_without_ignore
@given(dims=st.sampled_from([2, 3]), batch_dice=st.booleans(), seed=st.integers(0, 999))
def test_equals_nnunet_with_equal_weights_alpha_1_and_beta_0(regions, ignore, dims, batch_dice, seed):
    if IS_NNUNET_2_8 and regions and ignore:
        pytest.skip("nnU-Net 2.8.1 sums this cross-entropy over the regions, and 2.9 averages it")
    torch.manual_seed(seed)
    outputs, targets = zip(*(random_batch([n] * dims, regions, ignore) for n in (8, 4, 2)), strict=True)
    scales = [2 / 3, 1 / 3, 0]
    dice = {"batch_dice": batch_dice, "do_bg": regions, "smooth": 1e-5, "ddp": False}
    if regions:
        stock = DC_and_BCE_loss({}, dice, use_ignore_label=ignore is not None)
    else:
        stock = DC_and_CE_loss(dice, {}, ignore_label=ignore, dice_class=MemoryEfficientSoftDiceLoss)
    ours = CompoundLoss(
        [1, 1, 1], scales, alpha=1, regions=regions, ignore_label=ignore, batch_dice=batch_dice
    )

    actual, expected = ours(outputs, targets), DeepSupervisionWrapper(stock, scales)(outputs, targets)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, outputs[:2]), torch.autograd.grad(expected, outputs[:2]))


@labels_and_regions
@with_and_without_ignore
def test_each_term_is_weighted_by_class(regions, ignore):
    logits, target = random_batch((6, 7), regions, ignore)
    loss = CompoundLoss([5, 2, 3], alpha=0.8, regions=regions, ignore_label=ignore, batch_dice=True)
    loss.beta.fill_(0.25)
    total = loss(logits, target)

    logits, weights = logits.detach(), torch.tensor(WEIGHTS)
    if regions:
        mask = torch.ones_like(target[:, :1]) if ignore is None else ~target[:, -1:]
        p, g = logits.sigmoid(), target[:, :3]
        bce = -torch.where(g, p, 1 - p).log()
        ce = sum(3 * w * bce[:, [c]][mask].mean() for c, w in enumerate(weights)) / 3
    else:
        mask = target != IGNORE
        p, g = logits.softmax(1)[:, 1:], torch.cat([target == c for c in (1, 2, 3)], 1)
        ce_weights = torch.tensor([1, 1.5, 0.6, 0.9])
        ce = functional.cross_entropy(logits, target[:, 0].long(), ce_weights, ignore_index=IGNORE)
    dice = -(weights * 2 * (p * g * mask).sum((0, 2, 3)) / ((p + g) * mask).sum((0, 2, 3))).sum()
    contour = references.contour_loss(p, g, WEIGHTS, mask)

    terms = {name: term.item() for name, term in loss.terms.items()}
    assert terms == pytest.approx({"dice": dice.item(), "ce": ce.item(), "contour": contour}, rel=1e-4)
    assert total.item() == pytest.approx((dice + 0.8 * ce + 0.25 * contour).item(), rel=1e-4)


def test_the_contour_term_is_at_full_resolution_and_outside_the_scale_weights():
    outputs, targets = zip(*(random_batch((n, n), False, None) for n in (8, 4)), strict=True)
    loss = CompoundLoss([1, 1, 1], [2 / 3, 1 / 3], alpha=0.8)
    without = loss(outputs, targets)
    loss.beta.fill_(1)
    one_hot = torch.cat([targets[0] == c for c in (1, 2, 3)], 1)
    expected = references.contour_loss(outputs[0].detach().softmax(1)[:, 1:], one_hot)
    assert (loss(outputs, targets) - without).item() == pytest.approx(expected, rel=1e-5)


@labels_and_regions
@pytest.mark.parametrize("weights", [WEIGHTS, [0, 1, 1]])
@pytest.mark.parametrize("scale", [1, 1e4], ids=["unsure", "saturated"])
@pytest.mark.parametrize(
    "present",
    [[0], [0, 1], [1], [IGNORE]],
    ids=["no foreground", "a class absent", "one class", "all ignored"],
)
def test_loss_and_gradients_stay_finite(regions, weights, scale, present):
    ids = torch.tensor(present)[torch.randint(len(present), (2, 1, 4, 5, 6))]
    logits = (scale * torch.randn(2, 3 if regions else 4, 4, 5, 6)).requires_grad_()
    loss = CompoundLoss(weights, alpha=0.8, regions=regions, ignore_label=IGNORE)
    loss.beta.fill_(0.3)
    value = loss(logits, as_target(ids, regions, IGNORE))
    value.backward()
    assert value.isfinite()
    assert logits.grad.isfinite().all()
    if present == [IGNORE]:
        assert not logits.grad.any()
