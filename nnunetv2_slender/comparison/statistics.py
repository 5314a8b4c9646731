"""Whether one run's mean is better than another's on the same cases, or only seems so.

A run's scores are an array of cases by classes, with NaN where a figure does not apply. Its mean is that of
the classes' means. Cases of one group, such as a person's two eyes, are resampled and swapped together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

LEVEL = 0.05
RESAMPLES = 2**14
_BATCH = 2**10

Interval = tuple[float, float]


@dataclass(frozen=True)
class Sample:
    """For each group and class, the sum of the scores and their number."""

    sums: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, groups: Sequence[object]) -> Sample:
        rows = {group: row for row, group in enumerate(dict.fromkeys(groups))}
        sums, counts = np.zeros((2, len(rows), scores.shape[1]))
        np.add.at(sums, [rows[group] for group in groups], np.nan_to_num(scores))
        np.add.at(counts, [rows[group] for group in groups], ~np.isnan(scores))
        return cls(sums, counts)

    @property
    def mean(self) -> float:
        return float(_mean(self.sums.sum(axis=0), self.counts.sum(axis=0)))

    def resampled_means(self) -> np.ndarray:
        """Seeded, so that all samples of the same groups are drawn alike and their means stay paired."""
        random, groups = np.random.default_rng(0), len(self.sums)
        draws = (
            random.multinomial(groups, [1 / groups] * groups, _BATCH) for _ in range(RESAMPLES // _BATCH)
        )
        return np.concatenate([_mean(times @ self.sums, times @ self.counts) for times in draws])


def scored_groups(*samples: Sample) -> int:
    """How many groups have a score in any of the samples. The others are no evidence."""
    return int(np.any([sample.counts for sample in samples], axis=(0, 2)).sum())


def interval(estimate: float, resampled: np.ndarray, groups: int) -> Interval:
    """The 95% percentile interval, which is too narrow for few groups, stretched to Student's width."""
    resampled = resampled[~np.isnan(resampled)]
    if groups < 2 or not len(resampled):
        return math.nan, math.nan
    stretch = (
        math.sqrt(groups / (groups - 1)) * special.stdtrit(groups - 1, LEVEL / 2) / special.ndtri(LEVEL / 2)
    )
    low, high = estimate + stretch * (np.quantile(resampled, [LEVEL / 2, 1 - LEVEL / 2]) - estimate)
    return float(low), float(high)


def permutation_p(a: Sample, b: Sample) -> float:
    """Two-sided: how often swapping the two runs' scores, group by group, gives as large a difference."""
    observed = abs(a.mean - b.mean)
    if math.isnan(observed):
        return math.nan
    extreme = total = 0
    for swaps in _swaps(len(a.sums)):
        sums, counts = swaps @ (b.sums - a.sums), swaps @ (b.counts - a.counts)
        differences = _mean(a.sums.sum(axis=0) + sums, a.counts.sum(axis=0) + counts)
        differences -= _mean(b.sums.sum(axis=0) - sums, b.counts.sum(axis=0) - counts)
        # Ties count as extreme, whatever the rounding.
        smaller = np.abs(differences) < observed - 1e-9 * max(abs(a.mean), abs(b.mean))
        extreme += int(np.count_nonzero(~smaller))
        total += len(swaps)
    return float(extreme / total)


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected for their number. NaN stays NaN, and does not count."""
    ranked = sorted((p, i) for i, p in enumerate(p_values) if not math.isnan(p))
    corrected, highest = [math.nan] * len(p_values), 0.0
    for rank, (p, i) in enumerate(ranked):
        corrected[i] = highest = min(1.0, max(highest, (len(ranked) - rank) * p))
    return corrected


def fewest_groups(comparisons: int) -> int:
    """With fewer, not even a run that wins every case reaches the level."""
    return math.floor(math.log2(2 * comparisons / LEVEL)) + 1


def _swaps(groups: int) -> Iterator[np.ndarray]:
    """Every way to swap, or else the way observed and a seeded choice of others."""
    if 2**groups <= RESAMPLES:
        yield (np.arange(2**groups)[:, None] >> np.arange(groups) & 1).astype(float)
        return
    yield np.zeros((1, groups))
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES // _BATCH):
        yield random.integers(0, 2, (_BATCH, groups)).astype(float)


def _mean(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    present = counts > 0
    with np.errstate(invalid="ignore"):
        return (present * sums / np.maximum(counts, 1)).sum(axis=-1) / present.sum(axis=-1)
