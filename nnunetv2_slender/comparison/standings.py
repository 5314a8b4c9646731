"""From scored runs to their order, and to which of their differences are real."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from nnunetv2_slender.comparison import statistics
from nnunetv2_slender.comparison.run_predictions import RunPredictions
from nnunetv2_slender.comparison.runs import Run, find_run
from nnunetv2_slender.comparison.scoring.cases import CaseFiles
from nnunetv2_slender.comparison.scoring.evaluation import Evaluation, mean
from nnunetv2_slender.comparison.scoring.measures import Measure
from nnunetv2_slender.comparison.statistics import Interval, Sample
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.workspace.parameter_count import count_parameters

TIED = "cannot be told apart"
_CONTROLS = ("nnUNetTrainerBaseline", "nnUNetTrainer")


@dataclass(eq=False)
class Entry:
    """A run on the leaderboard. `sample` holds its scores by the `measure` that ranks."""

    name: str
    run_predictions: RunPredictions
    files: list[CaseFiles]
    evaluation: Evaluation
    measure: Measure
    sample: Sample
    rank: int = 0

    @cached_property
    def resampled(self) -> np.ndarray:
        return self.sample.resampled_means()

    @property
    def interval(self) -> Interval:
        ends = statistics.interval(self.sample.mean, self.resampled, statistics.scored_groups(self.sample))
        low, high = np.clip(ends, 0, 1 if self.measure.kind == "share" else None).tolist()
        return low, high

    @cached_property
    def parameters(self) -> int | None:
        return next(
            filter(None, (count_parameters(fold.checkpoint) for fold in self.run_predictions.folds)), None
        )

    @property
    def seconds_per_fold(self) -> float:
        return mean([fold.log.seconds or math.nan for fold in self.run_predictions.folds])

    @property
    def epochs(self) -> int | None:
        return max(
            (max(fold.log.epochs) + 1 for fold in self.run_predictions.folds if fold.log.epochs), default=None
        )

    @property
    def devices(self) -> list[str]:
        debugs = [fold.debug for fold in self.run_predictions.folds]
        return sorted({debug.get("gpu_name") or debug["device"] for debug in debugs if "device" in debug})


@dataclass(frozen=True)
class Comparison:
    """A run's mean less another's. Its p is corrected among `family` comparisons."""

    difference: float
    interval: Interval
    p: float
    corrected_p: float
    family: int
    verdict: str

    @property
    def is_clear(self) -> bool:
        return self.verdict in ("better", "worse")


def rank(entries: list[Entry]) -> None:
    """Sort them, the best first. Equal means share a rank, and runs without the figure come last."""
    measure = entries[0].measure
    if all(math.isnan(entry.sample.mean) for entry in entries):
        raise SlenderError(f"No run has a figure for {measure.name} on these cases. Choose another --metric.")
    losses = {entry: np.nan_to_num(-measure.sign * entry.sample.mean, nan=math.inf) for entry in entries}
    entries.sort(key=losses.__getitem__)
    for entry in entries:
        entry.rank = 1 + sum(int(loss < losses[entry]) for loss in losses.values())


def find_control(entries: list[Entry], wanted: str | None, preferred: Collection[Run]) -> Entry | None:
    """The run that the user names, or else a baseline. The preferred runs are looked at first."""
    by_run = {entry.run_predictions.run: entry for entry in entries}
    if wanted:
        return by_run[find_run(list(by_run), wanted, preferred)]
    scored = [run for run, entry in by_run.items() if not math.isnan(entry.sample.mean)]
    controls = [run for trainer in _CONTROLS for run in scored if run.parts[0] == trainer]
    controls.sort(key=lambda run: run not in preferred)
    return by_run[controls[0]] if controls else None


def against_control(entries: list[Entry], control: Entry) -> dict[Entry, Comparison]:
    pairs = [(entry, control) for entry in entries if entry is not control]
    return {entry: comparison for (entry, _), comparison in _compare(pairs).items()}


def against_leader(entries: list[Entry], control: Entry | None) -> dict[Entry, Comparison]:
    """Any run might have led, so all pairs count in the correction. Those with the control were planned."""
    leader = entries[0]
    comparisons = _compare([(lower, higher) for higher, lower in combinations(entries, 2)])
    if control:
        others = [entry for entry in entries if entry is not control]
        comparisons |= _compare([(control, leader) if e is leader else (e, control) for e in others])
    return {entry: comparisons[entry, leader] for entry in entries[1:]}


def _compare(pairs: Sequence[tuple[Entry, Entry]]) -> dict[tuple[Entry, Entry], Comparison]:
    p_values = [statistics.permutation_p(a.sample, b.sample) for a, b in pairs]
    family = sum(not math.isnan(p) for p in p_values)
    comparisons = {}
    for (a, b), p, corrected in zip(pairs, p_values, statistics.holm(p_values), strict=True):
        difference, groups = a.sample.mean - b.sample.mean, statistics.scored_groups(a.sample, b.sample)
        low, high = statistics.interval(difference, a.resampled - b.resampled, groups)
        verdict = "not comparable" if math.isnan(difference) else TIED
        if corrected < statistics.LEVEL and low * high > 0:
            verdict = "better" if a.measure.sign * difference > 0 else "worse"
        comparisons[a, b] = Comparison(difference, (low, high), p, corrected, family, verdict)
    return comparisons
