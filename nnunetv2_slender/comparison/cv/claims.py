"""Who is running a job, so that no two processes ever train one fold.

A claim names a process or a Slurm job. It needs no release, and so survives any kind of kill.
"""

import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil
from filelock import FileLock

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.cv.jobs import Job

# A process on another host counts as alive for this long after its claim was last renewed.
_SILENT_SECONDS = 120
_LONG_EPOCH = 1800


def lock(job: Job) -> FileLock:
    """Hold it from asking `holder` until the claim is made."""
    job.log.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(job.log.parent / ".lock")


def claim_for_process(job: Job, pid: int, gpu: str | None) -> None:
    directories.write_json(
        _path(job), {"host": socket.gethostname(), "pid": pid, "start": _start(pid), "gpu": gpu}
    )


def claim_for_slurm(job: Job, slurm_id: str) -> None:
    directories.write_json(_path(job), {"slurm": slurm_id})


def renew(job: Job) -> None:
    _path(job).touch()


def slurm_id(job: Job) -> str | None:
    return directories.read_json(_path(job)).get("slurm") if _path(job).exists() else None


def occupies(job: Job, gpu: str | None) -> bool:
    """Whether the job is running on that GPU of this machine. None stands for the whole machine."""
    claim = directories.read_json(_path(job)) if _path(job).exists() else {}
    return claim.get("host") == socket.gethostname() and claim["gpu"] == gpu and holder(job) is not None


def holder(job: Job) -> str | None:
    """In words, whatever is running or queueing the job now."""
    if not _path(job).exists():
        return None
    claim = directories.read_json(_path(job))
    if "slurm" in claim:
        # Off the cluster, only its log can show that it lives.
        alive = (
            bool(slurm_queue([claim["slurm"]])) if shutil.which("squeue") else _is_fresh(job.log, _LONG_EPOCH)
        )
        return f"Slurm job {claim['slurm']}" if alive else None
    if claim["host"] != socket.gethostname():
        alive = _is_fresh(_path(job), _SILENT_SECONDS)
    else:
        start = _start(claim["pid"])  # ids are reused
        alive = start is not None and claim["start"] is not None and abs(start - claim["start"]) < 2
    return f"process {claim['pid']} on {claim['host']}" if alive else None


def slurm_queue(slurm_ids: list[str]) -> dict[str, str]:
    """Those of the jobs that have not ended, each with the reason that it is pending, or else with ""."""
    command = ["squeue", "--noheader", "--format=%i %T %r", f"--jobs={','.join(slurm_ids)}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return dict.fromkeys(slurm_ids, "")  # A controller that does not answer has not said that they ended.
    rows = (line.split(maxsplit=2) for line in answer.stdout.splitlines())
    return {slurm_id: "".join(reason) * (state == "PENDING") for slurm_id, state, *reason in rows}


def _path(job: Job) -> Path:
    return job.log.with_name(f".{job.log.stem}.claim")


def _is_fresh(path: Path, seconds: float) -> bool:
    return path.exists() and time.time() - path.stat().st_mtime < seconds


def _start(pid: int) -> float | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.Error:
        return None
