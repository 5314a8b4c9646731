"""How much two masks overlap."""

import math
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnunetv2_slender.metrics.masks import as_masks


@dataclass(frozen=True)
class Confusion:
    """Counts of voxels. Add those of several cases to pool them.

    If both masks are empty, the figures about foreground are NaN. If one is, they are 0.
    """

    tp: int = 0
    fp: int = 0
    fn: int = 0
    tn: int = 0

    @classmethod
    def of(cls, prediction: ArrayLike, reference: ArrayLike) -> Confusion:
        prediction, reference = as_masks(prediction, reference)
        tp, predicted, true = (
            int(np.count_nonzero(m)) for m in (prediction & reference, prediction, reference)
        )
        return cls(tp, predicted - tp, true - tp, reference.size - predicted - true + tp)

    def __add__(self, other: Confusion) -> Confusion:
        return Confusion(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def both_empty(self) -> bool:
        return not (self.tp or self.fp or self.fn)

    @property
    def one_empty(self) -> bool:
        return bool(self.tp + self.fp) != bool(self.tp + self.fn)

    @property
    def dice(self) -> float:
        """Which is also F1."""
        return self._found_among(self.tp + (self.fp + self.fn) / 2)

    @property
    def iou(self) -> float:
        return self._found_among(self.tp + self.fp + self.fn)

    @property
    def sensitivity(self) -> float:
        return self._found_among(self.tp + self.fn)

    @property
    def precision(self) -> float:
        return self._found_among(self.tp + self.fp)

    @property
    def specificity(self) -> float:
        return self.tn / (self.tn + self.fp) if self.tn + self.fp else math.nan

    @property
    def accuracy(self) -> float:
        return (self.tp + self.tn) / total if (total := sum(astuple(self))) else math.nan

    def _found_among(self, voxels: float) -> float:
        return math.nan if self.both_empty else self.tp / voxels if voxels else 0.0


def dice(prediction: ArrayLike, reference: ArrayLike) -> float:
    """``2 |P ∩ R| / (|P| + |R|)``, which is also F1. NaN if both are empty."""
    return Confusion.of(prediction, reference).dice
