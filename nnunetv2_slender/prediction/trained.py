"""Finding a trained model and its folds. It needs no torch, so mistakes are answered at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.runs import Dataset, Run
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.orientation import (
    RAS_READERS,
    Reorientation,
    get_orientation_code,
    get_reader_reorientation,
    has_patient_orientation,
)
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.workspace import checkpoints


@dataclass(frozen=True)
class Choice:
    """The options that name a model, under the same names."""

    model: str
    configuration: str | None = None
    trainer: str | None = None
    plans: str | None = None
    folds: Sequence[str] | None = None
    checkpoint: str | None = None


@dataclass(frozen=True)
class Trained:
    run: Run
    folds: Sequence[str]
    checkpoint: str

    @classmethod
    def find(cls, choice: Choice) -> Trained:
        if (Path(choice.model) / "plans.json").is_file():
            run = Run(Path(choice.model).resolve())
        elif Path(choice.model).name != choice.model:
            raise SlenderError(f"{choice.model} is no trained model's folder, which holds a plans.json.")
        else:
            run = Dataset.find(choice.model).only_run(choice.trainer, choice.plans, choice.configuration)
        return cls.of(run, choice.folds, choice.checkpoint or checkpoints.FINAL)

    @classmethod
    def of(cls, run: Run, folds: Sequence[str] | None, checkpoint: str) -> Trained:
        """By default all folds of the cross-validation that have the checkpoint, or else the fold all."""
        ready = [fold.name for fold in run.folds if checkpoints.find_checkpoint(fold.directory, checkpoint)]
        if not ready:
            others = sorted(
                {path.name for fold in run.folds for path in checkpoints.list_checkpoints(fold.directory)}
            )
            remedy = f"Finish its training, or give -chk {others[0]}" if others else "Train it first"
            raise SlenderError(f"No fold of {run.name} has {checkpoint}. {remedy}.")
        if missing := [fold for fold in folds or () if fold not in ready]:
            raise SlenderError(
                f"Fold {missing[0]} of {run.name} has no {checkpoint}. Choose from: {format_list(ready)}."
            )
        return cls(
            run, list(dict.fromkeys(folds or [name for name in ready if name != "all"] or ready)), checkpoint
        )

    @property
    def checkpoint_filename(self) -> str:
        """With a file extension. The predictor tries the other format in folds that lack this file."""
        has_extension = Path(self.checkpoint).suffix
        return self.checkpoint if has_extension else self.checkpoint + checkpoints.SAFETENSORS

    @cached_property
    def plans(self) -> dict[str, Any]:
        return self._read("plans.json", "image_reader_writer", "transpose_forward")

    @cached_property
    def description(self) -> dict[str, Any]:
        return self._read("dataset.json", "labels", "file_ending")

    @cached_property
    def labelling(self) -> Labelling:
        return Labelling.named(self.description["labels"])

    @property
    def reader(self) -> str:
        return self.plans["image_reader_writer"]

    def get_reorientation(self, image: Image) -> Reorientation:
        """Return the conversion from the axes of `image` to those of the training cases.

        A dataset whose reader does not reorient may declare the orientation of its cases in dataset.json.
        """
        code = None if self.reader in RAS_READERS else self.description.get("orientation")
        if code and image.geometry and has_patient_orientation(image):
            return Reorientation.from_codes(get_orientation_code(image.geometry), code)
        return get_reader_reorientation(self.reader, image.size, image.geometry)

    def _read(self, name: str, *keys: str) -> dict[str, Any]:
        content = directories.read_json(path := self.run.directory / name)
        if missing := [key for key in keys if not isinstance(content, dict) or key not in content]:
            raise SlenderError(f"{path} is not as nnU-Net wrote it. It lacks {format_list(missing)}.")
        return content
