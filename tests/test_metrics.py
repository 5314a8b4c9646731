"""The metrics against their definitions, other libraries and shapes whose answers are known."""

import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from scipy.spatial.distance import cdist
from shapes import ball, roughened, shell, torus
from skimage.measure import euler_number
from skimage.morphology import skeletonize
from sklearn import metrics as sklearn

from nnunetv2_slender.architectures.rivals.monai import import_monai
from nnunetv2_slender.datasets.reading import read_image
from nnunetv2_slender.metrics import Confusion, Ranking, betti_numbers, cldice, skeleton, surface_distances

monai = import_monai("metrics")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # MONAI's, about its own calls

SHAPES = array_shapes(min_dims=2, max_dims=3, min_side=2, max_side=7)
PAIRS = SHAPES.flatmap(lambda shape: st.tuples(arrays(bool, shape), arrays(bool, shape)))
SEEDS = st.integers(0, 2**32 - 1)


def noise(seed, dims):
    """Anything from dust to a sponge."""
    random = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(random.random(random.integers(4, 16, dims)), random.uniform(0, 1.2))
    return field > np.quantile(field, random.uniform(0.1, 0.9))


def plain_distances(a, b, spacing):
    points = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (a, b)]
    return cdist(*points).min(axis=1), cdist(*points).min(axis=0)


def real_pairs(data):
    """Two observers of one retina, and real vessel volumes with a roughened copy."""

    def mask(path):
        return read_image(data / path).pixels[..., 0] > 0

    yield mask("CHASE_DB1/Image_11L_2ndHO.png"), mask("CHASE_DB1/Image_11L_1stHO.png"), (1, 1)
    for volume in (
        mask("tUbeNet_OCTA/OCTA-Labels.tif"),
        mask("masks3d/brain_mra.nii.gz")[40:120, 120:320, 80:270],
    ):
        yield roughened(volume), volume, (0.8, 0.47, 0.52)


# Overlap and ranking


@given(PAIRS)
def test_counts_agree_with_scikit_learn(pair):
    prediction, reference = (mask.ravel() for mask in pair)
    assume(reference.any() and not reference.all())
    counts = Confusion.of(*pair)
    assert counts.dice == pytest.approx(sklearn.f1_score(reference, prediction))
    assert counts.iou == pytest.approx(sklearn.jaccard_score(reference, prediction))
    assert counts.accuracy == pytest.approx(sklearn.accuracy_score(reference, prediction))
    assert counts.sensitivity == pytest.approx(sklearn.recall_score(reference, prediction))
    assert counts.specificity == pytest.approx(sklearn.recall_score(~reference, ~prediction))
    assert counts.precision == pytest.approx(sklearn.precision_score(reference, prediction, zero_division=0))


@given(SEEDS, st.sampled_from([1, 2, 8]), st.sampled_from([np.float16, np.float32, np.float64]))
def test_aucs_agree_with_scikit_learn_whatever_the_ties(seed, digits, kind):
    random = np.random.default_rng(seed)
    reference = np.arange(300) % random.integers(2, 30) == 0
    scores = np.clip(random.normal(0.4 + 0.2 * reference, 0.3), 0, 1).round(digits).astype(kind)
    ranking = Ranking.of(scores, reference)
    scores = scores.astype(float)  # scikit-learn computes in their type.
    assert ranking.auc_roc == pytest.approx(sklearn.roc_auc_score(reference, scores), abs=1e-12)
    assert ranking.auc_pr == pytest.approx(sklearn.average_precision_score(reference, scores), abs=1e-12)


@pytest.mark.parametrize("confidence", [0.02, 1, 12, 40])
def test_pooled_aucs_hold_for_timid_and_for_saturated_models(confidence):
    random = np.random.default_rng(0)
    reference = random.random((6, 20_000)) < 0.1
    scores = torch.tensor(confidence * random.normal(1.5 * reference - 1.5)).float().sigmoid().numpy()
    first, *others = (Ranking.exact_and_poolable(*case)[1] for case in zip(scores, reference, strict=True))
    pooled, together = sum(others, first), (reference.ravel(), scores.ravel())
    assert pooled.auc_roc == pytest.approx(sklearn.roc_auc_score(*together), abs=1e-4)
    assert pooled.auc_pr == pytest.approx(sklearn.average_precision_score(*together), abs=1e-3)


