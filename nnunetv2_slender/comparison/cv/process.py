"""One job's command as a child process, with nnU-Net's workers sized to its cores."""

import contextlib
import os
import shlex
import signal
import subprocess
from functools import partial

import psutil

from nnunetv2_slender.comparison.cv.jobs import Job, Resources
from nnunetv2_slender.programs import program

# nnU-Net's defaults, which take no notice of an allocation or of other jobs.
_WORKERS = {"nnUNet_n_proc_DA": 12, "nnUNet_def_n_proc": 8}


def environment(resources: Resources) -> dict[str, str]:
    """What we add to the user's. Their own worker counts stand, as far as there are cores for them."""
    cores = max(1, resources.cores // max(1, resources.gpus))
    variables = {name: str(min(cores, int(os.environ.get(name) or most))) for name, most in _WORKERS.items()}
    if resources.visible_gpu is not None:
        variables["CUDA_VISIBLE_DEVICES"] = resources.visible_gpu
    return variables


def _ignore_signal(signal_number: int) -> None:
    signal.signal(signal_number, signal.SIG_IGN)


class JobProcess:
    """`ignored_signal` is ignored by the command and by all its workers."""

    def __init__(self, job: Job, resources: Resources, ignored_signal: int | None = None):
        self.job = job
        job.log.parent.mkdir(parents=True, exist_ok=True)
        job.before()
        command, variables = job.command(resources), environment(resources)
        with job.log.open("a", encoding="utf-8") as log:
            print(
                "$",
                *(f"{n}={value}" for n, value in variables.items()),
                shlex.join(command),
                file=log,
                flush=True,
            )
            self.child = subprocess.Popen(
                [program(command[0]), *command[1:]],
                env={**os.environ, **variables, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                preexec_fn=partial(_ignore_signal, ignored_signal) if ignored_signal else None,
            )

    def wait(self) -> None:
        status = self.child.wait()
        if status == 0:
            self.job.after()
        elif status < 0:  # The command had no chance to say so.
            with self.job.log.open("a", encoding="utf-8") as log:
                hint = ", which often means that memory ran out" if status == -9 else ""
                print(f"\nKilled by signal {-status}{hint}.", file=log)

    def request_checkpoint(self, timeout_seconds: float) -> None:
        """Send SIGUSR1, on which nnU-Net finishes its epoch, saves and exits, and wait for the exit."""
        # Not through Popen, whose lock the interrupted `wait` holds if this runs in a signal handler.
        with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            process = psutil.Process(self.child.pid)
            process.send_signal(signal.SIGUSR1)
            process.wait(timeout_seconds)

    def kill(self) -> None:
        """With its workers, which would otherwise live on."""
        if self.child.poll() is None:
            workers = psutil.Process(self.child.pid).children(recursive=True)
            self.child.kill()
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            self.child.wait()
            psutil.wait_procs(workers, timeout=2)
