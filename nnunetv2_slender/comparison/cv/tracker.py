"""Telling the user how the jobs are doing: a line for each start, each tenth of a training and each end."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nnunetv2_slender.comparison.cv.jobs import Job, Training


@dataclass
class Tracker:
    jobs: Sequence[Job]
    show: Callable[[str], None]
    failed: list[Job] = field(default_factory=list)
    ended: list[Job] = field(default_factory=list)
    _last: dict[Job, object] = field(default_factory=dict)

    def say(self, job: Job, text: str, topic: object = None) -> None:
        """Unless the job's last line had the same topic."""
        if self._last.get(job) != (topic or text):
            self._last[job] = topic or text
            self.show(f"[{len(self.ended)}/{len(self.jobs)}] {job.name}: {text}")

    def watch(self, job: Job) -> None:
        if not isinstance(job, Training):
            return
        output = _last_output(job)
        epochs = job.fold.debug.get("num_epochs", "")
        if ": predicting " in output:
            self.say(job, "validating")
        elif epochs.isdecimal() and (found := re.findall(r": Epoch (\d+)", output)):
            epoch = int(found[-1])
            self.say(job, f"epoch {epoch + 1} of {epochs}", topic=("tenth", 10 * epoch // int(epochs)))

    def end(self, job: Job) -> None:
        """The files say whether it succeeded."""
        self.ended.append(job)
        if any(need in self.failed for need in job.needs):
            self.failed.append(job)
            self.say(job, "not run, because a fold failed")
        elif job.state() == "finished":
            if isinstance(job, Training) and (log := job.fold.log).is_undertrained:
                self.say(job, f"finished. WARNING: {log.describe_undertraining()}")
            else:
                self.say(job, "finished")
        else:
            self.failed.append(job)
            lines = [line.rstrip() for line in _last_output(job).splitlines() if line.strip()]
            self.say(job, "\n    ".join([f"FAILED. Its log is {job.log}", *lines[-8:]]))


def _last_output(job: Job) -> str:
    """The end of the log, since the job's latest start."""
    if not job.log.exists():
        return ""
    with job.log.open("rb") as log:
        log.seek(max(0, job.log.stat().st_size - 8000))
        return re.split(r"\$ nnUNet_.*\n", log.read().decode(errors="replace"))[-1]
