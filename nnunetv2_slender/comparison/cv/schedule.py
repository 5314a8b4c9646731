"""From a request to its jobs. What would waste days, or spoil the comparison, is refused here."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.cv.jobs import Job, TestPrediction, Training
from nnunetv2_slender.comparison.cv.trainers import known_trainers, trainer_remark
from nnunetv2_slender.comparison.held_out import Record
from nnunetv2_slender.comparison.runs import Dataset, Run, Splits
from nnunetv2_slender.comparison.scoring.cases import PROPERTIES_SUFFIXES
from nnunetv2_slender.datasets.pairing import files_in
from nnunetv2_slender.datasets.splits import FOLDS, grouped_splits
from nnunetv2_slender.errors import SlenderError, format_list

_SPLIT_SEED = 12345  # nnU-Net's


@dataclass(frozen=True)
class Request:
    dataset: str
    configuration: str
    trainers: list[str]
    plans: str = "nnUNetPlans"
    folds: list[int] | None = None
    test: bool = False
    probabilities: bool = True


@dataclass(frozen=True)
class Schedule:
    dataset: Dataset
    jobs: list[Job]
    splits: Splits
    remarks: list[str]

    @property
    def has_test_labels(self) -> bool:
        labels = self.dataset.existing("labelsTs", directories.RAW)
        return bool(labels and files_in(labels))

    def save_splits(self) -> None:
        """Before any job starts. Otherwise the first trainings would all write them at once."""
        path = directories.preprocessed_dataset(self.dataset.name) / "splits_final.json"
        if not path.exists():
            directories.write_json(path, self.splits)


def make_schedule(request: Request) -> Schedule:
    """Nothing is written."""
    preprocessed = directories.preprocessed_dataset(request.dataset)
    dataset = Dataset(preprocessed.name)
    plans = _read_plans(preprocessed, request.plans)
    configuration = _configuration(plans, request.configuration)
    splits = _splits(dataset, preprocessed / configuration["data_identifier"], request)
    numbers = sorted(set(request.folds or range(len(splits))))
    if unknown := [number for number in numbers if number not in range(len(splits))]:
        raise SlenderError(
            f"There is no fold {format_list(unknown)}. The splits have 0 to {len(splits) - 1}."
        )
    if odd := [name for name in request.trainers if not name.isidentifier() or "__" in name]:
        raise SlenderError(f"{odd[0]!r} is not a trainer's name. Give each trainer its own -tr.")

    def run_of(trainer: str, configuration: str) -> Run:
        return Run(dataset.results / f"{trainer}__{request.plans}__{configuration}")

    runs = [run_of(trainer, request.configuration) for trainer in dict.fromkeys(request.trainers)]
    # Fold by fold, so that the runs can be compared long before the end.
    trainings = [
        Training(dataset, run, request.probabilities, number, _digest(splits[number]))
        for number in numbers
        for run in runs
    ]
    for training in trainings:
        _check_resumable(training, set(splits[training.number]["val"]))
    jobs: list[Job] = [*trainings]
    for run in runs if request.test else ():
        own = tuple(training for training in trainings if training.run == run)
        previous = configuration.get("previous_stage")
        first_stage = run_of(run.parts[0], previous) if previous else None
        jobs.append(_test_prediction(dataset, own, first_stage))

    known = known_trainers()
    # A misspelt trainer fails now, not after the others' first day.
    jobs.sort(key=lambda job: job.run.parts[0] in known)
    remarks = [remark for run in runs if (remark := trainer_remark(run.parts[0], known, plans))]
    return Schedule(dataset, jobs, splits, remarks + dataset.split_cautions())


def _read_plans(preprocessed: Path, name: str) -> dict[str, Any]:
    path = preprocessed / f"{name}.json"
    if not path.exists():
        others = {"dataset", "dataset_fingerprint", "splits_final"}
        choices = format_list(sorted({file.stem for file in preprocessed.glob("*.json")} - others)) or "none"
        raise SlenderError(f"{preprocessed.name} has no plans named {name}. It has: {choices}.")
    plans = directories.read_json(path)
    if not isinstance(plans, dict) or "configurations" not in plans:
        raise SlenderError(f"{path} is not a plans file.")
    if plans.get("plans_name") != name:
        raise SlenderError(
            f"{path} has the plans_name {plans.get('plans_name')!r}, so its results would mix with those "
            f'plans\'. Set it to "{name}".'
        )
    return plans


def _configuration(plans: dict[str, Any], name: str) -> dict[str, Any]:
    if name not in plans["configurations"]:
        raise SlenderError(
            f"There is no configuration {name!r}. Choose from: {format_list(plans['configurations'])}."
        )
    own = plans["configurations"][name]
    return _configuration(plans, own["inherits_from"]) | own if "inherits_from" in own else own


def _splits(dataset: Dataset, data: Path, request: Request) -> Splits:
    cases = sorted(
        {path.name.removesuffix(suffix) for suffix in PROPERTIES_SUFFIXES for path in data.glob(f"*{suffix}")}
    )
    if not cases:
        options = (
            f"-d {directories.dataset_id(data.parent)} -c {request.configuration} -plans_name {request.plans}"
        )
        raise SlenderError(
            f"{request.configuration} is not preprocessed yet. Run:\n  nnUNetv2_preprocess {options}"
        )
    if (splits := dataset.splits()) is None:
        return _draw_splits(dataset, cases)
    for number, split in enumerate(splits):
        if unknown := sorted({*split["train"], *split["val"]} - set(cases)):
            raise SlenderError(
                f"Fold {number} of splits_final.json names cases not in {data}: {format_list(unknown)}."
            )
        if both := sorted(set(split["train"]) & set(split["val"])):
            raise SlenderError(
                f"Fold {number} of splits_final.json both trains and validates on {format_list(both)}."
            )
    return splits


def _draw_splits(dataset: Dataset, cases: list[str]) -> Splits:
    """nnU-Net's own, unless cases have groups to keep together."""
    if group_of := dataset.groups():
        splits = grouped_splits({case: group_of.get(case, f"case {case}") for case in cases})
    elif len(cases) >= FOLDS:
        from nnunetv2.utilities.crossval_split import generate_crossval_split

        drawn = generate_crossval_split(cases, seed=_SPLIT_SEED, n_splits=FOLDS)
        splits = [{part: [*map(str, names)] for part, names in split.items()} for split in drawn]
    else:
        splits = grouped_splits({case: case for case in cases})
    if not splits:
        raise SlenderError(f"{dataset.name} has only one independent case, so it cannot be cross-validated.")
    return splits


