"""A dataset's trained models, as nnU-Net lays them out in its results folder."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.pairing import files_in
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.workspace import checkpoints
from nnunetv2_slender.workspace.training_logs import TrainingLog, read_debug_info, read_training_log

Splits = list[dict[str, list[str]]]


@dataclass(frozen=True)
class Fold:
    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name.removeprefix("fold_")

    @property
    def checkpoint(self) -> Path:
        """The final checkpoint, in whichever format exists. The path may not exist."""
        default_path = self.directory / (checkpoints.FINAL + checkpoints.SAFETENSORS)
        return checkpoints.find_checkpoint(self.directory, checkpoints.FINAL) or default_path

    @property
    def is_validated(self) -> bool:
        return (self.directory / "validation" / "summary.json").exists() and not self.log.outdates_validation

    @property
    def predictions(self) -> dict[str, Path]:
        return files_in(self.directory / "validation")

    @cached_property
    def log(self) -> TrainingLog:
        return read_training_log(self.directory)

    @property
    def debug(self) -> dict[str, str]:
        """The trainer's attributes, as text. Empty until training has written them all."""
        return read_debug_info(self.directory)


@dataclass(frozen=True)
class Run:
    """One trainer with one plans file and configuration, in a folder named TRAINER__PLANS__CONFIGURATION."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def parts(self) -> list[str]:
        return self.name.split("__")

    def fold(self, name: int | str) -> Fold:
        return Fold(self.directory / f"fold_{name}")

    @cached_property
    def folds(self) -> list[Fold]:
        names = [
            path.name for path in self.directory.glob("fold_*") if re.fullmatch(r"fold_(\d+|all)", path.name)
        ]
        return [Fold(self.directory / name) for name in sorted(names, key=lambda name: (len(name), name))]

    @property
    def test_directory(self) -> Path:
        return self.directory / "test"


@dataclass(frozen=True)
class Dataset:
    """A dataset's three folders. Some may be missing, as when results were copied from a cluster."""

    name: str

    @classmethod
    def find(cls, dataset: str) -> Dataset:
        results = directories.root(directories.RESULTS)
        names = sorted({folder.name for folder in directories.find_datasets(dataset)})
        if len(names) > 1:
            raise SlenderError(
                f"Several datasets have id {dataset}: {format_list(names)}. Give one by its name."
            )
        if not names:
            choices = format_list(folder.name for folder in sorted(results.glob("Dataset*"))) or "none"
            raise SlenderError(f"There is no dataset {dataset}. Those with results in {results}: {choices}.")
        return cls(names[0])

    @property
    def results(self) -> Path:
        return directories.root(directories.RESULTS) / self.name

    @property
    def workings(self) -> Path:
        """Our logs and cached scores. Deleting it loses no result."""
        return self.results / "slender"

    def existing(self, name: str, *variables: str) -> Path | None:
        """The file or folder of this name in the first of those folders that has it."""
        for variable in variables:
            for folder in directories.find_datasets(self.name, (variable,)):
                if (folder / name).exists():
                    return folder / name
        return None

    def runs(self, *choices: list[str] | None) -> list[Run]:
        """All, or those of the given trainers, plans and configurations."""
        found = [Run(folder) for folder in sorted(self.results.glob("*__*__*")) if folder.is_dir()]
        runs = [run for run in found if len(run.parts) == 3]
        for part, names in enumerate(choices):
            present = sorted({run.parts[part] for run in runs})
            if unknown := [name for name in names or () if name not in present]:
                raise SlenderError(
                    f"No run has {format_list(unknown)}. Choose from: {format_list(present) or 'none'}."
                )
            runs = [run for run in runs if not names or run.parts[part] in names]
        return runs

    def only_run(self, trainer: str | None, plans: str | None, configuration: str | None) -> Run:
        if not self.runs():
            raise SlenderError(f"{self.name} has no trained model in {self.results.parent}. Train one first.")
        runs = self.runs(*([name] if name else None for name in (trainer, plans, configuration)))
        if len(runs) > 1:
            names = format_list(run.name for run in runs)
            raise SlenderError(f"Several runs fit. Choose by -tr, -p and the configuration from: {names}.")
        return runs[0]

    def splits(self) -> Splits | None:
        path = self.existing("splits_final.json", directories.PREPROCESSED, directories.RAW)
        if path is None:
            return None
        splits = directories.read_json(path)
        if not (splits and isinstance(splits, list) and all(map(_is_split, splits))):
            raise SlenderError(f'{path} must be a list of {{"train": [CASE, ...], "val": [CASE, ...]}}.')
        return splits

    def groups(self) -> dict[str, str]:
        """For cases that are not independent, such as one person's two eyes, what they have in common."""
        path = self.existing("groups.json", directories.RAW)
        groups = directories.read_json(path) if path else {}
        if not isinstance(groups, dict) or not all(isinstance(g, str | int) for g in groups.values()):
            raise SlenderError(f'{path} must map cases to their groups: {{"CASE": "GROUP", ...}}.')
        return {case: str(group) for case, group in groups.items()}

    def references(self, test: bool) -> dict[str, Path]:
        """The cases' labels. The raw ones come before nnU-Net's copies."""
        name = "labelsTs" if test else "labelsTr"
        copies = None if test else self.existing("gt_segmentations", directories.PREPROCESSED)
        places = filter(None, (copies, self.existing(name, directories.RAW)))
        if not (found := {case: path for place in places for case, path in files_in(place).items()}):
            raise SlenderError(f"{self.name} has no labels to score against: {name} in {directories.RAW}.")
        return found

    def split_cautions(self) -> list[str]:
        group_of = self.groups()
        cut: set[str] = set()
        for split in self.splits() or ():
            trained, validated = (
                {group_of[c] for c in split[part] if c in group_of} for part in ("train", "val")
            )
            cut |= trained & validated
        note = "The splits train and validate on cases of one group, which flatters every run"
        return [f"{note}: {format_list(sorted(cut), 5)}."] if cut else []

    def other_results(self) -> list[str]:
        """Folders that look like results, but are no trainer's run."""
        found = [*self.results.glob("ensembles/*"), *self.results.glob("*__*__*__*")]
        return sorted(path.name for path in found if path.is_dir())


def _is_split(split: Any) -> bool:
    return isinstance(split, dict) and all(
        isinstance(split.get(part), list) and all(isinstance(case, str) for case in split[part])
        for part in ("train", "val")
    )


def short_names(runs: list[Run]) -> list[str]:
    """Each run's trainer, with its plans and configuration only where the runs differ in them."""
    telling = [0, *(i for i in (1, 2) if len({run.parts[i] for run in runs}) > 1)]
    return [" ".join(run.parts[i] for i in telling) for run in runs]


def find_run(runs: list[Run], wanted: str, preferred: Collection[Run] = ()) -> Run:
    """By its folder's name, or as many of its trainer, plans and configuration as tell it from the others."""
    found = [run for run in runs if set(re.split(r"__|\s+", wanted.strip())) <= set(run.parts)]
    found = [run for run in found if run in preferred] or found
    if len(found) != 1:
        problem = "fits several runs" if found else "is not among the ranked runs"
        raise SlenderError(
            f"{wanted!r} {problem}. Choose from: {format_list(run.name for run in found or runs)}."
        )
    return found[0]
