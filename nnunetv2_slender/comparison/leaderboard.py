"""Scoring a dataset's runs on the cases that they share."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.comparison import standings
from nnunetv2_slender.comparison.run_predictions import RunPredictions, find_predictions
from nnunetv2_slender.comparison.runs import Dataset, Run, short_names
from nnunetv2_slender.comparison.scoring.cases import CaseFiles, Protocol
from nnunetv2_slender.comparison.scoring.evaluation import Evaluation, evaluate
from nnunetv2_slender.comparison.scoring.labelling import Labelling, read_description
from nnunetv2_slender.comparison.scoring.measures import MEASURES, Measure
from nnunetv2_slender.comparison.standings import Comparison, Entry
from nnunetv2_slender.comparison.statistics import Sample
from nnunetv2_slender.datasets.pairing import files_in
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.progress import Progress, no_progress

# What a rightly empty prediction deserves, of the figures that a false speck would otherwise improve.
_FLAWLESS = {"accuracy": 1, "specificity": 1, "betti0_error": 0, "betti1_error": 0, "betti2_error": 0}


@dataclass(frozen=True)
class Question:
    """The options of `slender leaderboard`, under the same names."""

    test: bool = False
    metric: str = "dice"
    label: str | None = None
    reference: str | None = None
    tolerance: float | None = None


@dataclass
class Leaderboard:
    dataset: Dataset
    question: Question
    protocol: Protocol
    #: The best first.
    entries: list[Entry]
    reference: Entry
    against_reference: dict[Entry, Comparison]
    against_leader: dict[Entry, Comparison]
    notes: list[str]

    @property
    def measure(self) -> Measure:
        return self.reference.measure

    @property
    def cases(self) -> list[str]:
        return list(self.reference.evaluation.cases)

    @property
    def groups(self) -> int:
        return len(self.reference.sample.sums)

    @property
    def classes(self) -> list[str]:
        return self.reference.evaluation.classes

    @property
    def unit(self) -> str:
        return self.reference.evaluation.unit

    @property
    def has_fov(self) -> bool:
        return self.reference.files[0].fov is not None


def make_leaderboard(
    dataset: Dataset,
    runs: Sequence[Run],
    question: Question,
    progress: Progress = no_progress,
    preferred: Collection[Run] = (),
) -> Leaderboard:
    """The reference is taken from the `preferred` runs, if one of them will do."""
    if not runs:
        raise SlenderError(f"There is no trained model in {dataset.results}. Train some with slender cv.")
    protocol = read_protocol(dataset, runs, question)
    notes = [] if question.test else dataset.split_cautions()
    if others := dataset.other_results():
        notes.append(f"Ensembles of models and renamed runs are not ranked: {format_list(others, 5)}.")
    all_predictions = _with_predictions(find_predictions(dataset, runs, question.test), question.test, notes)
    references = dataset.references(question.test)
    cases = _shared_cases(all_predictions, references, notes)
    fovs = fov_files(dataset, question.test, cases)

    scored, failures = [], {}
    for run_predictions in all_predictions:
        run, predictions = run_predictions.run, run_predictions.predictions
        files = [CaseFiles(case, predictions[case], references[case], fovs.get(case)) for case in cases]
        cache = dataset.workings / "scores" / run.name / ("test" if question.test else "validation")
        try:
            scored.append(
                (run_predictions, files, evaluate(files, protocol, progress, f"Scoring {run.name}", cache))
            )
        except SlenderError as error:
            failures[run.name] = error
    if not scored:
        raise next(iter(failures.values()))
    notes += [f"{name} is not ranked. {error}" for name, error in failures.items()]
    _level_empty_cases([evaluation for *_, evaluation in scored])

    group_of = dataset.groups()
    groups = [(case in group_of, group_of.get(case, case)) for case in cases]
    names = short_names([run_predictions.run for run_predictions, *_ in scored])
    entries = [
        Entry(
            name,
            run_predictions,
            files,
            evaluation,
            MEASURES[question.metric],
            _sample(evaluation, question, groups),
        )
        for name, (run_predictions, files, evaluation) in zip(names, scored, strict=True)
    ]
    if len(units := {entry.evaluation.unit: entry.name for entry in entries}) > 1:
        raise SlenderError(f"The runs' predictions state different spacings: {format_list(units.values())}.")
    standings.rank(entries)
    control = standings.find_control(entries, question.reference, preferred)
    against_leader = standings.against_leader(entries, control)
    against_reference = standings.against_control(entries, control) if control else against_leader
    notes += _scoring_notes(entries)
    reference = control or entries[0]
    return Leaderboard(
        dataset, question, protocol, entries, reference, against_reference, against_leader, notes
    )


def read_protocol(dataset: Dataset, runs: Sequence[Run], question: Question) -> Protocol:
    path = dataset.existing("dataset.json", directories.RAW, directories.PREPROCESSED)
    description = read_description(path or runs[0].directory / "dataset.json")
    labelling = Labelling.named(description.get("labels", {}))
    if question.label not in (None, *labelling.classes):
        choices = format_list(labelling.classes)
        raise SlenderError(f"There is no label {question.label!r}. Choose from: {choices}.")
    return Protocol(labelling, description.get("unit"), tolerance=question.tolerance, by_nnunet=True)


def _with_predictions(
    all_predictions: list[RunPredictions], test: bool, notes: list[str]
) -> list[RunPredictions]:
    notes += [
        f"{run_predictions.run.name}: {note}"
        for run_predictions in all_predictions
        for note in run_predictions.notes
    ]
    if idle := [
        run_predictions.run.name for run_predictions in all_predictions if not run_predictions.predictions
    ]:
        lack = "test predictions, which slender cv --test makes" if test else "a finished fold"
        notes.append(f"Not ranked, for lack of {lack}: {format_list(idle)}.")
    if len(idle) == len(all_predictions):
        raise SlenderError("\n".join(["There is nothing to rank.", *notes]))
    return [run_predictions for run_predictions in all_predictions if run_predictions.predictions]


def _shared_cases(
    all_predictions: list[RunPredictions], references: dict[str, Path], notes: list[str]
) -> list[str]:
    predicted = [
        run_predictions.predictions.keys() & references.keys() for run_predictions in all_predictions
    ]
    if unlabelled := sorted(
        {case for run_predictions in all_predictions for case in run_predictions.predictions}
        - references.keys()
    ):
        notes.append(f"Cases without a label are left out: {format_list(unlabelled)}.")
    shared, every = set.intersection(*predicted), set.union(*predicted)
    if not shared:
        folds = "".join(
            f"\n  {e.run.name}: folds {format_list(fold.name for fold in e.folds)}" for e in all_predictions
        )
        raise SlenderError(f"The runs share no labelled case. Choose some with -tr, -p or -c.{folds}")
    if shared != every:
        notes.append(
            f"All runs are compared on the {len(shared)} of {len(every)} cases that they share. "
            "To leave a run out, choose the others with -tr, -p or -c."
        )
    return sorted(shared)


def fov_files(dataset: Dataset, test: bool, cases: list[str]) -> dict[str, Path]:
    folder = dataset.existing("fovTs" if test else "fovTr", directories.RAW)
    found = files_in(folder) if folder else {}
    if found and (lacking := [case for case in cases if case not in found]):
        raise SlenderError(f"{folder} has no field-of-view mask for {format_list(lacking)}.")
    return found


def _level_empty_cases(evaluations: list[Evaluation]) -> None:
    """Where one run predicts an absent class, that case must count for the runs that do not, too."""
    for case in evaluations[0].cases:
        for name in evaluations[0].classes:
            rivals = [evaluation.cases[case].figures[name] for evaluation in evaluations]
            for key, flawless in _FLAWLESS.items():
                gaps = [figures for figures in rivals if math.isnan(figures[key])]
                for figures in gaps if len(gaps) < len(rivals) else ():
                    figures[key] = flawless


def _sample(evaluation: Evaluation, question: Question, groups: Sequence[object]) -> Sample:
    names = [question.label] if question.label else evaluation.classes
    scores = np.stack([evaluation.values(name, question.metric) for name in names], axis=1).astype(float)
    # The AUCs of only some cases give no mean.
    scores[:, [math.isnan(evaluation.mean[name][question.metric]) for name in names]] = math.nan
    return Sample.of(scores, groups)


def _scoring_notes(entries: list[Entry]) -> list[str]:
    """Each once, with the runs that it is about unless it is about all."""
    about = defaultdict(list)
    for entry in entries:
        for note in entry.evaluation.notes:
            about[note].append(entry.name)
        if not entry.evaluation.rankings and any(other.evaluation.rankings for other in entries):
            about["AUCs need probabilities, which nnUNetv2_train --val --npz saves."].append(entry.name)
    return [
        note if len(names) == len(entries) else f"{format_list(names)}: {note}"
        for note, names in about.items()
    ]
