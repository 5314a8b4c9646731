"""The phantom's laparoscope: its lens, and the path of the hand that holds it."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from nnunetv2_slender.guidance.phantom.organ import Organ

RATE = 25
DISTORTION = (-0.28, 0.1, 0.001, -0.0015, 0.0)  # k1, k2, p1, p2, k3


@dataclass(frozen=True)
class Lens:
    size: tuple[int, int]

    @property
    def matrix(self) -> np.ndarray:
        width, height = self.size
        return np.array([[0.7 * width, 0, 0.507 * width], [0, 0.705 * width, 0.49 * height], [0, 0, 1]])

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """Brown and Conrady's model, inverted by iteration."""
        k1, k2, p1, p2, k3 = DISTORTION
        x, y = seen_x, seen_y = np.moveaxis((pixels - self.matrix[:2, 2]) / self.matrix.diagonal()[:2], -1, 0)
        for _ in range(30):
            r2 = x * x + y * y
            radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
            x, y = (
                (seen_x - 2 * p1 * x * y - p2 * (r2 + 2 * x * x)) / radial,
                (seen_y - 2 * p2 * x * y - p1 * (r2 + 2 * y * y)) / radial,
            )
        return np.stack([x, y, np.ones_like(x)], axis=-1)


class Hand:
    """It swings about the organ's front, rolls, comes and goes, lets its aim wander, and trembles."""

    # Three turns in radians, and three shifts in lengths of the organ.
    _SWING = np.array([0.25, 0.3, 0.2, 0.12, 0.07, 0.18])
    _DISTANCE = 1.25

    def __init__(self, organ: Organ, rng: np.random.Generator):
        self._centre, self._length = organ.centre, organ.length
        ahead = organ.axes[:, 1] / np.linalg.norm(organ.axes[:, 1])
        down = np.cross(ahead, organ.axes[:, 2])
        down /= np.linalg.norm(down)
        self._rest = np.array([np.cross(down, ahead), down, ahead])
        self._frequencies = rng.uniform([[0.05], [0.2], [2.0]], [[0.12], [0.4], [5.0]], (3, 6))  # Hz
        self._phases = rng.uniform(0, 2 * np.pi, (3, 6))

    def pose(self, frame: int) -> tuple[np.ndarray, np.ndarray]:
        """The rotation and translation from the patient's coordinates to the camera's."""
        waves = np.sin(2 * np.pi * self._frequencies * frame / RATE + self._phases)
        motion = self._SWING * (np.array([1, 0.2, 0.01]) @ waves)
        rotation = Rotation.from_rotvec(motion[:3]).as_matrix() @ self._rest
        return rotation, self._length * (
            motion[3:] + np.array([0, 0, self._DISTANCE])
        ) - rotation @ self._centre
