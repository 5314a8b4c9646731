"""Dropping specks and bridging gaps, in arrays of class ids.

Pieces are joined even by a corner, as in `metrics.betti_numbers`. The background's id is 0.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree
from skimage.draw import line_nd

from nnunetv2_slender.metrics.masks import bounding_box
from nnunetv2_slender.metrics.topology import label_pieces

_REACH = 2


def drop_specks(ids: np.ndarray, members: Sequence[int], largest: float) -> np.ndarray:
    """Each piece of these ids with up to so many voxels takes the id that it touches most."""
    ids, mask = ids.copy(), np.isin(ids, members)
    box = bounding_box(mask)
    pieces = label_pieces(mask[box])[0]
    is_small = np.bincount(pieces.ravel(), minlength=1) <= largest
    is_small[0] = False
    within = np.argwhere(is_small[pieces])
    piece, voxels = pieces[tuple(within.T)], within + [part.start for part in box]

    faces = np.vstack([sign * np.eye(ids.ndim, dtype=int) for sign in (1, -1)])
    beside = tuple(np.clip(voxels + faces[:, None], 0, np.subtract(ids.shape, 1)).T)
    touched = np.stack(np.broadcast_arrays(piece[:, None], ids[beside]))[:, ~mask[beside]]
    (owner, neighbour), counts = np.unique(touched, axis=1, return_counts=True)
    order = np.lexsort((neighbour, -counts, owner))
    owners, first = np.unique(owner[order], return_index=True)
    filling = np.zeros(len(is_small), ids.dtype)
    filling[owners] = neighbour[order[first]]
    ids[tuple(voxels.T)] = filling[piece]
    return ids


def bridge_gaps(
    ids: np.ndarray, members: Sequence[int], longest: float, spacing: Sequence[float], is_wide: bool = False
) -> np.ndarray:
    """Straight bridges join the nearest voxels of pieces that are up to so far apart, the shortest first.

    A bridge runs through no other class, and joins no pieces that are joined already. It is one voxel wide,
    or else about two, and then also covers the way between the middles of the two ends.
    """
    ids, mask = ids.copy(), np.isin(ids, members)
    box = bounding_box(mask)
    if not mask[box].size:
        return ids
    own, mask = ids[box], mask[box]
    pieces = label_pieces(mask)[0]
    surface = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    piece = pieces[tuple(surface.T)]
    joined = DisjointSet(range(piece.max() + 1))

    def fill_if_clear(voxels: Any, label: int) -> bool:
        if is_clear := bool(np.isin(own[voxels], (0, *members)).all()):
            own[voxels] = np.where(own[voxels] == 0, label, own[voxels])
        return is_clear

    for start, end in _nearest_pairs(surface * spacing, piece, longest):
        if joined.connected(piece[start], piece[end]):
            continue
        first, last = surface[start], surface[end]
        label = own[tuple(first)]
        if fill_if_clear(line_nd(first, last, endpoint=True), label):
            joined.merge(piece[start], piece[end])
            if is_wide:
                rod = _rod(_middle_near(first, pieces), _middle_near(last, pieces), own.shape, spacing)
                fill_if_clear(rod, label)
    return ids


def _middle_near(point: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """The nearest voxels of two pieces lie on their rims, and so beside a vessel's centre line."""
    corner = np.maximum(point - _REACH, 0)
    around = pieces[tuple(map(slice, corner, point + _REACH + 1, strict=True))]
    return corner + np.argwhere(around == pieces[tuple(point)]).mean(axis=0)


def _rod(start: np.ndarray, end: np.ndarray, shape: Sequence[int], spacing: Sequence[float]) -> Any:
    """The indices of the voxels within a distance of 1 from a segment."""
    low = np.maximum(np.floor(np.minimum(start, end)) - 1, 0).astype(int)
    high = np.minimum(np.ceil(np.maximum(start, end)) + 2, shape).astype(int)
    voxels = low + np.argwhere(np.ones(high - low, bool))
    offsets, axis = (voxels - start) * spacing, (end - start) * spacing
    along = np.clip(offsets @ axis / max(axis @ axis, 1e-9), 0, 1)
    return tuple(voxels[np.linalg.norm(offsets - along[:, None] * axis, axis=1) <= 1].T)


def _nearest_pairs(points: np.ndarray, piece: np.ndarray, longest: float) -> np.ndarray:
    """For pieces that are near each other, the indices of their nearest points. The nearest come first."""
    found = [np.empty((0, 3))]
    for sources, targets in _sides(piece):
        if len(sources) and len(targets):
            tree = KDTree(points[targets], balanced_tree=False)
            distance, nearest = tree.query(points[sources], distance_upper_bound=longest * (1 + 1e-9))
            near = np.isfinite(distance)
            found.append(np.column_stack((distance[near], sources[near], targets[nearest[near]])))
    candidates = np.concatenate(found)
    pairs = candidates[np.argsort(candidates[:, 0], kind="stable"), 1:].astype(int)
    joined = np.sort(piece[pairs], axis=1)
    _, firsts = np.unique(joined, axis=0, return_index=True)
    return pairs[np.sort(firsts)]


def _sides(piece: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of sets of points, such that any two pieces lie on opposite sides of some pair."""
    # The largest piece has most of the points, and so takes part only once.
    is_largest = piece == np.bincount(piece).argmax()
    others = np.flatnonzero(~is_largest)
    yield others, np.flatnonzero(is_largest)
    for bit in range(int(piece.max()).bit_length()):
        has_bit = piece[others] >> bit & 1 == 1
        yield others[has_bit], others[~has_bit]
        yield others[~has_bit], others[has_bit]
