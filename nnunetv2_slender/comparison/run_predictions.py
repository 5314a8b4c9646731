"""Which of a run's predictions may be ranked, and what a reader must know about them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunetv2_slender.comparison.held_out import Record
from nnunetv2_slender.comparison.runs import Dataset, Fold, Run, Splits
from nnunetv2_slender.datasets.pairing import files_in
from nnunetv2_slender.errors import format_list


@dataclass
class RunPredictions:
    run: Run
    predictions: dict[str, Path] = field(default_factory=dict)
    folds: list[Fold] = field(default_factory=list)
    #: Each fold's validation cases.
    split: dict[str, set[str]] = field(default_factory=dict)
    #: A few words each, shown beside its figures.
    remarks: list[str] = field(default_factory=list)
    #: Sentences on what was left out.
    notes: list[str] = field(default_factory=list)

    @property
    def is_partial(self) -> bool:
        return any(remark.startswith("partial") for remark in self.remarks)


def find_predictions(dataset: Dataset, runs: Sequence[Run], test: bool) -> list[RunPredictions]:
    if test:
        all_predictions = _find_test_predictions(list(runs), dataset.splits(), set(dataset.references(test)))
    else:
        all_predictions = _find_validation_predictions(list(runs), dataset.splits())
    for run_predictions in all_predictions:
        _flag_undertraining(run_predictions)
    return all_predictions


def _flag_undertraining(run_predictions: RunPredictions) -> None:
    if folds := [fold for fold in run_predictions.folds if fold.log.is_undertrained]:
        shortest = min(folds, key=lambda fold: fold.log.step_count or 0)
        run_predictions.remarks.append(
            f"undertrained: {shortest.log.step_count} steps in fold {shortest.name}"
        )


def comparable_runs(dataset: Dataset, wanted: Collection[Run], test: bool) -> list[Run]:
    """The wanted runs, and every other that has predicted all the cases that those share."""
    all_predictions = find_predictions(dataset, runs, test) if (runs := dataset.runs()) else []
    cases = [set(e.predictions) for e in all_predictions if e.run in wanted and e.predictions]
    shared = set.intersection(*cases) if cases else None
    return [e.run for e in all_predictions if e.run in wanted or (shared and shared <= e.predictions.keys())]


def _find_validation_predictions(runs: list[Run], splits: Splits | None) -> list[RunPredictions]:
    planned = {str(number): set(split["val"]) for number, split in enumerate(splits or [])}
    all_predictions = [_read_validation_predictions(run, planned) for run in runs]
    # Without the file, the fullest run stands in for it.
    standard = planned or max((run_predictions.split for run_predictions in all_predictions), key=len)
    expected = len(planned) or max(5, len(standard))
    for run_predictions in all_predictions:
        differs = any(not cases <= standard.get(fold, set()) for fold, cases in run_predictions.split.items())
        if len(run_predictions.folds) < expected:
            run_predictions.remarks.append(f"partial: {len(run_predictions.folds)} of {expected} folds")
        elif not differs and (cases := len(run_predictions.predictions)) < (
            due := len(set().union(*standard.values()))
        ):
            run_predictions.remarks.append(f"partial: {cases} of {due} cases")
        if differs:
            run_predictions.remarks.append("different splits")
            other = "splits_final.json" if planned else "the other runs"
            run_predictions.notes.append(
                f"its splits differ from those of {other}, so its models learnt from other cases."
            )
    return all_predictions


def _read_validation_predictions(run: Run, planned: dict[str, set[str]]) -> RunPredictions:
    run_predictions = RunPredictions(run)
    seen: dict[str, dict[str, Path]] = defaultdict(dict)
    for fold in run.folds:
        if reason := _unfit(fold):
            run_predictions.notes.append(f"fold_{fold.name} is left out, because {reason}.")
        elif fold.is_validated or (fold.name in planned and planned[fold.name] <= fold.predictions.keys()):
            run_predictions.folds.append(fold)
            for case, path in fold.predictions.items():
                seen[case][fold.name] = path

    twice = [f"{case} (folds {' and '.join(paths)})" for case, paths in seen.items() if len(paths) > 1]
    if twice:
        run_predictions.notes.append(
            f"cases predicted in more than one fold are left out: {format_list(twice)}."
        )
    leftovers = []
    for fold in run_predictions.folds:
        own = {case: paths[fold.name] for case, paths in seen.items() if paths.keys() == {fold.name}}
        current = {case for case in own if fold.log.validated is None or case in fold.log.validated}
        leftovers += [f"{case} (fold {fold.name})" for case in own if case not in current]
        run_predictions.split[fold.name] = current
        run_predictions.predictions |= {case: own[case] for case in current}
    if leftovers:
        run_predictions.notes.append(
            f"predictions from an earlier training are left out: {format_list(leftovers)}."
        )
    return run_predictions


def _unfit(fold: Fold) -> str | None:
    if fold.name == "all" or fold.log.trained_on_validation_cases:
        return "it was trained on its validation cases"
    if fold.log.has_random_split:
        return "the splits have no such fold, and nnU-Net drew a random one"
    if fold.log.outdates_validation:
        return "it has been trained again since its validation"
    return None


def _find_test_predictions(
    runs: list[Run], splits: Splits | None, test_cases: set[str]
) -> list[RunPredictions]:
    all_predictions = []
    for run in runs:
        all_predictions.append(run_predictions := RunPredictions(run))
        record = Record.read(run)
        used = record.checkpoints if record else {}
        if record and not record.masks:
            run_predictions.notes.append("its test predictions are not finished.")
        elif record and record.is_outdated(run):
            run_predictions.notes.append(
                "it has been trained again since its test predictions, or its checkpoints were converted."
            )
        else:
            run_predictions.predictions = files_in(run.test_directory)
            run_predictions.folds = [run.fold(name) for name in used] or [
                f for f in run.folds if f.checkpoint.exists()
            ]
        if splits and 0 < len(used) < len(splits):
            run_predictions.remarks.append(f"partial: {len(used)} of {len(splits)} folds")
        if len(found := test_cases & run_predictions.predictions.keys()) < len(test_cases):
            run_predictions.remarks.append(f"partial: {len(found)} of {len(test_cases)} cases")
    for run_predictions, validated in zip(
        all_predictions, _find_validation_predictions(runs, splits), strict=True
    ):
        run_predictions.remarks += [remark for remark in validated.remarks if remark == "different splits"]
    return all_predictions
