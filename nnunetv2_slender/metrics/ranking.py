"""How well scores rank the foreground above the background: the ROC and precision-recall curves."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

POOLING_LEVELS = 2**16


@cache
def _pooling_edges() -> np.ndarray:
    """Where the levels begin. They are 0.00003 wide at 0.5, and narrower where scores crowd, at 0 and 1."""
    logits = np.sinh(np.linspace(-5.2, 3.6, POOLING_LEVELS - 1))
    return np.concatenate([[-np.inf], 1 / (1 + np.exp(-logits))]).astype(np.float32)


@dataclass(frozen=True)
class Ranking:
    """How many foreground and background voxels have each level of score, from the lowest level up."""

    foreground: np.ndarray
    background: np.ndarray

    @classmethod
    def of(cls, scores: ArrayLike, reference: ArrayLike) -> Ranking:
        """The exact ranking of one case."""
        return cls.exact_and_poolable(scores, reference)[0]

    @classmethod
    def exact_and_poolable(cls, scores: ArrayLike, reference: ArrayLike) -> tuple[Ranking, Ranking]:
        """The second has fixed levels between 0 and 1. Those of many cases add up, in constant memory."""
        scores, reference = np.asarray(scores), np.asarray(reference, dtype=bool)
        if scores.shape != reference.shape:
            raise ValueError(f"The scores and the mask differ in shape: {scores.shape} and {reference.shape}")
        scores = scores.astype(np.result_type(scores, np.float32), copy=False)
        foreground, background = scores[reference], scores[~reference]
        foreground.sort()
        background.sort()
        if not all(np.isfinite(side[[0, -1]]).all() for side in (foreground, background) if len(side)):
            raise ValueError("The scores hold NaN or infinite values")

        def counted(edges: np.ndarray) -> Ranking:
            starts = [np.searchsorted(side, edges) for side in (foreground, background)]
            return cls(np.diff(starts[0], append=len(foreground)), np.diff(starts[1], append=len(background)))

        # A level for each foreground score, and one for all that lies between two of them.
        distinct = foreground[np.diff(foreground, prepend=-np.inf) > 0]
        edges = np.stack([distinct, np.nextafter(distinct, np.inf)], axis=1).ravel()
        return counted(np.insert(edges, 0, -np.inf)), counted(_pooling_edges())

    def __add__(self, other: Ranking) -> Ranking:
        if not len(self.foreground) == len(other.foreground) == POOLING_LEVELS:
            raise ValueError("Only poolable rankings can be added")
        return Ranking(self.foreground + other.foreground, self.background + other.background)

    @property
    def applies(self) -> bool:
        return bool(self.foreground.any() and self.background.any())

    def curves(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The false positive rate, sensitivity and precision, as the threshold falls."""
        used = (self.foreground + self.background > 0)[::-1]
        tp, fp = (np.cumsum(side[::-1][used]) for side in (self.foreground, self.background))
        return fp / fp[-1], tp / tp[-1], tp / (tp + fp)

    @property
    def auc_roc(self) -> float:
        """The chance that a foreground voxel outscores a background one. Ties count half."""
        if not self.applies:
            return math.nan
        outscored = np.cumsum(self.background) - self.background / 2
        return float((self.foreground * outscored).sum() / self.foreground.sum() / self.background.sum())

    @property
    def auc_pr(self) -> float:
        """Average precision: a sum of steps, since trapezoids would flatter it."""
        if not self.applies:
            return math.nan
        _, sensitivity, precision = self.curves()
        return float((np.diff(sensitivity, prepend=0) * precision).sum())
