"""The two kinds of job. Each tells from the results folder alone what is left to do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.digests import digest, digests
from nnunetv2_slender.comparison.held_out import Record
from nnunetv2_slender.comparison.runs import Dataset, Fold, Run
from nnunetv2_slender.datasets.reading import ending, read_image
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.workspace.checkpoints import list_checkpoints, quarantine_corrupt_checkpoints

State = Literal["new", "interrupted", "finished"]


@dataclass(frozen=True)
class Resources:
    """What one job runs on."""

    device: str
    cores: int
    gpus: int = 1
    visible_gpu: str | None = None


@dataclass(frozen=True)
class Job(ABC):
    dataset: Dataset
    run: Run
    save_probabilities: bool

    @property
    @abstractmethod
    def task(self) -> str: ...

    @property
    def name(self) -> str:
        return f"{self.run.parts[0]} {self.task}"

    @property
    def log(self) -> Path:
        return self.dataset.workings / "logs" / f"{self.run.name}__{self.task.replace(' ', '_')}.log"

    @property
    def needs(self) -> tuple[Job, ...]:
        return ()

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def command(self, resources: Resources) -> list[str]: ...

    @abstractmethod
    def before(self) -> None:
        """Clear away what a killed job left half-written."""

    def after(self) -> None:  # noqa: B027 (optional)
        """Called when the command has succeeded."""

    def _model(self, resources: Resources) -> list[str]:
        trainer, plans, _ = self.run.parts
        return ["-tr", trainer, "-p", plans, "-device", resources.device]


@dataclass(frozen=True)
class Training(Job):
    """Trains one fold, and predicts its validation cases."""

    number: int
    #: The digest of its training and validation cases.
    split: str

    @property
    def task(self) -> str:
        return f"fold {self.number}"

    @property
    def fold(self) -> Fold:
        return self.run.fold(self.number)

    @property
    def has_changed_split(self) -> bool:
        """Since it started. nnU-Net keeps no note of the cases that a checkpoint has learnt from."""
        return (
            self.state() == "interrupted"
            and self._split_note.exists()
            and self._split_note.read_text() != self.split
        )

    @property
    def _split_note(self) -> Path:
        return self.log.with_name(f".{self.log.stem}.split")

    def state(self) -> State:
        if self.fold.is_validated:
            return "finished"
        return "interrupted" if list_checkpoints(self.fold.directory) else "new"

    def command(self, resources: Resources) -> list[str]:
        return [
            *("nnUNetv2_train", self.dataset.name, self.run.parts[2], str(self.number)),
            *self._model(resources),
            *(("-num_gpus", str(resources.gpus)) if resources.gpus > 1 else ()),
            *(["--npz"] if self.save_probabilities else ()),
            # With --c, nnU-Net would write the final checkpoint again, in place.
            "--val" if self.fold.checkpoint.exists() else "--c",
        ]

    def before(self) -> None:
        directories.write_atomically(self._split_note, self.split.encode())
        quarantine_corrupt_checkpoints(self.fold.directory)


@dataclass(frozen=True)
class TestPrediction(Job):
    """Predicts the test images with the ensemble of the folds."""

    trainings: tuple[Training, ...]
    images: Path
    previous_stage: Path | None = None

    @property
    def task(self) -> str:
        return "test"

    @property
    def needs(self) -> tuple[Job, ...]:
        return self.trainings

    def state(self) -> State:
        record = Record.read(self.run)
        folds = {training.fold.name for training in self.trainings}
        is_current = record and record.checkpoints.keys() == folds and not record.is_outdated(self.run)
        if not (record and is_current and record.inputs == self._inputs()):
            return "new"
        return "finished" if record.masks else "interrupted"

    def command(self, resources: Resources) -> list[str]:
        # With few cores, workers take longer to start than they save.
        workers = "0" if resources.cores < 4 else str(min(3, resources.cores // 3))
        return [
            *("nnUNetv2_predict", "-d", self.dataset.name, "-c", self.run.parts[2]),
            *("-f", *(training.fold.name for training in self.trainings)),
            *self._model(resources),
            *("-i", str(self.images), "-o", str(self.run.test_directory), "-npp", workers, "-nps", workers),
            *(("-prev_stage_predictions", str(self.previous_stage)) if self.previous_stage else ()),
            *(["--save_probabilities"] if self.save_probabilities else ()),
            *("--continue_prediction", "--disable_progress_bar"),
        ]

    def before(self) -> None:
        if self.state() == "new" and (outdated := Record.read(self.run)):
            for path in outdated.own_files(self.run):
                path.unlink(missing_ok=True)
        checkpoints = {training.fold.name: digest(training.fold.checkpoint) for training in self.trainings}
        (record := Record(checkpoints, self._inputs())).write(self.run)
        for path in record.own_files(self.run):
            try:
                if ending(path):
                    read_image(path)
            except SlenderError:
                path.unlink()

    def after(self) -> None:
        if record := Record.read(self.run):
            replace(record, masks=digests(self.run.test_directory)).write(self.run)

    def _inputs(self) -> dict[str, str]:
        """For a cascade, the first stage's masks are one more channel."""
        first_stage = digests(self.previous_stage) if self.previous_stage else {}
        return digests(self.images) | {f"{case}_mask": own for case, own in first_stage.items()}
