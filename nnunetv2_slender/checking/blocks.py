"""The parts of a label that are measured: all of it, or of a huge one a block around each class."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnunetv2_slender.comparison.scoring.labelling import Labelling

MOST_VOXELS = 2**22


@dataclass(frozen=True)
class Block:
    """Class ids with the axes z, y and x, and the classes that are measured in them."""

    ids: np.ndarray
    spacing: Sequence[float]
    #: The same, but for pictures, whose pixel size nnU-Net does not know.
    lengths: Sequence[float]
    names: Sequence[str]


def blocks(
    ids: np.ndarray, spacing: Sequence[float], lengths: Sequence[float], labelling: Labelling
) -> Iterator[Block]:
    present = [name for name in labelling.classes if labelling.mask(ids, name).any()]
    if ids.size <= MOST_VOXELS:
        yield Block(ids, spacing, lengths, present)
        return
    size = list(ids.shape)
    while math.prod(size) > MOST_VOXELS:
        size[size.index(max(size))] = max(size) * 9 // 10
    for name in present:
        starts = np.clip(
            _middle(labelling.mask(ids, name)) - np.array(size) // 2, 0, np.subtract(ids.shape, size)
        )
        window = tuple(slice(start, start + n) for start, n in zip(starts, size, strict=True))
        yield Block(ids[window].copy(), spacing, lengths, [name])


def _middle(mask: np.ndarray) -> list[int]:
    """A voxel of the mask: in its median slice, in that slice's median row, and so on."""
    if mask.ndim == 0:
        return []
    counts = mask.sum(axis=tuple(range(1, mask.ndim))).cumsum()
    index = int(np.searchsorted(counts, counts[-1] / 2))
    return [index, *_middle(mask[index])]
