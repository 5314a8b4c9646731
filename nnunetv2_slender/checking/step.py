"""One real step of a trainer, in a process of its own, so that its peak of memory is its own."""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2_slender import directories
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.programs import get_max_thread_count
from nnunetv2_slender.quiet import quietly

_LONGEST_REPEATED = 30  # seconds, on a CPU, where a first step is not much slower than the others


@dataclass(frozen=True)
class Trial:
    #: The dataset's preprocessed folder.
    directory: Path
    configuration: str
    trainer: str
    plans: str
    device: str | None


@dataclass(frozen=True)
class Step:
    device: str
    seconds: float
    loading_seconds: float
    host_bytes: int
    gpu_bytes: int | None
    is_checkpointed: bool
    #: Of all training steps of one fold.
    fold_seconds: float


def try_step(trial: Trial) -> Step:
    with (
        tempfile.TemporaryDirectory() as results,  # Nothing of the user's is touched.
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        try:
            return process.submit(_take, trial, results).result()
        except BrokenProcessPool:
            raise SlenderError("Its process was killed, most likely for lack of memory.") from None


def _take(trial: Trial, results: str) -> Step:
    places = {directories.PREPROCESSED: str(trial.directory.parent), directories.RESULTS: results}
    os.environ.update(places, nnUNet_n_proc_DA="0")
    try:
        with quietly():
            return _measure(_started(trial))
    except Exception as error:  # Whatever would end the training is the answer.
        name = "" if isinstance(error, SlenderError) else f"{type(error).__name__}: "
        raise SlenderError(f"{name}{error}") from None


def _started(trial: Trial) -> Any:
    """As nnUNetv2_train starts it."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    from nnunetv2_slender.devices import chosen_device

    device = torch.device(chosen_device(trial.device))
    torch.set_num_threads(get_max_thread_count() if device.type == "cpu" else 1)
    torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(
        trial.directory.name, trial.configuration, "all", trial.trainer, trial.plans, device=device
    )
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    return trainer


def _measure(trainer: Any) -> Step:
    import torch

    is_cuda = trainer.device.type == "cuda"
    # The first step compiles, tunes kernels and makes the optimiser's state.
    for _ in range(2):
        start = time.perf_counter()
        batch = next(trainer.dataloader_train)
        loaded = time.perf_counter()
        float(trainer.train_step(batch)["loss"])  # waits for the device
        seconds = time.perf_counter() - loaded
        if seconds > _LONGEST_REPEATED and not is_cuda:
            break
    minutes = getattr(getattr(trainer, "settings", None), "minutes", None)
    return Step(
        trainer.device.type,
        seconds,
        loaded - start,
        _peak_of_this_process(),
        torch.cuda.max_memory_reserved() if is_cuda else None,
        bool(getattr(trainer.network, "gradient_checkpointing", False)),
        60 * minutes if minutes else seconds * trainer.num_epochs * trainer.num_iterations_per_epoch,
    )


def _peak_of_this_process() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
