import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from skimage import morphology
from workspace import TINY

from nnunetv2_slender.losses import skeleton_recall_loss
from nnunetv2_slender.trainers.compound_loss import CompoundLoss
from nnunetv2_slender.trainers.skeleton_targets import SkeletonTargetTransform


@pytest.mark.parametrize("size", [(6, 7), (3, 4, 5)])
def test_it_is_the_weighted_share_of_the_tubes_that_is_missed(size):
    probabilities = torch.rand(2, 3, *size, dtype=torch.double, requires_grad=True)
    tubes = torch.rand(2, 3, *size) < 0.3
    tubes[:, 1] = False
    first, last = (1 - probabilities[:, c][tubes[:, c]].mean() for c in (0, 2))
    assert skeleton_recall_loss(probabilities, tubes, [1, 5, 3]).item() == pytest.approx(
        (first + 3 * last).item() / 4
    )
    assert torch.autograd.gradcheck(lambda p: skeleton_recall_loss(p, tubes), probabilities, fast_mode=True)
    assert skeleton_recall_loss(probabilities, torch.zeros_like(tubes)) == 0


def test_large_tubes_do_not_overflow_half_precision():
    probabilities = torch.full((1, 1, 512, 512), 0.75, dtype=torch.half)
    assert skeleton_recall_loss(probabilities, probabilities > 0) == 0.25


def crossing():
    """A thick bar, a thin one that touches it, and an ignored band across both."""
    ids = torch.zeros(1, 40, 40, dtype=torch.int16)
    ids[:, 5:20, 2:38], ids[:, 20:22, 2:38], ids[:, :, 30:33] = 1, 2, 3
    return ids


def papers_tube(mask):
    line = morphology.skeletonize(mask[0].numpy())
    return morphology.dilation(line, morphology.diamond(2)) & mask[0].numpy()


@pytest.mark.parametrize("regions", [False, True])
def test_each_class_or_region_has_a_tube_of_its_own_and_ignored_voxels_have_none(regions):
    ids = crossing()
    masks = [(ids == 1) | ((ids == 2) & regions), ids == 2]
    target = torch.cat([*masks, ids == 3]) if regions else ids
    targets = SkeletonTargetTransform(2, regions)(segmentation=[target])["segmentation"]
    loss = CompoundLoss([1, 1], alpha=1, skeleton_weight=2, regions=regions, ignore_label=3)
    logits = torch.randn(1, 2 if regions else 3, 40, 40)
    total = loss([logits], [each[None] for each in targets])

    probabilities = (logits.sigmoid() if regions else logits.softmax(1)[:, 1:])[0].numpy()
    expected = np.mean(
        [1 - p[papers_tube(mask)].mean() for p, mask in zip(probabilities, masks, strict=True)]
    )
    assert papers_tube(masks[0]).sum() < masks[0].sum() / 2
    assert loss.terms["skeleton"].item() == pytest.approx(expected)
    without = CompoundLoss([1, 1], alpha=1, regions=regions, ignore_label=3)(logits, target[None])
    assert total.item() == pytest.approx(without.item() + 2 * expected)


def test_it_adds_to_nnunets_own_loss_but_never_to_the_baselines(phantoms, monkeypatch):
    options = f"{TINY} --patch-size 16 16 16 --skeleton-weight 0.5"  # and the kidney's class weights
    baseline, bot = (phantoms.trainer(options, f"nnUNetTrainer{name}") for name in ("Baseline", "BoT_Base"))
    # As a user's subclass would, with nnU-Net's static hook.
    monkeypatch.setattr(
        type(bot), "get_training_transforms", staticmethod(nnUNetTrainer.get_training_transforms)
    )
    batch = next(bot.get_dataloaders()[0])
    *targets, tubes = batch["target"]
    assert tubes.any()
    assert not tubes[targets[0] == 0].any()
    assert len(next(baseline.get_dataloaders()[0])["target"]) == len(targets)

    outputs = bot.network(batch["data"])
    total = bot.loss(outputs, batch["target"])
    torch.testing.assert_close(total, baseline.loss(outputs, targets) + 0.5 * bot.loss.terms["skeleton"])
    assert bot.loss.terms["skeleton"] > 0
