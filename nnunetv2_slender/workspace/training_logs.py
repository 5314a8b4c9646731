"""What a fold's training logs say. Every nnU-Net trainer writes them, and reading them needs no torch."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from nnunetv2_slender import directories
from nnunetv2_slender.errors import SlenderError

#: A training with fewer steps is reported as undertrained.
MIN_STEP_COUNT = 100

_NUMBER = r"(-?\d+\.?\d*(?:e[-+]?\d+)?|nan)"
_PER_EPOCH = {
    "training_loss": re.compile(rf"train_loss {_NUMBER}"),
    "validation_loss": re.compile(rf"val_loss {_NUMBER}"),
    "beta": re.compile(rf"Loss terms: .* beta {_NUMBER}"),
    "steps": re.compile(r": Steps: (\d+)"),
    "seconds": re.compile(rf"Epoch time: {_NUMBER} s"),
}


@dataclass
class TrainingLog:
    """The training that gave the fold's present weights, through all its interruptions."""

    #: Each epoch's losses, pseudo_dice, beta, steps and seconds, as far as they were logged.
    epochs: dict[int, dict[str, float]] = field(default_factory=dict)
    #: The cases that the last validation predicted, if the log names them all.
    validated: set[str] | None = None
    #: Trained again since its last validation, whose files nnU-Net never clears.
    outdates_validation: bool = False
    is_complete: bool = False
    has_random_split: bool = False
    trained_on_validation_cases: bool = False
    #: The number of steps in an epoch that does not log it, as with nnU-Net's built-in trainers.
    default_epoch_length: int | None = None

    @property
    def seconds(self) -> float | None:
        """The time of all epochs. Those lost to an interruption count once."""
        times = [epoch["seconds"] for epoch in self.epochs.values() if "seconds" in epoch]
        return sum(times) if times and 0 in self.epochs else None

    @property
    def step_count(self) -> int | None:
        """The total number of training steps, or None if the logs do not cover every epoch."""
        counts = [epoch.get("steps", self.default_epoch_length) for epoch in self.epochs.values()]
        if not counts or None in counts or len(counts) <= max(self.epochs):
            return None
        return int(sum(filter(None, counts)))

    @property
    def is_undertrained(self) -> bool:
        return self.step_count is not None and self.step_count < MIN_STEP_COUNT

    def describe_undertraining(self) -> str:
        return (
            f"The model is undertrained: it got {self.step_count} steps, and fewer than {MIN_STEP_COUNT} are "
            "rarely enough. Raise --minutes or --epochs in slender plan, or train on an idle machine."
        )


def read_debug_info(fold_directory: Path) -> dict[str, str]:
    """Return the trainer's attributes as text, or an empty dict until the trainer has written them."""
    try:
        return directories.read_json(fold_directory / "debug.json")
    except OSError, SlenderError:
        return {}


def read_training_log(fold: Path) -> TrainingLog:
    epoch_length = read_debug_info(fold).get("num_iterations_per_epoch", "")
    log = TrainingLog(default_epoch_length=int(epoch_length) if epoch_length.isdecimal() else None)
    was_validated = False
    completed: dict[int, dict[str, float]] = {}
    # The dates in the names have no leading zeros.
    for path in sorted(
        fold.glob("training_log_*.txt"), key=lambda p: [*map(int, re.findall(r"\d+", p.name))]
    ):
        text = path.read_text(encoding="utf-8", errors="replace")
        _, *parts = re.split(r": Epoch (\d+) *\n", text)
        if parts:
            log.epochs = {number: epoch for number, epoch in log.epochs.items() if number < int(parts[0])}
            log.outdates_validation = was_validated
            log.has_random_split = "I am now creating a random" in text
            log.trained_on_validation_cases = "validation cases are also in the training set" in text
        for number, lines in zip(parts[::2], parts[1::2], strict=True):
            if "seconds" in (epoch := _read_epoch(lines)):
                log.epochs[int(number)] = epoch
        if "Training done" in text:
            completed = dict(log.epochs)
        if parts or "Training done" in text:
            log.is_complete = "Training done" in text
        if "Validation complete" in text:
            log.epochs = dict(completed or log.epochs)  # Only a completed training's weights are validated.
            was_validated, log.outdates_validation = True, False
            cases = set(re.findall(r"\d: predicting (.*) \n", text))
            # With several GPUs, the log names only the first one's cases.
            log.validated = cases if f" and {len(cases)} validation cases" in text else None
    return log


def _read_epoch(lines: str) -> dict[str, float]:
    epoch = {
        name: float(found[1]) for name, pattern in _PER_EPOCH.items() if (found := pattern.search(lines))
    }
    # Written as 0.5 or np.float32(0.5), and as nan for a class that no patch showed.
    listed = "".join(re.findall(r"Pseudo dice \[(.*)\]", lines))
    if scores := [float(score) for score in re.findall(r"\d\.\d+(?:e-\d+)?|\de-\d+", listed)]:
        epoch["pseudo_dice"] = sum(scores) / len(scores)
    return epoch
