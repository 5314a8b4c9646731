"""Centre lines that keep a mask's pieces, loops and cavities.

In 3D, this peels the mask from six sides in turn, as Lee, Kashyap and Chu (1994) do. scikit-image's version
of that loses whole bars of even width. Here a voxel goes only if it is simple at that very moment.
"""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from nnunetv2_slender.metrics.masks import bounding_box, squeezed

# A 3x3x3 neighbourhood is a number of 27 bits, in the order of these offsets.
_OFFSETS = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
_CHUNK = 2**15


def _bits(chosen: np.ndarray) -> int:
    return sum(1 << int(bit) for bit in np.flatnonzero(chosen))


_FACES, _EDGES, _CORNERS = (_bits(np.abs(_OFFSETS).sum(axis=1) == n) for n in (1, 2, 3))
_NEIGHBOURS = _FACES | _EDGES | _CORNERS
_STEPS = [(3 ** (2 - axis), _bits(_OFFSETS[:, axis] < 1), _bits(_OFFSETS[:, axis] > -1)) for axis in range(3)]

_UNKNOWN, _KEEP, _SIMPLE = range(3)
# Filled as neighbourhoods are met. Untouched pages take no memory.
_verdicts = np.zeros(2**27, np.uint8)


def skeleton(mask: ArrayLike) -> np.ndarray:
    """A boolean array of the mask's shape. In 2D, it is scikit-image's."""
    whole = np.asarray(mask, dtype=bool)
    mask = squeezed(whole)
    result = np.zeros(mask.shape, bool)
    box = bounding_box(mask)
    if mask[box].size:
        result[box] = _thin_picture(mask[box]) if mask.ndim == 2 else _thin_volume(mask[box])
    return result.reshape(whole.shape)


def _thin_picture(mask: np.ndarray) -> np.ndarray:
    from skimage.morphology import skeletonize

    return skeletonize(mask)


def _thin_volume(mask: np.ndarray) -> np.ndarray:
    # With even sizes, a voxel's index tells the parity of its coordinates.
    padded = np.ascontiguousarray(np.pad(mask, [(1, 1 + size % 2) for size in mask.shape]))
    voxels = padded.ravel()
    z, y, x = padded.strides
    sides = (-x, x, y, -y, z, -z)
    index_type: type[np.signedinteger] = np.int32 if voxels.size < 2**31 else np.int64
    # For each side, the voxels whose neighbour on that side is background.
    open_to = {side: [np.flatnonzero(voxels > np.roll(voxels, -side)).astype(index_type)] for side in sides}
    while True:
        peeled = 0
        for side in sides:
            parts = [part[voxels[part]] for part in open_to[side]]
            candidates = np.concatenate(parts)
            open_to[side] = [candidates]
            removed = _peel(padded, candidates)
            peeled += len(removed)
            for other in sides:
                behind = removed - other
                open_to[other].append(behind[voxels[behind]])
        if not peeled:
            return padded[tuple(slice(1, 1 + size) for size in mask.shape)]


def _peel(padded: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Remove the candidates that neither end a line nor hold the shape together, and return them."""
    voxels = padded.ravel()
    around = np.append(_OFFSETS @ padded.strides, [0] * 5)  # 32, for packing
    candidates = _removable(voxels, candidates, around, keep_ends=True)
    # Voxels of equal parity on all axes do not touch, so each such group can go at once.
    z, y, x = (candidates // stride & 1 for stride in padded.strides)
    groups = z * 4 + y * 2 + x
    for group in np.flatnonzero(np.bincount(groups)):
        voxels[_removable(voxels, candidates[groups == group], around, keep_ends=False)] = False
    return candidates[~voxels[candidates]]


def _removable(voxels: np.ndarray, centres: np.ndarray, around: np.ndarray, keep_ends: bool) -> np.ndarray:
    chosen = np.empty(len(centres), bool)
    for start in range(0, len(centres), _CHUNK):
        bits = voxels.take(centres[start : start + _CHUNK, None] + around)
        codes = np.packbits(bits, bitorder="little").view("<u4") & _NEIGHBOURS
        simple = _is_simple(codes)
        # The end of a line has one neighbour.
        chosen[start : start + _CHUNK] = simple & (codes & (codes - 1) != 0) if keep_ends else simple
    return centres[chosen]


def _is_simple(codes: np.ndarray) -> np.ndarray:
    """Whether removing the centre changes no topology (Bertrand and Malandain 1994).

    Its foreground neighbours must be one piece, and so must its open faces, joined by way of open edges.
    """
    if len(new := codes[_verdicts[codes] == _UNKNOWN]):
        background = ~new & (_FACES | _EDGES)
        open_faces = background & _FACES
        simple = (new != 0) & (_flood(new, new, diagonally=True) == new)
        simple &= (open_faces != 0) & (
            _flood(open_faces, background, diagonally=False) & _FACES == open_faces
        )
        _verdicts[new] = np.where(simple, _SIMPLE, _KEEP)
    return _verdicts[codes] == _SIMPLE


def _flood(seeds: np.ndarray, allowed: np.ndarray, diagonally: bool) -> np.ndarray:
    """The bits of `allowed` that are connected to the lowest bit of `seeds`."""
    reached = seeds & (~seeds + 1)
    while True:
        grown = reached
        for shift, may_rise, may_fall in _STEPS:
            source = grown if diagonally else reached
            grown = grown | (source & may_rise) << shift | (source & may_fall) >> shift
        grown &= allowed
        if np.array_equal(grown, reached):
            return reached
        reached = grown
