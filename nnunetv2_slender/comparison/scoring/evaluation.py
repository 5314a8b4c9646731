"""The scores of many cases: their means, and the figures of all their voxels pooled."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_slender.comparison.scoring.cache import cached_scores
from nnunetv2_slender.comparison.scoring.cases import CaseFiles, Protocol
from nnunetv2_slender.comparison.scoring.measures import FROM_COUNTS, FROM_PROBABILITIES, MEASURES
from nnunetv2_slender.comparison.scoring.scores import CaseScores, score_case
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.metrics import Confusion, Ranking
from nnunetv2_slender.programs import usable_cores
from nnunetv2_slender.progress import Progress, no_progress

# Cases are scored side by side until they hold this many voxels together, which takes 2 to 3 GB.
_VOXELS_AT_ONCE = 2**27


@dataclass
class Evaluation:
    classes: list[str]
    unit: str
    cases: dict[str, CaseScores]
    #: Each class's ranking over all cases. Empty unless all have probabilities.
    rankings: dict[str, Ranking]
    notes: list[str] = field(default_factory=list)

    def values(self, name: str, key: str) -> np.ndarray:
        return np.array([case.figures[name][key] for case in self.cases.values()])

    @cached_property
    def mean(self) -> dict[str, dict[str, float]]:
        """Over the cases that a figure applies to. An AUC of only some cases' probabilities would mislead."""
        usable = [key for key in MEASURES if self.rankings or key not in FROM_PROBABILITIES]
        return {
            name: {key: mean(self.values(name, key)) if key in usable else math.nan for key in MEASURES}
            for name in self.classes
        }

    @cached_property
    def pooled(self) -> dict[str, dict[str, float]]:
        pooled = {}
        for name in self.classes:
            counts = sum((case.counts[name] for case in self.cases.values()), Confusion())
            pooled[name] = {
                key: math.nan if counts.both_empty else getattr(counts, key) for key in FROM_COUNTS
            }
            pooled[name] |= {
                key: getattr(self.rankings.get(name), key, math.nan) for key in FROM_PROBABILITIES
            }
        return pooled

    def missed(self, name: str) -> list[str]:
        """The cases where only one of the prediction and the reference has the class."""
        return [case for case, scores in self.cases.items() if scores.counts[name].one_empty]

    @property
    def tolerance_text(self) -> str:
        tolerances = sorted(case.tolerance for case in self.cases.values())
        return (
            " to ".join(dict.fromkeys(f"{t:.3g}" for t in (tolerances[0], tolerances[-1]))) + f" {self.unit}"
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "cases": {name: case.figures for name, case in self.cases.items()},
            "mean": self.mean,
            "pooled": self.pooled,
            "missed": {name: self.missed(name) for name in self.classes},
            "unit": self.unit,
            "nsd_tolerance": {name: case.tolerance for name, case in self.cases.items()},
            "notes": self.notes,
        }


def mean(values: Sequence[float] | np.ndarray) -> float:
    """Of those that are not NaN."""
    present = [value for value in values if not math.isnan(value)]
    return math.fsum(present) / len(present) if present else math.nan


def evaluate(
    files: Sequence[CaseFiles],
    protocol: Protocol,
    progress: Progress = no_progress,
    title: str = "Scoring",
    cache: Path | None = None,
) -> Evaluation:
    def score(case: CaseFiles) -> CaseScores:
        return cached_scores(case, protocol, cache) if cache else score_case(case, protocol)

    cases: dict[str, CaseScores] = {}
    rankings: dict[str, Ranking] = {}
    unranked = []
    for case, scores in zip(progress(files, title), _side_by_side(score, files), strict=True):
        cases[case.name] = replace(scores, rankings={})
        rankings = {
            name: rankings[name] + own if rankings else own for name, own in scores.rankings.items()
        } or rankings
        if not scores.rankings:
            unranked.append(case.name)
    unit, notes = _one_unit(cases), _notes(cases, unranked)
    if protocol.unit is None and unit == "mm" and (protocol.spacing or files[0].sidecar):
        notes.append(
            'The spacing has no stated unit, and is taken as mm. State it as "unit" in dataset.json.'
        )
    return Evaluation(list(protocol.labelling.classes), unit, cases, {} if unranked else rankings, notes)


def _side_by_side(
    score: Callable[[CaseFiles], CaseScores], files: Sequence[CaseFiles]
) -> Iterator[CaseScores]:
    first = score(files[0])
    yield first
    yield from in_threads(score, files[1:], first.voxels)


def in_threads[Result](work: Callable[[Any], Result], cases: Iterable[Any], voxels: int) -> Iterator[Result]:
    """Like `map`, on as many cases at once as the cores and the memory allow for so many voxels each."""
    threads = ThreadPoolExecutor(max(1, min(usable_cores(), 8, _VOXELS_AT_ONCE // voxels)))
    try:
        yield from threads.map(work, cases)
    finally:
        threads.shutdown(cancel_futures=True)


def _one_unit(cases: dict[str, CaseScores]) -> str:
    examples = {scores.unit: name for name, scores in cases.items()}
    if len(examples) > 1:
        which = " and ".join(f"{name} in {unit}" for unit, name in examples.items())
        raise SlenderError(f"The cases' distances cannot be averaged: {which}. Give each case a spacing.")
    return next(iter(examples))


def _notes(cases: dict[str, CaseScores], unranked: list[str]) -> list[str]:
    doubts = defaultdict(list)
    for name, scores in cases.items():
        if scores.doubt:
            doubts[scores.doubt].append(name)
    notes = [
        f"The saved probabilities of {format_list(names, 5)} {doubt}." for doubt, names in doubts.items()
    ]
    if 0 < len(unranked) < len(cases):
        notes.append(
            f"There is no mean or pooled AUC, for lack of probabilities for {format_list(unranked, 5)}."
        )
    return notes
