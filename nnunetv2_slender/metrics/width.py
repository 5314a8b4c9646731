"""How wide a mask is along its centre line."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import KDTree

from nnunetv2_slender.metrics.masks import spatial_axes, squeezed
from nnunetv2_slender.metrics.skeleton import skeleton

_MOST_POINTS = 2000


def widths(mask: ArrayLike, spacing: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """The diameter of the largest ball at points along the centre line: in voxels, and in the spacing's unit.

    The image's border is no edge. A mask that is empty or full has no widths.
    """
    mask = np.asarray(mask, dtype=bool)
    lengths = np.array([spacing[axis] for axis in spatial_axes(mask.shape)], float)
    mask = squeezed(mask)
    outside = np.argwhere(ndimage.binary_dilation(mask) > mask)
    if not len(outside):
        return np.empty(0), np.empty(0)
    points = np.argwhere(skeleton(mask))
    # The middle of an even width lies between voxels.
    nudges = list(itertools.product((-0.5, 0, 0.5), repeat=mask.ndim))
    centres = points[:: -(-len(points) // _MOST_POINTS), None] + nudges

    def diameters(scale: np.ndarray) -> np.ndarray:
        # The edge lies half a voxel before the nearest voxel outside.
        tree = KDTree(outside * scale)
        offsets = np.abs(outside[tree.query(centres * scale)[1]] - centres)
        return (2 * np.linalg.norm(np.maximum(offsets - 0.5, 0) * scale, axis=-1)).max(axis=1)

    return diameters(np.ones(mask.ndim)), diameters(lengths)
