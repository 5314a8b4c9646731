"""The Skeleton Recall loss (Kirchhoff et al. 2024, arXiv:2404.03010)."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnunetv2_slender.losses.classes import ClassWeights, check_shapes, mean_ratio


def skeleton_recall_loss(
    probabilities: Tensor,
    tubes: Tensor,
    class_weights: ClassWeights = None,
    all_reduce: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The weighted mean over classes of ``1 - Σ P S / Σ S``: the share of each tube that is missed.

    Each sum spans the whole batch. A class with no tube is left out, and if none has one the loss is 0.

    Args:
        probabilities: P, ``(batch, classes, *spatial)`` in 2D or 3D. Every channel counts.
        tubes: S, of the same shape: true in the label's voxels near its centre line.
        class_weights: One non-negative number per class. The default is equal weights.
        all_reduce: If several processes share the batch, a differentiable sum of a tensor over them.
    """
    check_shapes(probabilities, tubes, class_weights)
    axes, dtype = (0, *range(2, tubes.ndim)), torch.promote_types(probabilities.dtype, torch.float32)
    sums = torch.stack(((probabilities * tubes).sum(axes, dtype=dtype), tubes.sum(axes, dtype=dtype)))
    overlap, size = sums if all_reduce is None else all_reduce(sums)
    return mean_ratio(size - overlap, size, class_weights)
