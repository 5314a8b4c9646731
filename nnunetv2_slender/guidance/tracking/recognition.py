"""Guessing the pose with no recent one to go by, from ORB features of a few remembered views."""

from dataclasses import dataclass

import cv2
import numpy as np

from nnunetv2_slender.guidance import pnp
from nnunetv2_slender.guidance.camera import Camera, Pose
from nnunetv2_slender.guidance.tracking.landmarks import View

_MOST_VIEWS = 12
_NEW_VIEW = 0.25  # The camera has moved by this share of its distance.
_TOLERANCE = 5  # pixels


@dataclass(frozen=True)
class _Memory:
    eye: np.ndarray
    points: np.ndarray
    descriptors: np.ndarray


class Recogniser:
    def __init__(self, camera: Camera):
        self._camera = camera
        self._memories: list[_Memory] = []
        self._turn = 0

    def remember(self, view: View) -> None:
        """Keep the view, unless one like it is kept. The first is never forgotten."""
        eye = view.pose.eye
        for memory in self._memories:
            if np.linalg.norm(eye - memory.eye) < _NEW_VIEW * np.linalg.norm(
                eye - memory.points.mean(axis=0)
            ):
                return
        pixels, descriptors = _features(view.grey, 500, view.usable * 255)
        if len(pixels):
            points = view.lift(pixels)
            known = np.isfinite(points).all(axis=1)
            self._memories.append(_Memory(eye, points[known], descriptors[known]))
            if len(self._memories) > _MOST_VIEWS:
                del self._memories[1]

    def guess(self, grey: np.ndarray) -> Pose | None:
        """Each call tries the next view, so that a lost frame takes no longer than a tracked one."""
        pixels, descriptors = _features(grey, 1500)
        if not self._memories or len(pixels) < 2:
            return None
        memory = self._memories[self._turn % len(self._memories)]
        self._turn += 1
        matches = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(memory.descriptors, descriptors, k=2)
        clear = [best for best, second in matches if best.distance < 0.8 * second.distance]
        old, new = [match.queryIdx for match in clear], [match.trainIdx for match in clear]
        return pnp.consensus(self._camera, memory.points[old], pixels[new], _TOLERANCE)


def _features(grey: np.ndarray, count: int, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    orb = cv2.ORB.create(count, scaleFactor=1.3, nlevels=4, fastThreshold=5)  # Tissue has little contrast.
    keypoints, descriptors = orb.detectAndCompute(grey, mask)
    return np.array([keypoint.pt for keypoint in keypoints]), descriptors
