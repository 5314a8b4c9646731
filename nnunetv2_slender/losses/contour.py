"""The contour loss (Liu et al. 2025, Eq. 5)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nnunetv2_slender.losses.classes import ClassWeights, check_shapes, mean_ratio

_CLASSES_AT_ONCE = 4


def contour(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """``maxpool(x) + maxpool(-x)``: the range of each voxel's 3x3 or 3x3x3 neighbourhood.

    Voxels where ``mask`` is false count as lying outside the image: they have no contour and are nobody's
    neighbour. So a structure that is cut by the mask, or by the border, has no contour along the cut.
    """
    if x.dtype == torch.bool:  # A label's needs no pooling: there is one where both values are near.
        inside = torch.ones_like(x) if mask is None else mask
        return _dilated(x & inside) & _dilated(~x & inside) & inside
    both = torch.cat((x, -x), dim=1)
    if mask is not None:
        both = both.masked_fill(~mask, -torch.inf)
    # Pooling is vectorised over the channels when they come last.
    if x.ndim == 4:
        pooled = functional.max_pool2d(both.contiguous(memory_format=torch.channels_last), 3, 1, 1)
    else:
        pooled = functional.max_pool3d(both.contiguous(memory_format=torch.channels_last_3d), 3, 1, 1)
    edges = torch.add(*pooled.chunk(2, dim=1))
    return edges if mask is None else edges.masked_fill(~mask, 0)


def _dilated(x: Tensor) -> Tensor:
    for axis in range(2, x.ndim):
        wide = functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [1, 1])
        x = x | wide.narrow(axis, 0, x.shape[axis]) | wide.narrow(axis, 2, x.shape[axis])
    return x


def contour_loss(
    probabilities: Tensor,
    one_hot_target: Tensor,
    class_weights: ClassWeights = None,
    mask: Tensor | None = None,
    all_reduce: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The weighted mean over classes of ``‖contour(G) - contour(P)‖ / ‖contour(G)‖``.

    Each Frobenius norm spans the whole batch. A class with no contour in the target is left out, and if
    none has one the loss is 0. It is computed in float32 at least, whatever the inputs' type.

    Args:
        probabilities: P, ``(batch, classes, *spatial)`` in 2D or 3D. Every channel counts.
        one_hot_target: G, of the same shape. Its channels may overlap.
        class_weights: One non-negative number per class. The default is equal weights.
        mask: ``(batch, 1, *spatial)``, false where voxels are to be ignored.
        all_reduce: If several processes share the batch, a differentiable sum of a tensor over them.
    """
    check_shapes(probabilities, one_hot_target, class_weights)
    shape = tuple(probabilities.shape)
    if mask is not None:
        if mask.shape != (shape[0], 1, *shape[2:]):
            raise ValueError(f"Expected a mask of shape {(shape[0], 1, *shape[2:])}, not {tuple(mask.shape)}")
        mask = mask.bool()

    dtype = torch.promote_types(probabilities.dtype, torch.float32)
    # Pooling keeps 28 bytes per class and voxel. With many classes, pool a few at a time and keep nothing.
    norms = _norms if shape[1] <= _CLASSES_AT_ONCE else partial(checkpoint, _norms, use_reentrant=False)
    groups = zip(
        probabilities.to(dtype).split(_CLASSES_AT_ONCE, dim=1),
        one_hot_target.split(_CLASSES_AT_ONCE, dim=1),
        strict=True,
    )
    class_norms = torch.cat([norms(*group, mask) for group in groups], dim=1)
    if all_reduce is not None:
        squares = all_reduce(class_norms.square())
        class_norms = squares.where(squares != 0, 1).sqrt() * (squares != 0)  # sqrt has no gradient at 0
    error, scale = class_norms
    return mean_ratio(error, scale, class_weights)


def _norms(probabilities: Tensor, one_hot_target: Tensor, mask: Tensor | None) -> Tensor:
    """The loss's numerators and denominators, ``(2, classes)``."""
    axes = (0, *range(2, probabilities.ndim))
    target = one_hot_target if one_hot_target.dtype == torch.bool else one_hot_target.to(probabilities.dtype)
    true_contour = contour(target, mask).to(probabilities.dtype)
    difference = true_contour - contour(probabilities, mask)
    return torch.stack((vector_norm(difference, dim=axes), vector_norm(true_contour, dim=axes)))
