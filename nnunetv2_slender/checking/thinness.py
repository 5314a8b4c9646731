"""How thin each class is."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunetv2_slender.checking.blocks import MOST_VOXELS, Block
from nnunetv2_slender.comparison.scoring.evaluation import in_threads
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.metrics.width import widths


@dataclass(frozen=True)
class Thinness:
    """Along the centre lines of all cases that were looked at."""

    cases: int = 0
    median_voxels: float = math.nan
    median_length: float = math.nan
    #: The share that is at most two voxels wide.
    thin_share: float = math.nan


def thinness(blocks: Sequence[Block], labelling: Labelling) -> dict[str, Thinness]:
    def measure(block: Block) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {name: widths(labelling.mask(block.ids, name), block.lengths) for name in block.names}

    found = defaultdict(list)
    for own in in_threads(measure, blocks, MOST_VOXELS):
        for name, both in own.items():
            found[name].append(both)
    return {name: _summary(found[name]) for name in labelling.classes}


def _summary(cases: list[tuple[np.ndarray, np.ndarray]]) -> Thinness:
    voxels, lengths = np.concatenate([np.empty((2, 0)), *cases], axis=1)
    if not voxels.size:
        return Thinness(len(cases))
    return Thinness(
        len(cases), float(np.median(voxels)), float(np.median(lengths)), float(np.mean(voxels < 2.5))
    )
