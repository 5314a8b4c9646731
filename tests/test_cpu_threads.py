"""Thread and worker counts, and busy-waiting. benchmarks/speed.py measures training under load."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as trainer_module
from workspace import TINY

from nnunetv2_slender import programs
from nnunetv2_slender.trainers.data_loading import choose_worker_count

requires_two_linux_cores = pytest.mark.skipif(
    sys.platform != "linux" or programs.usable_cores() < 2, reason="needs Linux and two cores"
)

# Prints how often the OpenMP worker thread went to sleep during 200 operators, with a competing process.
COUNT_SLEEPS = """
import os, subprocess, sys, threading, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import psutil, torch
from nnunetv2_slender import cpu_threads

def count_sleeps():
    before = sum(psutil.Process(thread).num_ctx_switches().voluntary for thread in workers)
    for _ in range(200):
        x.add_(1)
        time.sleep(0.0002)
    return sum(psutil.Process(thread).num_ctx_switches().voluntary for thread in workers) - before

torch.set_num_threads(2)
existing = {thread.id for thread in psutil.Process().threads()}
x = torch.ones(2**17)
workers = {thread.id for thread in psutil.Process().threads()} - existing
print(count_sleeps())
with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as competitor:
    try:
        cpu_threads.configure_cpu_threads()
        deadline = time.monotonic() + 30
        while threading.active_count() < 3 and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(0.2)
        print(count_sleeps())
    finally:
        competitor.kill()
"""


@pytest.fixture
def set_cores(monkeypatch):
    for variable in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "nnUNet_n_proc_DA"):
        monkeypatch.delenv(variable, raising=False)

    def set_affinity_size(core_count):
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)

    return set_affinity_size


@pytest.mark.parametrize(
    ("value", "expected"), [("", 6), ("2", 2), (" 3 ", 3), ("4,2", 4), ("16", 6), ("0", 6), ("auto", 6)]
)
def test_thread_count_follows_omp_num_threads(set_cores, monkeypatch, value, expected):
    set_cores(6)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert programs.get_max_thread_count() == expected


@pytest.mark.parametrize(
    ("device", "core_count", "variables", "options", "expected"),
    [
        ("cuda", 64, {}, "", 12),
        ("cuda", 3, {}, "", 3),
        ("cuda", 64, {"OMP_NUM_THREADS": "1"}, "", 12),
        ("cuda", 64, {"SLURM_CPUS_PER_TASK": "5"}, "", 5),
        ("cpu", 64, {"OMP_NUM_THREADS": "2"}, "", 2),
        ("cpu", 8, {"OMP_NUM_THREADS": "2", "nnUNet_n_proc_DA": "20"}, "", 8),
        ("cpu", 4, {"nnUNet_n_proc_DA": "1"}, "", 1),
        ("cpu", 4, {"nnUNet_n_proc_DA": "1"}, "--preset light", 0),
        ("cpu", 5, {"nnUNet_n_proc_DA": "1"}, "--preset light", 1),
        ("cpu", 64, {"OMP_NUM_THREADS": "4"}, "--preset light", 0),
    ],
)
def test_worker_count(phantoms, set_cores, monkeypatch, device, core_count, variables, options, expected):
    configuration = phantoms.trainer(f"{options} --width 2", configuration="2d").configuration_manager
    set_cores(core_count)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert choose_worker_count(configuration, torch.device(device)) == expected


@requires_two_linux_cores
def test_trainer_limits_threads_and_export_workers_to_the_affinity(phantoms, monkeypatch):
    monkeypatch.setattr(trainer_module, "default_num_processes", 8)
    torch.set_num_threads(2)  # as nnUNetv2_train does on two CPUs, whatever the affinity
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(affinity)])
    try:
        phantoms.trainer(TINY, configuration="2d")
    finally:
        os.sched_setaffinity(0, affinity)
    assert (torch.get_num_threads(), trainer_module.default_num_processes) == (1, 1)


@requires_two_linux_cores
@pytest.mark.skipif(not any(Path(torch.__file__).parent.glob("lib/libgomp*")), reason="needs GNU OpenMP")
def test_threads_sleep_instead_of_busy_waiting_when_cores_are_contended():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    output = subprocess.check_output([sys.executable, "-c", COUNT_SLEEPS], env=environment, text=True)
    default_sleep_count, contended_sleep_count = map(int, output.split())
    assert contended_sleep_count > max(100, default_sleep_count)
