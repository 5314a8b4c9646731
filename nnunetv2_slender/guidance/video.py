"""Reading and writing video a frame at a time, in BGR."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from nnunetv2_slender.errors import SlenderError, format_list

CODECS = {".mp4": "mp4v", ".avi": "MJPG"}  # Every build of OpenCV has these.
SHORTEST_SIDE, LONGEST_SIDE = 64, 4096


class Video:
    """Its frames, once. Its length is what the file's header states, which may be wrong."""

    def __init__(self, path: Path):
        if not path.is_file():
            raise SlenderError(f"{path} is not a file. Give a video, such as an MP4.")
        self.path, self._capture = path, _open(path)
        width, height = (
            int(self._capture.get(key)) for key in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
        )
        if not self._capture.isOpened():
            raise SlenderError(f"Cannot read {path}. It is not a video, or it is damaged or cut short.")
        if min(width, height) < SHORTEST_SIDE or max(width, height) > LONGEST_SIDE:
            raise SlenderError(
                f"{path} is {width}x{height}. The limit is {SHORTEST_SIDE} to {LONGEST_SIDE} pixels a side."
            )
        self.size = width, height
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= 1000 else 25.0
        self.stated_length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def __iter__(self) -> Iterator[np.ndarray]:
        try:
            while (result := self._capture.read())[0]:
                yield result[1]
        finally:
            self._capture.release()

    def frame(self, index: int) -> np.ndarray:
        """By reading up to it, since seeking is not exact in every format."""
        count = 0
        for count, frame in enumerate(self, 1):
            if count > index:
                return frame
        raise SlenderError(f"{self.path} has {count} readable frames, so it has no frame {index}.")


def codec_of(path: Path) -> int:
    if path.suffix.lower() not in CODECS:
        raise SlenderError(f"The ending of {path} must be one of {format_list(CODECS)}.")
    return cv2.VideoWriter.fourcc(*CODECS[path.suffix.lower()])


@contextmanager
def recording(path: Path, size: tuple[int, int], rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds a frame."""
    writer = cv2.VideoWriter(str(path.absolute()), cv2.CAP_FFMPEG, codec_of(path), rate, size)
    count = 0

    def add(frame: np.ndarray) -> None:
        nonlocal count
        writer.write(frame)
        count += 1

    try:
        if not writer.isOpened():
            raise SlenderError(f"Cannot write a video in {path.parent}.")
        yield add
    finally:
        writer.release()
    if _open(path).get(cv2.CAP_PROP_FRAME_COUNT) != count:  # OpenCV raises nothing when a write fails.
        raise SlenderError(f"Could not write the whole video in {path.parent}. The disk may be full.")


def _open(path: Path) -> cv2.VideoCapture:
    return cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)  # A relative name could pass for a URL.
