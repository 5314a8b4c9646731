"""Keeping PyTorch's CPU threads within the usable cores, and from busy-waiting on a loaded machine.

After each operator, GNU OpenMP's threads busy-wait for up to 20 ms. That is about 20% faster than sleeping
on an idle machine. When another process shares the cores, however, a thread busy-waits for one that is not
running, and every operator takes a full scheduler time slice.

The runtime reads its wait policy when torch is imported, before nnU-Net loads a plugin. But it stops
busy-waiting whenever it manages more threads than the process has CPUs (see GOMP_SPINCOUNT in its manual).
So a monitor thread keeps a team of sleeping threads alive for as long as the cores are contended.
"""

import ctypes
import functools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

import psutil
import torch

from nnunetv2_slender.programs import get_max_thread_count

_SAMPLE_SECONDS = 1.0
# A shortfall of this many cores costs about as much as sleeping does.
_MAX_CORE_SHORTFALL = 0.15
# Data augmentation workers load the cores in bursts.
_MIN_SLEEP_MODE_SECONDS = 5.0


def configure_cpu_threads() -> None:
    """Limit PyTorch's thread count, which nnU-Net sets to the machine's CPU count, and start the monitor."""
    if torch.get_num_threads() > get_max_thread_count():
        torch.set_num_threads(get_max_thread_count())
    if sys.platform == "linux" and torch.get_num_threads() > 1:
        _start_contention_monitor()


@contextmanager
def suspend_busy_waiting() -> Iterator[None]:
    """Make GNU OpenMP's idle threads sleep within the context."""
    libraries, is_created, should_exit = _load_torch_libraries(), Event(), Event()
    team_size = max(2, len(os.sched_getaffinity(0)) - torch.get_num_threads() + 2)

    def run_idle_thread_team() -> None:  # A team lives as long as the thread that created it.
        libraries.GOMP_parallel(libraries.sched_yield, None, team_size, 0)
        is_created.set()
        should_exit.wait()

    Thread(target=run_idle_thread_team, name="slender-thread-team", daemon=True).start()
    is_created.wait()
    try:
        yield
    finally:
        should_exit.set()


def measure_available_cores(seconds: float) -> float:
    """Wait for `seconds`, and return how many cores of the affinity mask other processes left unused."""

    def get_available_seconds() -> float:
        affinity = os.sched_getaffinity(0)
        cpu_times = (times for index, times in enumerate(psutil.cpu_times(percpu=True)) if index in affinity)
        return time.process_time() + sum(times.idle + times.iowait + times.steal for times in cpu_times)

    start_time, start_seconds = time.monotonic(), get_available_seconds()
    time.sleep(seconds)
    return (get_available_seconds() - start_seconds) / (time.monotonic() - start_time)


@functools.cache
def _start_contention_monitor() -> None:
    if hasattr(_load_torch_libraries(), "GOMP_parallel"):
        Thread(target=_monitor_contention, name="slender-contention-monitor", daemon=True).start()


def _monitor_contention() -> None:
    def is_contended(seconds: float) -> bool:
        return torch.get_num_threads() - measure_available_cores(seconds) > _MAX_CORE_SHORTFALL

    while True:
        if is_contended(_SAMPLE_SECONDS):
            with suspend_busy_waiting():
                while is_contended(_MIN_SLEEP_MODE_SECONDS):
                    pass


def _load_torch_libraries() -> ctypes.CDLL:
    """Symbols resolve through torch's dependencies, and so to the OpenMP runtime that torch uses."""
    return ctypes.CDLL(torch._C.__file__)
