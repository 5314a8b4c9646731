"""How far apart the surfaces of two masks lie."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import KDTree

from nnunetv2_slender.metrics.masks import along, as_masks, bounding_box, spatial_axes, squeezed

# Where more than one voxel in this many is to be searched from or for, a distance map is the cheaper way.
_DENSE = 16
_FEW = 50_000


@dataclass(frozen=True)
class SurfaceDistances:
    """From each surface voxel of one mask to the nearest of the other, in the unit of the spacing.

    If one mask is empty, every distance is the image's diagonal. If both are, every figure is NaN.
    """

    from_prediction: np.ndarray
    from_reference: np.ndarray

    @property
    def hd(self) -> float:
        """The Hausdorff distance."""
        return self._worse([side.max() for side in self._sides])

    @property
    def hd95(self) -> float:
        """The larger of the two directions' 95th percentiles. Pooling them first would hide a stray piece."""
        return self._worse([np.percentile(side, 95) for side in self._sides])

    @property
    def avd(self) -> float:
        """The larger of the two directions' means."""
        return self._worse([side.mean() for side in self._sides])

    def nsd(self, tolerance: float) -> float:
        """Surface Dice: the share of both surfaces that lies within `tolerance` of the other."""
        if len(self._sides) < 2:
            return 0.0 if self._sides else math.nan
        # A distance of exactly the tolerance must not fall to rounding.
        near = sum(np.count_nonzero(side <= tolerance * (1 + 1e-6)) for side in self._sides)
        return float(near / sum(map(len, self._sides)))

    @property
    def _sides(self) -> list[np.ndarray]:
        return [side for side in (self.from_prediction, self.from_reference) if len(side)]

    @staticmethod
    def _worse(values: list[np.floating]) -> float:
        return float(max(values, default=math.nan))


def surface_distances(
    prediction: ArrayLike, reference: ArrayLike, spacing: Sequence[float] | None = None
) -> SurfaceDistances:
    """`spacing` has one entry for each of the arrays' axes, in their order. Without it, voxels are 1 wide."""
    prediction, reference = as_masks(prediction, reference)
    given = np.ones(reference.ndim) if spacing is None else np.asarray(spacing, dtype=float)
    if given.shape != (reference.ndim,) or not (np.isfinite(given) & (given > 0)).all():
        raise ValueError(f"The spacing must be {reference.ndim} positive numbers, but it is {spacing}")
    steps = given[spatial_axes(reference.shape)]
    prediction, reference = squeezed(prediction), squeezed(reference)
    diagonal = float(np.linalg.norm(steps * reference.shape))

    box = bounding_box(prediction, reference)
    predicted, true = _surface(prediction[box]), _surface(reference[box])
    if not (predicted.any() and true.any()):
        return SurfaceDistances(*(np.full(np.count_nonzero(side), diagonal) for side in (predicted, true)))
    return SurfaceDistances(_directed(predicted, true, steps), _directed(true, predicted, steps))


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels that share a face with the background or the array's border."""
    inner = mask.copy()
    for axis in range(mask.ndim):
        inner[along(axis, 1, None)] &= mask[along(axis, None, -1)]
        inner[along(axis, None, -1)] &= mask[along(axis, 1, None)]
        inner[along(axis, None, 1)] = inner[along(axis, -1, None)] = False
    return np.not_equal(mask, inner, out=inner)


def _directed(source: np.ndarray, target: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """In no particular order."""
    distances = np.zeros(np.count_nonzero(source))
    searches = np.count_nonzero(source > target)
    if searches + np.count_nonzero(target) // 4 > max(_FEW, source.size // _DENSE):
        # Asked for the distances too, SciPy would take four times the memory.
        nearest = ndimage.distance_transform_edt(~target, steps, return_distances=False, return_indices=True)
        done = 0
        for index, layer in enumerate(source):
            here = np.insert(_points(layer), 0, index, axis=1)
            offsets = (nearest[:, index][:, layer].T - here) * steps
            distances[done : (done := done + len(here))] = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    elif searches:
        tree = KDTree(_points(target) * steps, leafsize=32, balanced_tree=False, compact_nodes=False)
        threads = min(1 + searches // 2000, os.process_cpu_count() or 1, 8)
        distances[:searches] = tree.query(_points(source > target) * steps, workers=threads)[0]
    return distances


def _points(mask: np.ndarray) -> np.ndarray:
    # Several times faster than argwhere.
    return np.stack(np.unravel_index(np.flatnonzero(mask), mask.shape), axis=1)
