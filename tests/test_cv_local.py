"""How jobs share a machine. These jobs are small programs, so that GPUs need only have names."""

import json
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass

import psutil
import pytest

from nnunetv2_slender.comparison.cv import claims, local, slurm
from nnunetv2_slender.comparison.cv.jobs import Job, Resources
from nnunetv2_slender.comparison.cv.process import JobProcess, environment
from nnunetv2_slender.comparison.cv.tracker import Tracker
from nnunetv2_slender.comparison.runs import Dataset, Run

RECORD = """
import json, os, sys, time
start = time.time()
time.sleep(0.7)
print(json.dumps([os.environ.get("CUDA_VISIBLE_DEVICES"), start, time.time()]), file=open(sys.argv[1], "a"))
"""
SAVE_ON_SIGUSR1 = """
import signal, time
signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(0.5), print("saved"), exit()))
print("ready")
time.sleep(60)
"""


@dataclass(frozen=True)
class Script(Job):
    title: str
    code: str = RECORD
    after_jobs: tuple = ()

    task = property(lambda self: self.title)
    needs = property(lambda self: self.after_jobs)
    output = property(lambda self: self.log.with_suffix(".json"))

    def state(self):
        return "finished" if self.output.exists() else "new"

    def command(self, resources):
        return [sys.executable, "-c", self.code, str(self.output)]

    def before(self):
        pass


@pytest.fixture
def job(workspace):
    dataset = Dataset("Dataset001_X")
    return lambda *arguments: Script(dataset, Run(dataset.results / "A__plans__2d"), False, *arguments)


def run(jobs, slots):
    lines = []
    local.run_locally(slots, tracker := Tracker(jobs, lines.append))
    return tracker, "\n".join(lines)


def test_each_visible_gpu_runs_one_job_at_a_time(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    folds = tuple(job(f"fold {i}") for i in range(3))
    jobs = [job("test", RECORD, folds), *folds]
    tracker, _ = run(jobs, local.local_slots("cuda", gpus=2))
    assert not tracker.failed
    last, first, second, third = (json.loads(each.output.read_text()) for each in jobs)
    assert (first[0], second[0]) == ("3", "5")
    assert third[1] > {"3": first, "5": second}[third[0]][2]
    assert last[1] > max(first[2], second[2], third[2])


def test_workers_fit_the_cores_of_a_job(monkeypatch):
    for name in ("nnUNet_n_proc_DA", "nnUNet_def_n_proc"):
        monkeypatch.delenv(name, raising=False)
    assert environment(Resources("cuda", cores=64)) == {"nnUNet_n_proc_DA": "12", "nnUNet_def_n_proc": "8"}
    assert environment(Resources("cuda", cores=10, gpus=2)) == {
        "nnUNet_n_proc_DA": "5",
        "nnUNet_def_n_proc": "5",
    }
    monkeypatch.setenv("nnUNet_n_proc_DA", "20")
    assert environment(Resources("cuda", cores=64))["nnUNet_n_proc_DA"] == "20"
    assert environment(Resources("cpu", cores=4, gpus=0))["nnUNet_n_proc_DA"] == "4"


def test_a_job_that_is_killed_says_so(job):
    tracker, lines = run(
        [job("big", "import os; os.kill(os.getpid(), 9)"), job("next")], [Resources("cpu", 1)]
    )
    assert [each.title for each in tracker.failed] == ["big"]
    assert "memory ran out" in lines


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_slurm_signal_lets_the_command_save_before_the_job_is_requeued(job):
    task = slurm._Task(fold := job("fold", SAVE_ON_SIGUSR1), slurm.Allocation(gpus=0))
    submissions = []

    def send_slurm_signal():
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and not (task.process and fold.log.read_text().endswith("ready\n")):
            time.sleep(0.05)
        for pid in (task.process.child.pid, os.getpid()):
            os.kill(pid, signal.SIGUSR2)

    def requeue(*_):  # as submitit's handler does
        submissions.append(task.checkpoint())
        sys.exit()

    previous_handler = signal.signal(signal.SIGUSR2, requeue)
    threading.Thread(target=send_slurm_signal).start()
    try:
        with pytest.raises(SystemExit):
            task()
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    assert fold.log.read_text().endswith("saved\n")
    assert [submission.function for submission in submissions] == [slurm._Task(fold, task.allocation)]


def test_a_job_that_another_process_runs_is_waited_for_and_not_repeated(job):
    orphan = JobProcess(fold := job("fold"), Resources("cpu", 1))
    claims.claim_for_process(fold, orphan.child.pid, None)
    tracker, lines = run([fold, other := job("other")], [Resources("cpu", 1)])
    assert f"waiting for process {orphan.child.pid}" in lines
    assert (len(fold.output.read_text().splitlines()), tracker.failed) == (1, [])
    assert json.loads(other.output.read_text())[1] > json.loads(fold.output.read_text())[2]


def test_ctrl_c_leaves_no_worker_behind(job):
    code = "import subprocess; p = subprocess.Popen(['sleep', '99']); print(p.pid); p.wait()"
    fold = job("fold", code)

    class Impatient(Tracker):
        def watch(self, job):
            if fold.log.read_text().split()[-1].isdecimal():
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        local.run_locally([Resources("cpu", 1)], Impatient([fold], print))
    worker = int(fold.log.read_text().split()[-1])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
    assert claims.holder(fold) is None
