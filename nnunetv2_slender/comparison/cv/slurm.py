"""Running jobs on Slurm, through submitit. Once they are queued, they need this process no more."""

import re
import shutil
import signal
import time
from dataclasses import dataclass, replace
from typing import Any

from nnunetv2_slender.comparison.cv import claims
from nnunetv2_slender.comparison.cv.jobs import Job, Resources
from nnunetv2_slender.comparison.cv.process import JobProcess
from nnunetv2_slender.comparison.cv.tracker import Tracker
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.programs import usable_cores

MOST_REQUEUES = 30
_USUAL_WAITS = (None, "", "None", "Priority", "Resources", "Dependency", "BeginTime")


@dataclass(frozen=True)
class Allocation:
    """What each job asks Slurm for."""

    partition: str | None = None
    account: str | None = None
    gpus: int = 1
    cpus: int = 12
    memory: str = "64G"
    minutes: int = 24 * 60

    @property
    def resources(self) -> Resources:
        return Resources("cuda" if self.gpus else "cpu", self.cpus, self.gpus)

    @property
    def signal_lead_seconds(self) -> int:
        """How long before the time limit Slurm signals a job. The signal may come up to a minute earlier."""
        return min(300, 10 * self.minutes)


@dataclass
class _Task:
    """Runs on the node."""

    job: Job
    allocation: Allocation
    process: JobProcess | None = None

    def __call__(self) -> None:
        if self.job.state() == "finished":  # just before it was requeued
            return
        resources = replace(self.allocation.resources, cores=usable_cores())
        # Slurm sends submitit's SIGUSR2 to every process of the job, which would terminate the training.
        process = self.process = JobProcess(self.job, resources, ignored_signal=signal.SIGUSR2)
        try:
            process.wait()
        finally:
            process.kill()
        if self.job.state() != "finished":
            raise SlenderError(f"{self.job.name} failed. Its log is {self.job.log}")

    def checkpoint(self) -> Any:
        """Let the training save a checkpoint. submitit calls this before it requeues the job."""
        from submitit.helpers import DelayedSubmission

        if self.process is not None:  # The remaining time is for requeuing.
            self.process.request_checkpoint(timeout_seconds=0.8 * self.allocation.signal_lead_seconds)
        return DelayedSubmission(_Task(self.job, self.allocation))


def run_on_slurm(allocation: Allocation, tracker: Tracker) -> None:
    if not shutil.which("sbatch"):
        raise SlenderError("--slurm needs the sbatch command. Run this on the cluster's login node.")
    for job in tracker.jobs:
        with claims.lock(job):
            if holder := claims.holder(job):
                tracker.say(job, f"waiting for {holder}, submitted earlier")
            else:
                slurm_id = _submit(job, allocation)
                claims.claim_for_slurm(job, slurm_id)
                tracker.say(job, f"submitted as Slurm job {slurm_id}")
    tracker.show("The jobs go on if you press Ctrl-C. Give the same command again to wait for them.")
    start = time.monotonic()
    while waiting := [job for job in tracker.jobs if job not in tracker.ended]:
        # Less and less often, to spare the controller.
        time.sleep(min(60, 5 + (time.monotonic() - start) / 30))
        ids = {job: own for job in waiting if (own := claims.slurm_id(job))}
        queue = claims.slurm_queue(list(ids.values())) if ids else {}
        for job in waiting:
            if not (ids[job] in queue if job in ids else claims.holder(job)):
                _log_slurms_view(job)
                tracker.end(job)
            elif (reason := queue.get(ids.get(job, ""))) not in _USUAL_WAITS:
                tracker.say(job, f"held in the queue: {reason}")
            elif not reason:
                tracker.watch(job)


def _submit(job: Job, allocation: Allocation) -> str:
    try:
        import submitit
    except ImportError:
        raise SlenderError('--slurm needs submitit. Run: pip install "submitit>=1.5"') from None
    queued = [need for need in job.needs if claims.holder(need)]
    after = [slurm_id for need in queued if (slurm_id := claims.slurm_id(need))]
    if len(after) < len(queued):
        raise SlenderError(f"{job.name} needs a fold that is running outside Slurm. Wait for it to end.")
    executor = submitit.SlurmExecutor(job.dataset.workings / "slurm", max_num_timeout=MOST_REQUEUES)
    executor.update_parameters(
        job_name=job.log.stem,
        partition=allocation.partition,
        account=allocation.account,
        gres=f"gpu:{allocation.gpus if not job.needs else 1}" if allocation.gpus else None,
        ntasks_per_node=1,
        cpus_per_task=allocation.cpus,
        mem=allocation.memory,
        time=allocation.minutes,
        signal_delay_s=allocation.signal_lead_seconds,
        dependency=f"afterok:{':'.join(after)}" if after else None,
        additional_parameters={"kill-on-invalid-dep": "yes", "requeue": True},
        # Since Slurm 22.05, srun does not inherit it.
        srun_args=[f"--cpus-per-task={allocation.cpus}"],
    )
    try:
        return executor.submit(_Task(job, allocation)).job_id
    except submitit.core.utils.FailedJobError as error:
        raise SlenderError(f"Slurm refused {job.name}. {str(error).strip()}") from None


def _log_slurms_view(job: Job) -> None:
    """Why a job was cancelled, or could not start, belongs in the log that we show."""
    if job.state() == "finished" or not (slurm_id := claims.slurm_id(job)):
        return
    errors = job.dataset.workings / "slurm" / f"{slurm_id}_0_log.err"
    lines = [f"Slurm job {slurm_id} left the queue without having run."]
    if errors.exists():
        said = errors.read_text(encoding="utf-8", errors="replace").splitlines()
        causes = [line for line in said if re.search("slurmstepd|not requeued|No such file|No module", line)]
        lines = [*causes[-2:], f"Slurm's own log is {errors}"]
    with job.log.open("a", encoding="utf-8") as log:
        log.writelines(f"{line}\n" for line in lines)