def test_a_ranking_needs_both_classes_and_finite_scores():
    assert math.isnan(Ranking.of([0.2, 0.7], [0, 0]).auc_roc)
    assert math.isnan(Ranking.of([0.2, 0.7], [1, 1]).auc_pr)
    with pytest.raises(ValueError, match="NaN"):
        Ranking.of([0.2, math.nan, 0.1], [0, 0, 1])


# Surfaces


@given(PAIRS, st.tuples(*[st.floats(0.1, 5)] * 3))
def test_distances_follow_their_definitions(pair, spacing):
    assume(pair[0].any() and pair[1].any())
    spacing = spacing[: pair[0].ndim]
    found, sides = surface_distances(*pair, spacing), plain_distances(*pair, spacing)
    assert found.hd == pytest.approx(max(side.max() for side in sides))
    assert found.hd95 == pytest.approx(max(np.percentile(side, 95) for side in sides))
    assert found.avd == pytest.approx(max(side.mean() for side in sides))
    assert found.nsd(spacing[0]) == pytest.approx(np.mean(np.concatenate(sides) <= spacing[0] * 1.000001))


@pytest.mark.parametrize("shape", [(700, 600), (60, 80, 90)])
def test_noise_takes_the_other_route_to_the_same_distances(shape):
    prediction, reference = np.random.default_rng(0).random((2, *shape)) < np.reshape(
        [0.4, 0.001], (2, *[1] * len(shape))
    )
    reference[:9, :9] = True
    spacing = (2.5, 0.7, 1)[: len(shape)]
    surfaces = [mask & ~ndimage.binary_erosion(mask) for mask in (prediction, reference)]
    found = surface_distances(prediction, reference, spacing)
    for ours, (source, target) in ((found.from_prediction, surfaces), (found.from_reference, surfaces[::-1])):
        expected = ndimage.distance_transform_edt(~target, spacing)[source]
        np.testing.assert_allclose(np.sort(ours), np.sort(expected), rtol=1e-12)


def test_distances_agree_with_monai_on_real_masks(data):
    for prediction, reference, spacing in real_pairs(data):
        found = surface_distances(prediction, reference, spacing)
        masks = [torch.from_numpy(np.ascontiguousarray(mask))[None, None] for mask in (prediction, reference)]
        common = {"include_background": True, "spacing": spacing}
        assert found.hd95 > 0
        assert found.hd95 == pytest.approx(
            monai.compute_hausdorff_distance(*masks, percentile=95, **common).item()
        )
        assert found.hd == pytest.approx(monai.compute_hausdorff_distance(*masks, **common).item())
        assert found.nsd(1.1) == pytest.approx(monai.compute_surface_dice(*masks, [1.1], **common).item())


def test_a_picture_as_nnunet_holds_it_is_no_thin_volume():
    bar = np.zeros((20, 50), bool)
    bar[8:12, 10:40] = True
    moved = np.roll(bar, (2, 5), (0, 1))
    flat, held = surface_distances(moved, bar, (1, 1)), surface_distances(moved[None], bar[None], (999, 1, 1))
    assert len(held.from_reference) == 64
    assert (held.hd, held.hd95, held.avd) == (flat.hd, flat.hd95, flat.avd)
    assert cldice(moved[None], bar[None]) == cldice(moved, bar)
    assert betti_numbers(bar[None]) == (1, 0)
    assert surface_distances(0 * bar[None], bar[None], (999, 1, 1)).hd == pytest.approx(math.hypot(20, 50))


def test_a_stray_piece_shows_in_hd95():
    reference = np.zeros((60, 120), bool)
    reference[10, 10:110] = True
    prediction = reference.copy()
    prediction[50, 20:28] = True
    found = surface_distances(prediction, reference, (1, 1))
    assert (found.hd95, found.avd) == (40, pytest.approx(320 / 108))


