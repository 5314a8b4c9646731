"""OpenCV's camera model, and where the model lies before the camera."""

from dataclasses import dataclass

import cv2
import numpy as np

_UNDISTORTION = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-3)


@dataclass(frozen=True)
class Pose:
    """From the patient's coordinates to the camera's, in which x is right, y down and z ahead."""

    rotation: np.ndarray
    translation: np.ndarray

    @classmethod
    def of(cls, rvec: np.ndarray, tvec: np.ndarray) -> Pose:
        return cls(cv2.Rodrigues(np.asarray(rvec, float))[0], np.ravel(tvec))

    @property
    def rvec(self) -> np.ndarray:
        return cv2.Rodrigues(self.rotation)[0].ravel()

    @property
    def eye(self) -> np.ndarray:
        """The camera's place in the patient's coordinates."""
        return -self.translation @ self.rotation

    def apply(self, points: np.ndarray) -> np.ndarray:
        return points @ self.rotation.T + self.translation

    def undo(self, points: np.ndarray) -> np.ndarray:
        return (points - self.translation) @ self.rotation

    def about(self, origin: np.ndarray) -> Pose:
        """The same pose, for points that are measured from `origin`."""
        return Pose(self.rotation, self.apply(origin))

    def distance(self, other: Pose, points: np.ndarray) -> float:
        """How far apart the two put the points, as an RMS."""
        return rms(self.apply(points) - other.apply(points))


@dataclass(frozen=True)
class Camera:
    """Pixels are (column, row), and (0, 0) is the middle of the top left one. `size` is (width, height)."""

    matrix: np.ndarray
    distortion: np.ndarray
    size: tuple[int, int]

    def project(self, points: np.ndarray) -> np.ndarray:
        """The pixels of points in the camera's coordinates."""
        return self.project_with_slopes(points)[0]

    def project_with_slopes(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also each pixel's derivative by its point, ``(points, 2, 3)``."""
        if not len(points):
            return np.empty((0, 2)), np.empty((0, 2, 3))
        pixels, jacobian = cv2.projectPoints(points, np.zeros(3), np.zeros(3), self.matrix, self.distortion)
        return pixels.reshape(-1, 2), jacobian[:, 3:6].reshape(-1, 2, 3)

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """What each pixel sees at depth 1. NaN where the distortion has no inverse, as in some corners."""
        if not len(pixels):
            return np.empty((0, 3))
        ideal = cv2.undistortImagePoints(
            np.array(pixels, float)[:, None], self.matrix, self.distortion, None, _UNDISTORTION
        )
        flat = (ideal.reshape(-1, 2) - self.matrix[:2, 2]) / self.matrix.diagonal()[:2]
        rays = np.column_stack([flat, np.ones(len(pixels))])
        rays[~(np.abs(self.project(rays) - pixels).max(axis=1) < 0.1)] = np.nan
        return rays

    def contains(self, pixels: np.ndarray, margin: float = 0) -> np.ndarray:
        inside = (pixels >= margin - 0.5) & (pixels <= np.subtract(self.size, margin + 0.5))
        return inside[:, 0] & inside[:, 1]

    def resized(self, size: tuple[int, int]) -> Camera:
        x, y = np.divide(size, self.size)
        scaling = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
        return Camera(scaling @ self.matrix, self.distortion, size)


def rms(vectors: np.ndarray) -> float:
    return float(np.sqrt(np.sum(vectors**2) / len(vectors)))
