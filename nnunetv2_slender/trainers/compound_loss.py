"""The CMR paper's whole loss (Liu et al. 2025, Eqs. 6 and 8), for the targets that nnU-Net's loaders make."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunetv2_slender.losses import contour_loss, skeleton_recall_loss
from nnunetv2_slender.workspace.nnunet_compat import AllReduceGrad

_SMOOTH = 1e-5  # nnU-Net's


class CompoundLoss(nn.Module):
    """``Dice + α CE + β contour + skeleton_weight skeleton``, with a weight for each class or region.

    Dice and CE are summed over the network's outputs with `weight_factors`; the other terms see only the
    first, at full resolution. As in nnU-Net, the Dice term is the negated score. With equal class weights,
    α = 1 and no other terms, this is nnU-Net's loss. `terms` holds the unweighted terms of the last call.
    With a skeleton weight, the targets end with the dilated skeletons of `SkeletonTargetTransform`.
    With `ddp`, every rank gets the loss of the full batch, however the batch is split.
    """

    class_weights: Tensor
    beta: Tensor

    def __init__(
        self,
        class_weights: Sequence[float],
        weight_factors: Sequence[float] = (1.0,),
        *,
        alpha: float,
        contour: bool = True,
        skeleton_weight: float = 0.0,
        regions: bool = False,
        ignore_label: int | None = None,
        batch_dice: bool = False,
        ddp: bool = False,
    ):
        super().__init__()
        self.register_buffer("class_weights", torch.tensor(class_weights) / sum(class_weights))
        # A tensor, because compiled code would be compiled again for each new value of a float.
        self.register_buffer("beta", torch.zeros(()))
        self.weight_factors = [float(weight) for weight in weight_factors]
        self.alpha = alpha
        self.contour = contour
        self.skeleton_weight = skeleton_weight
        self.regions = regions
        self.ignore_label = ignore_label
        self.batch_dice = batch_dice
        self.all_reduce = AllReduceGrad.apply if ddp else None
        self.terms: dict[str, Tensor] = {}

    def forward(self, outputs: Tensor | Sequence[Tensor], targets: Tensor | Sequence[Tensor]) -> Tensor:
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        targets = [targets] if isinstance(targets, Tensor) else targets
        skeletons = targets[-1]
        targets = targets[:-1] if self.skeleton_weight else targets
        terms = dict.fromkeys(("dice", "ce"), torch.zeros_like(self.beta))
        for scale, (weight, output, target) in enumerate(
            zip(self.weight_factors, outputs, targets, strict=True)
        ):
            if weight == 0:
                continue
            read = self._read_regions if self.regions else self._read_labels
            probabilities, one_hot, mask, cross_entropy = read(output.float(), target)
            terms["dice"] = terms["dice"] + weight * self._compute_dice(probabilities, one_hot, mask)
            terms["ce"] = terms["ce"] + weight * cross_entropy
            if scale == 0 and self.contour:
                terms["contour"] = contour_loss(
                    probabilities, one_hot, self.class_weights, mask, self.all_reduce
                )
            if scale == 0 and self.skeleton_weight:
                class_skeletons = one_hot & skeletons  # An ignored voxel is in no class.
                terms["skeleton"] = skeleton_recall_loss(
                    probabilities, class_skeletons, self.class_weights, self.all_reduce
                )
        self.terms = {name: term.detach() for name, term in terms.items()}
        factors: dict[str, Tensor | float] = {
            "dice": 1,
            "ce": self.alpha,
            "contour": self.beta,
            "skeleton": self.skeleton_weight,
        }
        return torch.stack([term * factors[name] for name, term in terms.items()]).sum()

    def format_mean_terms(self, step_outputs: Sequence[Mapping[str, Any]]) -> str:
        """Return the mean of each term over `step_outputs`, and β, for the training log."""
        names = [name for name in self.terms if name in step_outputs[0]]  # A custom train_step may omit them.
        values = {name: np.mean([output[name] for output in step_outputs]) for name in names}
        if self.contour:  # In ASCII, because nnU-Net writes its log in the system's encoding.
            values["beta"] = self.beta.item()
        return ", ".join(f"{name} {value:.4f}" for name, value in values.items())

    def _read_labels(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Foreground probabilities, their targets, the mask and the CE, from one channel of label ids."""
        mask = None if self.ignore_label is None else target != self.ignore_label
        ids = (target if mask is None else target * mask).long()
        foreground = torch.arange(1, logits.shape[1], device=ids.device).view(-1, *[1] * (ids.ndim - 2))

        voxel_weights = functional.pad(self._get_ce_weights(), (1, 0), value=1)[ids]
        if mask is not None:
            voxel_weights = voxel_weights * mask
        log_probabilities = logits.log_softmax(dim=1)
        ce = -self._compute_ratio(
            (log_probabilities.gather(1, ids) * voxel_weights).sum(), voxel_weights.sum()
        )
        return log_probabilities[:, 1:].exp(), ids == foreground, mask, ce

    def _read_regions(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The same from one channel per region. With an ignore label, one more channel marks it."""
        mask = None if self.ignore_label is None else ~target[:, -1:].bool()
        one_hot = target[:, : logits.shape[1]].bool()
        weights = self._get_ce_weights().view(-1, *[1] * (logits.ndim - 2))
        bce = functional.binary_cross_entropy_with_logits(logits, one_hot.float(), weights, reduction="none")
        ce = (
            self._compute_mean(bce)
            if mask is None
            else self._compute_ratio((bce * mask).sum(), mask.sum() * bce.shape[1])
        )
        return logits.sigmoid(), one_hot, mask, ce

    def _get_ce_weights(self) -> Tensor:
        return self.class_weights * len(self.class_weights)

    def _compute_dice(self, probabilities: Tensor, one_hot: Tensor, mask: Tensor | None) -> Tensor:
        """nnU-Net's soft Dice. Its own class returns only the plain mean over classes."""
        if mask is not None:
            probabilities, one_hot = probabilities * mask, one_hot & mask
        axes = tuple(range(2, probabilities.ndim))
        sums = torch.stack(((probabilities * one_hot).sum(axes), probabilities.sum(axes) + one_hot.sum(axes)))
        if self.batch_dice:
            sums = self._sum_over_ranks(sums.sum(dim=1, keepdim=True))
        overlap, size = sums
        scores = ((2 * overlap + _SMOOTH) / (size + _SMOOTH) * self.class_weights).sum(dim=1)
        return -(scores[0] if self.batch_dice else self._compute_mean(scores))

    def _sum_over_ranks(self, tensor: Tensor) -> Tensor:
        """Return the sum over all ranks."""
        return tensor if self.all_reduce is None else self.all_reduce(tensor)

    def _compute_ratio(self, total: Tensor, count: Tensor) -> Tensor:
        total, count = self._sum_over_ranks(torch.stack((total, count.to(total.dtype))))
        return total / count.clamp(min=1e-8)

    def _compute_mean(self, values: Tensor) -> Tensor:
        return self._compute_ratio(values.sum(), values.new_full((), values.numel()))
