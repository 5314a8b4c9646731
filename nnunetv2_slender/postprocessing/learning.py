"""Choosing the steps that bring the number of pieces nearest the labels', at no cost in Dice or clDice."""

import math
import pickle
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from nnunetv2_slender.comparison.scoring.cases import Case
from nnunetv2_slender.comparison.scoring.evaluation import in_threads, mean
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.metrics import cldice, dice
from nnunetv2_slender.metrics.topology import count_pieces
from nnunetv2_slender.postprocessing.steps import bridge_gaps, drop_specks
from nnunetv2_slender.progress import Progress, no_progress

Kind = Literal["specks", "gaps", "wide_bridges"]
_GAPS = (2, 3, 5, 8, 12, 20)
SIZES: dict[Kind, Sequence[int]] = {
    "specks": (1, 4, 16, 64, 256, 1024, 4096),
    "gaps": _GAPS,
    "wide_bridges": _GAPS,
}
# Noise goes first, so that it gets no bridge. Larger pieces go last, if no bridge has reached them.
ORDER: Sequence[Kind] = ("specks", "gaps", "wide_bridges", "specks")


class Step(BaseModel):
    """Specks are counted in voxels, and gaps measured in voxels of the finest axis."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    label: str
    kind: Kind
    size: float = Field(gt=0)

    def apply(self, ids: np.ndarray, spacing: Sequence[float], labelling: Labelling) -> np.ndarray:
        members = labelling.classes[self.label]
        if self.kind == "specks":
            return drop_specks(ids, members, self.size)
        relative = [each / min(spacing) for each in spacing]
        return bridge_gaps(ids, members, self.size, relative, is_wide=self.kind == "wide_bridges")

    def __str__(self) -> str:
        action = "drop pieces" if self.kind == "specks" else "bridge gaps"
        manner = ", with wide bridges" * (self.kind == "wide_bridges")
        return f"{action} of up to {self.size:g} voxel{'s' * (self.size != 1)}{manner}"


def _surplus_of_pieces(prediction: np.ndarray, reference: np.ndarray) -> float:
    return abs(count_pieces(prediction) - count_pieces(reference))


FIGURES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "dice": dice,
    "cldice": cldice,
    "betti0_error": _surplus_of_pieces,
}


@dataclass(frozen=True)
class Learnt:
    steps: list[Step]
    #: Each class's mean figures on the cases that it learnt from, before and after.
    before: dict[str, dict[str, float]]
    after: dict[str, dict[str, float]]


def learn(cases: Iterable[Case], labelling: Labelling, progress: Progress = no_progress) -> Learnt:
    sample = _Sample(cases, labelling)
    before, steps = sample.means(), []
    for label, kind in progress([(label, kind) for label in labelling.classes for kind in ORDER], "Learning"):
        candidates = [Step(label=label, kind=kind, size=size) for size in SIZES[kind]]
        added_error = {step: math.fsum(sample.changes(step, "betti0_error")) for step in candidates}
        for step in sorted(candidates, key=added_error.__getitem__):
            falls = (change < 0 for key in ("dice", "cldice") for change in sample.changes(step, key))
            if added_error[step] < 0 and not any(falls):
                sample.apply(step)
                steps.append(step)
                break
    return Learnt(steps, before, sample.means())


class _Sample:
    """The cases as they stand after the steps so far. They are kept packed, since masks pack very well."""

    def __init__(self, cases: Iterable[Case], labelling: Labelling):
        self.labelling = labelling
        self.packed, self.voxels = [], 1
        for case in cases:
            self.packed.append(_pack(case))
            self.voxels = max(self.voxels, case.reference.size)
        self.known: dict[tuple[str, str], list[float]] = {}

    def means(self) -> dict[str, dict[str, float]]:
        return {
            label: {key: mean(self._present(label, key)) for key in FIGURES}
            for label in self.labelling.classes
        }

    def changes(self, step: Step, key: str) -> list[float]:
        """In a figure's mean, for each class whose masks the step would change."""

        def changed_figures(case: Case) -> dict[str, float]:
            after, labels = self._after(step, case)
            return {label: self._figure(after, label, key) for label in labels}

        figures, changes = self._each(changed_figures), []
        for label in set().union(*figures):
            before = self._present(label, key)
            after = [own.get(label, old) for own, old in zip(figures, before, strict=True)]
            changes.append(mean(after) - mean(before))
        return changes

    def apply(self, step: Step) -> None:
        def changed(case: Case) -> tuple[bytes, list[str]]:
            after, labels = self._after(step, case)
            return _pack(after), labels

        results = self._each(changed)
        self.packed = [packed for packed, _ in results]
        outdated = {label for _, labels in results for label in labels}
        self.known = {(label, key): own for (label, key), own in self.known.items() if label not in outdated}

    def _each(self, work: Callable[[Case], Any]) -> list[Any]:
        return list(in_threads(lambda packed: work(_unpack(packed)), self.packed, self.voxels))

    def _figure(self, case: Case, label: str, key: str) -> float:
        return FIGURES[key](*case.masks(self.labelling, label))

    def _after(self, step: Step, case: Case) -> tuple[Case, list[str]]:
        ids = step.apply(case.prediction, case.spacing, self.labelling)
        differs = ids != case.prediction
        touched = set(np.union1d(ids[differs], case.prediction[differs]).tolist())
        labels = [label for label, members in self.labelling.classes.items() if touched.intersection(members)]
        return replace(case, prediction=ids), labels

    def _present(self, label: str, key: str) -> list[float]:
        """For each case. Dice and clDice are NaN where both masks are empty, and `mean` leaves those out."""
        if (label, key) not in self.known:
            self.known[label, key] = self._each(lambda case: self._figure(case, label, key))
        return self.known[label, key]


def _pack(case: Case) -> bytes:
    return zlib.compress(pickle.dumps(case), level=1)


def _unpack(packed: bytes) -> Case:
    return pickle.loads(zlib.decompress(packed))
