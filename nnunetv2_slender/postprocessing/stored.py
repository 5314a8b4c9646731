"""A run's steps: learning them from its folds, keeping them in its folder, and applying them to files."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.digests import digest
from nnunetv2_slender.comparison.leaderboard import Question, fov_files, read_protocol
from nnunetv2_slender.comparison.run_predictions import find_predictions
from nnunetv2_slender.comparison.runs import Dataset, Run
from nnunetv2_slender.comparison.scoring.cases import Case, CaseFiles, Protocol, read_case
from nnunetv2_slender.comparison.scoring.labelling import Labelling, read_description
from nnunetv2_slender.datasets.pairing import files_by_stem
from nnunetv2_slender.datasets.reading import ending
from nnunetv2_slender.datasets.rewriting import UNWRITABLE_ENDINGS, write_like
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.postprocessing.learning import Learnt, Step, learn
from nnunetv2_slender.progress import Progress, no_progress
from nnunetv2_slender.workspace.checkpoints import PTH, SAFETENSORS

NAME = "slender_postprocessing.json"


class Postprocessing(BaseModel):
    format: Literal[1] = 1
    steps: list[Step]
    cases: int
    #: Digests of the checkpoints and the validation predictions, by their places in the run.
    learnt_from: dict[str, str]
    #: What the leaderboard says of those folds.
    remarks: list[str] = []

    def check_labels(self, labelling: Labelling) -> None:
        if unknown := {step.label for step in self.steps} - labelling.classes.keys():
            raise SlenderError(
                f"{NAME} names {format_list(unknown)}, but the labels are: {format_list(labelling.classes)}."
            )


def stored(run: Run) -> Postprocessing | None:
    """None unless it is up to date. Deleting files to save space does not outdate it."""
    if not (path := run.directory / NAME).exists():
        return None
    try:
        found = Postprocessing.model_validate(directories.read_json(path))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise SlenderError(f"{path} cannot be used. {format_list(problems, 3)}.") from None
    changed = {name for name, _ in _sources(run).items() - found.learnt_from.items()}
    return found if changed <= _find_converted_checkpoints(run, found.learnt_from) else None


def _find_converted_checkpoints(run: Run, recorded_digests: dict[str, str]) -> set[str]:
    """Return the final checkpoints that were recorded as `.pth`, and whose folds were not trained since.

    nnUNetv2_convert_checkpoints_to_safetensors changes a checkpoint's name and digest, but not its weights.
    """
    return {
        path.as_posix()
        for fold in run.folds
        if (path := fold.checkpoint.relative_to(run.directory)).suffix == SAFETENSORS
        and path.with_suffix(PTH).as_posix() in recorded_digests
        and fold.is_validated
        and fold.predictions
    }


def _sources(run: Run) -> dict[str, str]:
    folds = [fold for fold in run.folds if fold.name != "all"]
    files = [
        path for fold in folds for path in (fold.checkpoint, *fold.predictions.values()) if path.exists()
    ]
    return {path.relative_to(run.directory).as_posix(): digest(path) for path in files}


def learn_and_store(
    dataset: Dataset, run: Run, progress: Progress = no_progress
) -> tuple[Postprocessing, Learnt]:
    """From the predictions that the leaderboard would rank, and so never from test cases."""
    [run_predictions] = find_predictions(dataset, [run], test=False)
    if not run_predictions.predictions:
        problem = f"{run.name} has no finished fold to learn from. Train its folds with slender cv."
        raise SlenderError("\n".join([problem, *run_predictions.notes]))
    protocol, references = _protocol(dataset, run), dataset.references(test=False)
    if unlabelled := sorted(run_predictions.predictions.keys() - references.keys()):
        raise SlenderError(f"{dataset.name} has no labels for {format_list(unlabelled, 5)}.")
    fovs = fov_files(dataset, False, list(run_predictions.predictions))

    def cases() -> Iterator[Case]:
        for case, path in progress(run_predictions.predictions.items(), "Reading"):
            yield read_case(CaseFiles(case, path, references[case], fovs.get(case)), protocol)

    learnt = learn(cases(), protocol.labelling, progress)
    postprocessing = Postprocessing(
        steps=learnt.steps,
        cases=len(run_predictions.predictions),
        learnt_from=_sources(run),
        remarks=run_predictions.remarks + run_predictions.notes,
    )
    directories.write_json(run.directory / NAME, postprocessing.model_dump())
    return postprocessing, learnt


def masks_to_mend(dataset: Dataset, run: Run, source: Path, target: Path) -> list[Path]:
    """Refuses what would fail half way, replace a file, or mend one class by another's steps."""
    masks = list(files_by_stem(source).values())
    if unfit := [path.name for path in masks if ending(path) in UNWRITABLE_ENDINGS]:
        raise SlenderError(f"Save these masks as PNG first: {format_list(unfit, 5)}.")
    if target.is_file():
        raise SlenderError(f"{target} is a file. Give -o a folder.")
    if taken := [path.name for path in masks if (target / path.name).exists()]:
        raise SlenderError(f"{target} already holds {format_list(taken, 5)}. Give -o a new folder.")
    if (description := masks[0].with_name("dataset.json")).exists():
        labels = read_description(description).get("labels")
        if labels and Labelling.named(labels).classes != _protocol(dataset, run).labelling.classes:
            raise SlenderError(f"{description} has other labels than {dataset.name}.")
    return masks


def apply(
    postprocessing: Postprocessing,
    dataset: Dataset,
    run: Run,
    masks: list[Path],
    target: Path,
    progress: Progress = no_progress,
) -> None:
    protocol = _protocol(dataset, run)
    labelling = protocol.labelling
    postprocessing.check_labels(labelling)
    target.mkdir(parents=True, exist_ok=True)
    for path in progress(masks, "Postprocessing"):
        files = CaseFiles(path.name, path, path)
        case = read_case(files, protocol)
        ids = case.prediction
        for step in postprocessing.steps:
            ids = step.apply(ids, case.spacing, labelling)
        write_like(ids, path, target / path.name)
        # For slender evaluate: the labels' names, and a TIFF stack's spacing.
        for description in filter(None, (path.with_name("dataset.json"), files.sidecar)):
            if description.exists() and not (target / description.name).exists():
                shutil.copy(description, target)


def _protocol(dataset: Dataset, run: Run) -> Protocol:
    return read_protocol(dataset, [run], Question())
