"""Whether a prediction has the reference's branches, pieces and loops."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from nnunetv2_slender.metrics.masks import along, as_masks, bounding_box, squeezed
from nnunetv2_slender.metrics.skeleton import skeleton


def cldice(prediction: ArrayLike, reference: ArrayLike) -> float:
    """The harmonic mean of how much of each mask's skeleton lies in the other mask (Shit et al. 2021).

    It is 0 if one mask is empty, and NaN if both are.
    """
    prediction, reference = as_masks(prediction, reference)
    if not (prediction.any() and reference.any()):
        return 0.0 if prediction.any() or reference.any() else math.nan
    precision, sensitivity = reference[skeleton(prediction)].mean(), prediction[skeleton(reference)].mean()
    return float(2 * precision * sensitivity / (precision + sensitivity)) if precision else 0.0


def betti_numbers(mask: ArrayLike) -> tuple[int, ...]:
    """The numbers of pieces and loops, and in 3D of cavities.

    Foreground voxels are joined even by a corner, and background voxels only by a face.
    """
    mask = squeezed(np.asarray(mask, dtype=bool))
    mask = np.pad(mask[bounding_box(mask)], 1)
    pieces = label_pieces(mask)[1]
    euler = _euler_characteristic(mask)
    if mask.ndim == 2:
        return pieces, pieces - euler
    cavities = ndimage.label(~mask)[1] - 1
    return pieces, pieces + cavities - euler, cavities


def label_pieces(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Each voxel's piece, counted from 1, and their number."""
    return ndimage.label(mask, np.ones((3,) * mask.ndim))


def count_pieces(mask: np.ndarray) -> int:
    return label_pieces(mask[bounding_box(mask)])[1]


def _euler_characteristic(cells: np.ndarray, axis: int = 0) -> int:
    """Corners less edges plus faces less cubes, of the voxels as closed cubes. The border must be empty."""
    if axis == cells.ndim:
        return int(np.count_nonzero(cells))
    between = cells[along(axis, 1, None)] | cells[along(axis, None, -1)]
    return _euler_characteristic(between, axis + 1) - _euler_characteristic(cells, axis + 1)
