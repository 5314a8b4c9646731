"""`slender overlay`: from its files to a video and a table of poses."""

import csv
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunetv2_slender.guidance.calibration import read_camera
from nnunetv2_slender.guidance.meshes.files import read_model
from nnunetv2_slender.guidance.meshes.resampling import for_drawing
from nnunetv2_slender.guidance.outputs import staged
from nnunetv2_slender.guidance.painter import Painter, with_banner
from nnunetv2_slender.guidance.pairs import Pairs
from nnunetv2_slender.guidance.registration import Fix, register
from nnunetv2_slender.guidance.tracking.tracker import Tracker
from nnunetv2_slender.guidance.video import Video, recording

COLUMNS = "frame status rx ry rz tx ty tz reprojection_error points uncertainty"
DEFAULT_LIMIT = 0.05  # of the model's size
_BANNERS = {"waiting": "NOT REGISTERED YET", "lost": "TRACKING LOST"}


@dataclass
class Summary:
    """`losses` holds the first and last frame of each stretch in which tracking was lost."""

    frames: int = 0
    tracked: int = 0
    losses: list[list[int]] = field(default_factory=list)

    def add(self, status: str) -> None:
        if status == "lost" and self.losses and self.losses[-1][1] == self.frames - 1:
            self.losses[-1][1] = self.frames
        elif status == "lost":
            self.losses.append([self.frames, self.frames])
        self.tracked += status == "tracked"
        self.frames += 1


class Overlay:
    """Making one reads and checks every input, and registers the model."""

    def __init__(self, meshes: Sequence[Path], video: Path, camera: Path, clicks: Pairs, limit: float | None):
        self.video = Video(video)
        lens, self.notes = read_camera(camera, self.video.size)
        self.model = for_drawing(read_model(meshes))
        self.limit = DEFAULT_LIMIT * self.model.size if limit is None else limit
        self.first, roles, notes = register(self.model, lens, clicks, self.limit)
        self.notes += notes
        self.start = clicks.frame
        self._tracker = Tracker(roles, lens, Video(video).frame(self.start), self.first, self.limit)
        self._painter = Painter(roles.drawn, lens)

    def write(self, video: Path, poses: Path, ticks: Iterable[object] = ()) -> Summary:
        """`ticks` is advanced once a frame, for a progress bar."""
        summary, ticks = Summary(), iter(ticks)
        with (
            staged(video, poses) as (partial_video, partial_poses),
            partial_poses.open("w", newline="") as file,
            recording(partial_video, self.video.size, self.video.rate) as record,
            ThreadPoolExecutor(1) as painting,
            ThreadPoolExecutor(1) as encoding,
        ):
            table = csv.DictWriter(file, COLUMNS.split())
            table.writeheader()
            pending: deque[Future[None]] = deque()
            for frame, status, fix in self._follow():
                # One frame is encoded, the next drawn and a third tracked, and no more are held.
                if len(pending) == 2:
                    pending.popleft().result()
                drawing = painting.submit(self._drawn, frame, status, fix)
                pending.append(encoding.submit(lambda own: record(own.result()), drawing))
                cells = [summary.frames, status, *(_figures(fix) if fix else ())]
                table.writerow(dict(zip(table.fieldnames, cells, strict=False)))
                summary.add(status)
                next(ticks, None)
            for last in pending:
                last.result()
        return summary

    def _follow(self) -> Iterator[tuple[np.ndarray, str, Fix | None]]:
        frames = iter(self.video)
        for frame in itertools.islice(frames, self.start):
            yield frame, "waiting", None
        yield next(frames), "tracked", self.first
        for frame in frames:
            fix = self._tracker.follow(frame)
            yield frame, "tracked" if fix else "lost", fix

    def _drawn(self, frame: np.ndarray, status: str, fix: Fix | None) -> np.ndarray:
        return self._painter.paint(frame, fix.pose) if fix else with_banner(frame, _BANNERS[status])


def _figures(fix: Fix) -> list[object]:
    pose = (f"{value:.9g}" for value in (*fix.pose.rvec, *fix.pose.translation))
    return [*pose, f"{fix.error:.3f}", fix.points, f"{fix.uncertainty:.3g}"]
