"""How many steps an epoch has, and how far training has progressed: by iteration count or by elapsed time."""

import math
from collections.abc import Iterator
from time import monotonic
from typing import Any

import torch
from torch import distributed

from nnunetv2_slender.planning.settings import validation_steps

_MAX_STEPS_FOR_VALIDATION_COUNT = 250  # nnU-Net's epoch length


class IterationSchedule:
    """Every epoch has the planned number of steps."""

    def __init__(self) -> None:
        self.start_epoch(0, 1, 1)

    def start_training(self, epoch_index: int, epoch_count: int) -> None:
        """Do nothing: the position in the schedule follows from the epoch alone."""

    def start_epoch(self, epoch_index: int, epoch_count: int, planned_step_count: int) -> None:
        self._epoch_index, self._epoch_count = epoch_index, epoch_count
        self._planned_step_count = planned_step_count
        self._step_index = -1

    def iterate_steps(self) -> Iterator[int]:
        """Return an iterator over the indices of the epoch's training steps."""
        return iter(range(self._planned_step_count))

    def start_step(self) -> None:
        self._step_index += 1

    def get_progress(self) -> float:
        """Return the fraction of the training that was completed before the current step."""
        return min(1, (self._epoch_index + self._step_index / self._planned_step_count) / self._epoch_count)

    def get_warmup_fraction(self, warmup: float) -> float:
        """Return the completed fraction of warm-up steps, including the current step."""
        step_count = self._epoch_index * self._planned_step_count + self._step_index + 1
        return min(1, step_count / math.ceil(warmup * self._epoch_count * self._planned_step_count))

    def get_validation_step_count(self, planned_step_count: int) -> int:
        return planned_step_count

    def format_elapsed_time(self) -> str:
        return ""


class TimeBudgetSchedule:
    """Every epoch gets an equal fraction of `minutes`, and as many steps as fit into it, at least one.

    The number of epochs stays fixed, because the learning rate and β are functions of the epoch.
    Only the host's clock is read. It runs ahead of a GPU by no more than the GPU's launch queue.
    """

    def __init__(self, minutes: float, is_distributed: bool = False):
        self._total_seconds = 60 * minutes
        # All ranks follow rank 0's clock. A broadcast over NCCL would wait for the device.
        self._host_group: Any = distributed.new_group(backend="gloo") if is_distributed else None
        self._elapsed_seconds = 0.0
        self.start_training(0, 1)
        self.start_epoch(0, 1, 1)

    def start_training(self, epoch_index: int, epoch_count: int) -> None:
        """Start the clock. When resuming, the completed epochs count with their planned duration."""
        self._start_time = monotonic() - self._total_seconds * epoch_index / epoch_count
        self._last_step_end_seconds: float | None = None
        # The warm-up starts after the first step, so that data loader start-up and compiling do not use it.
        self._warmup_start_seconds = 0.0 if epoch_index else math.inf
        self._has_started_step = False

    def start_epoch(self, epoch_index: int, epoch_count: int, planned_step_count: int) -> None:
        self._epoch_start_seconds = self._total_seconds * epoch_index / epoch_count
        self._epoch_end_seconds = self._total_seconds * (epoch_index + 1) / epoch_count
        self._step_count = 0

    def iterate_steps(self) -> Iterator[int]:
        """Yield the index of each training step, while another step of average duration fits."""
        first_step_seconds = self._update_elapsed_seconds()
        deadline = self._epoch_end_seconds
        if self._last_step_end_seconds is not None:  # Reserve what validation and checkpoints took last time.
            deadline -= first_step_seconds - self._last_step_end_seconds
        while True:
            yield self._step_count
            self._step_count += 1
            now = self._last_step_end_seconds = self._update_elapsed_seconds()
            if now + (now - first_step_seconds) / self._step_count >= deadline:
                return

    def start_step(self) -> None:
        now = self._update_elapsed_seconds()
        if self._has_started_step:
            self._warmup_start_seconds = min(self._warmup_start_seconds, now)
        self._has_started_step = True

    def get_progress(self) -> float:
        """Return the fraction of the time budget that has elapsed, clamped to the current epoch."""
        seconds = min(max(self._epoch_start_seconds, self._elapsed_seconds), self._epoch_end_seconds)
        return min(1, seconds / self._total_seconds)

    def get_warmup_fraction(self, warmup: float) -> float:
        """Return the elapsed fraction of the warm-up time."""
        return min(
            1, max(0, self._elapsed_seconds - self._warmup_start_seconds) / warmup / self._total_seconds
        )

    def get_validation_step_count(self, planned_step_count: int) -> int:
        return validation_steps(min(self._step_count, _MAX_STEPS_FOR_VALIDATION_COUNT))

    def format_elapsed_time(self) -> str:
        """Return a suffix for the log line with the epoch's step count."""
        return f", after {self._elapsed_seconds / 60:.1f} of {self._total_seconds / 60:g} minutes"

    def _update_elapsed_seconds(self) -> float:
        seconds = torch.tensor(monotonic() - self._start_time, dtype=torch.float64)
        if self._host_group is not None:
            distributed.broadcast(seconds, src=0, group=self._host_group)
        self._elapsed_seconds = seconds.item()
        return self._elapsed_seconds


type Schedule = IterationSchedule | TimeBudgetSchedule
