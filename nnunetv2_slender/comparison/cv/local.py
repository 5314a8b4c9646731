"""Running jobs on this machine, one on each GPU."""

import os
import time
from collections.abc import Sequence

from nnunetv2_slender.comparison.cv import claims
from nnunetv2_slender.comparison.cv.jobs import Job, Resources
from nnunetv2_slender.comparison.cv.process import JobProcess
from nnunetv2_slender.comparison.cv.tracker import Tracker
from nnunetv2_slender.programs import get_max_thread_count, usable_cores


def local_slots(device: str, gpus: int) -> list[Resources]:
    """A slot for each of CUDA's `gpus`, with its share of the cores, or else one for the machine."""
    if device != "cuda":
        return [Resources(device, get_max_thread_count() if device == "cpu" else usable_cores())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:gpus] if visible else map(str, range(gpus))
    return [Resources(device, max(1, usable_cores() // gpus), visible_gpu=name.strip()) for name in names]


def run_locally(slots: Sequence[Resources], tracker: Tracker) -> None:
    waiting = list(tracker.jobs)
    running: dict[int, JobProcess] = {}
    try:
        while waiting or running:
            for slot, process in list(running.items()):
                if process.child.poll() is None:
                    claims.renew(process.job)
                    tracker.watch(process.job)
                else:
                    running.pop(slot).wait()
                    tracker.end(process.job)
            for free in sorted(range(len(slots)) - running.keys()):
                if started := _start_next(waiting, slots[free], tracker):
                    running[free] = started
            time.sleep(0.3 if running else 2 if waiting else 0)
    finally:
        for process in running.values():
            process.kill()


def _start_next(waiting: list[Job], slot: Resources, tracker: Tracker) -> JobProcess | None:
    """Start the first job that can run on the slot, and take off those that need not."""
    # A training outlives a slender cv that was killed, and keeps its GPU.
    is_free = not any(claims.occupies(job, slot.visible_gpu) for job in waiting)
    for job in list(waiting):
        if any(need in tracker.jobs and need not in tracker.ended for need in job.needs):
            continue
        with claims.lock(job):
            if holder := claims.holder(job):
                tracker.say(job, f"waiting for {holder}, which is running it")
            elif is_free:
                waiting.remove(job)
                if (state := job.state()) == "finished" or any(need in tracker.failed for need in job.needs):
                    tracker.end(job)
                    continue
                process = JobProcess(job, slot)
                claims.claim_for_process(job, process.child.pid, slot.visible_gpu)
                where = slot.device if slot.visible_gpu is None else f"GPU {slot.visible_gpu}"
                tracker.say(job, f"{'resumed' if state == 'interrupted' else 'started'} on {where}")
                return process
    return None