def _digest(split: dict[str, list[str]]) -> str:
    return hashlib.sha256(repr([sorted(split["train"]), sorted(split["val"])]).encode()).hexdigest()


def _check_resumable(training: Training, validation_cases: set[str]) -> None:
    fold = training.fold
    validated_others = fold.is_validated and (fold.log.validated or set(fold.predictions)) != validation_cases
    if validated_others or training.has_changed_split:
        raise SlenderError(
            f"{fold.directory} was trained with other splits than splits_final.json now has. "
            "Restore that file, or move the run away to train it again."
        )
    if fold.log.outdates_validation and not fold.log.is_complete and fold.checkpoint.exists():
        raise SlenderError(
            f"{fold.directory} holds a finished training, and an unfinished later one. "
            "To go on with the later, "
            f"move {fold.checkpoint.name} away. To keep the earlier, run nnUNetv2_train with --val."
        )


def _test_prediction(dataset: Dataset, trainings: tuple[Training, ...], first_stage: Run | None) -> Job:
    run, images = trainings[0].run, dataset.existing("imagesTs", directories.RAW)
    if images is None or not files_in(images):
        raise SlenderError(
            f"--test needs images in {directories.root(directories.RAW) / dataset.name / 'imagesTs'}."
        )
    previous = first_stage.test_directory if first_stage else None
    if previous and not files_in(previous):
        raise SlenderError(f"The cascade needs test predictions in {previous}. Run that stage with --test.")
    job = TestPrediction(dataset, run, trainings[0].save_probabilities, trainings, images, previous)

    # Nothing is replaced that could not be made again.
    record = Record.read(run)
    if record is None and files_in(run.test_directory):
        raise SlenderError(f"{run.test_directory} holds masks that slender cv did not make. Move them away.")
    if record and record.masks and (more := record.checkpoints.keys() - {t.fold.name for t in trainings}):
        raise SlenderError(
            f"{run.test_directory} holds the predictions of an ensemble with fold "
            f"{format_list(sorted(more))} too. "
            "Give -f all its folds, or move that folder away."
        )
    lost = [
        t.fold.checkpoint for t in trainings if t.state() == "finished" and not t.fold.checkpoint.exists()
    ]
    if lost and (job.state() != "finished" or any(t.state() != "finished" for t in trainings)):
        raise SlenderError(f"The test images cannot be predicted without {format_list(lost)}.")
    return job