def test_empty_masks():
    some, none = ball((9, 10, 11), 3), np.zeros((9, 10, 11))
    for pair in ((some, none), (none, some)):
        found, counts = surface_distances(*pair, (3, 2, 1)), Confusion.of(*pair)
        assert [found.hd, found.hd95, found.avd] == pytest.approx([math.hypot(27, 20, 11)] * 3)
        assert found.nsd(100) == cldice(*pair) == counts.dice == counts.precision == counts.sensitivity == 0
    found = surface_distances(none, none, (3, 2, 1))
    assert np.isnan([found.hd, found.hd95, found.avd, found.nsd(1), cldice(none, none)]).all()
    assert betti_numbers(none) == (0, 0, 0)


@pytest.mark.parametrize(
    ("shapes", "spacing", "message"),
    [
        (((4, 4), (4, 5)), None, "differ in shape"),
        (((4, 4), (4, 4)), (1, 1, 1), "2 positive numbers"),
        (((4, 4), (4, 4)), (1, 0), "2 positive numbers"),
        (((2, 4, 4, 4), (2, 4, 4, 4)), None, "2D or 3D"),
    ],
)
def test_mistakes_are_named(shapes, spacing, message):
    with pytest.raises(ValueError, match=message):
        surface_distances(*map(np.ones, shapes), spacing)


# Topology


def test_betti_numbers_of_known_shapes():
    assert betti_numbers([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) == (1, 1)
    assert betti_numbers(shell()) == (1, 0, 1)
    assert betti_numbers(torus()) == (1, 1, 0)
    assert betti_numbers(np.concatenate([torus(), shell(), torus()])) == (3, 2, 1)
    assert betti_numbers(np.eye(4)[:, :, None] * np.eye(4)) == (1, 0, 0)


@given(SEEDS, st.sampled_from([2, 3]))
def test_betti_numbers_add_up_to_the_euler_number(seed, dims):
    mask = noise(seed, dims)
    assert sum((-1) ** i * n for i, n in enumerate(betti_numbers(mask))) == euler_number(mask, dims)


@given(SEEDS, st.sampled_from([2, 3]))
def test_a_skeleton_lies_in_its_mask_and_keeps_its_topology(seed, dims):
    mask = noise(seed, dims)
    thin = skeleton(mask)
    assert not (thin > mask).any()
    assert betti_numbers(thin) == betti_numbers(mask)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("start", [2, 3])
@pytest.mark.parametrize(
    "section", [*(np.ones((n, n)) for n in (2, 3, 4, 6)), np.ones((2, 6)), ball((8, 8), 3.6)]
)
def test_a_bar_of_any_width_keeps_a_line_along_it(section, start, axis):
    bar = np.pad(np.repeat(section[None], 40, axis=0), start) > 0
    thin = np.moveaxis(skeleton(np.moveaxis(bar, 0, axis)), axis, 0)
    assert betti_numbers(thin) == (1, 0, 0)
    assert thin.any(axis=(1, 2)).sum() >= 40 - max(section.shape) - 4
    assert thin.sum() <= 44
    assert cldice(bar, bar) == 1


def test_cldice_notices_a_lost_branch_that_dice_does_not():
    reference = np.zeros((20, 60, 60), bool)
    reference[6:15, 6:15, 5:55] = reference[10, 15:58, 30] = True
    prediction = reference.copy()
    prediction[:, 15:] = False
    assert Confusion.of(prediction, reference).dice > 0.99
    assert cldice(prediction, reference) < 0.7


def test_cldice_is_close_to_the_usual_figure_on_real_masks(data):
    for prediction, reference, _ in real_pairs(data):
        shares = reference[skeletonize(prediction)].mean(), prediction[skeletonize(reference)].mean()
        usual = 2 * np.prod(shares) / sum(shares)
        assert usual < 0.97
        assert cldice(prediction, reference) == pytest.approx(usual, abs=0.01)
        assert betti_numbers(skeleton(reference)) == betti_numbers(reference)
