"""Landmarks: points of the model's surface, each with the picture of it when it was first seen.

They are always matched against that first picture, and never from frame to frame, so they do not drift.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from nnunetv2_slender.guidance.camera import Camera, Pose
from nnunetv2_slender.guidance.tracking import patches

LANDMARK = np.dtype(
    [
        ("point", float, 3),
        ("steps", float, (2, 3)),  # its patch's grid, along the surface
        ("template", np.float32, patches.SAMPLES),
        ("solver", np.float32, (2, patches.SAMPLES)),
        ("uncertainty", float),  # of the pose that placed it
        ("hits", int),  # frames in which it agreed with the pose
        ("misses", int),  # frames in a row in which it should have
    ],
    align=True,
)
_REACH = 10  # pixels from a new patch's centre to its edge
_STEP = _REACH / patches.RADIUS
_WANTED = 200  # over the part of the frame that the model fills
_LEAST_CONTRAST, _HARSH, _BLACK, _GLARE = 1.5, 18, 12, 245  # grey levels


@dataclass(frozen=True)
class View:
    """A grey frame whose pose is known, with the model's nearness (1 / depth) at each pixel."""

    grey: np.ndarray
    camera: Camera
    pose: Pose
    nearness: np.ndarray

    @cached_property
    def usable(self) -> np.ndarray:
        """Where a whole patch lies on the model, and clear of what moves with the camera.

        Highlights, the image's rim and text on it are blacker, whiter or harsher than tissue.
        """
        good = (self.nearness > 0) & (self.grey > _BLACK) & (self.grey < _GLARE)
        detail = cv2.absdiff(self.grey, cv2.blur(self.grey, (9, 9)))
        if good.any():
            good &= detail < max(_HARSH, 6 * np.median(detail[good]))
        return cv2.erode(good.view(np.uint8), np.ones((2 * _REACH + 5,) * 2, np.uint8), borderValue=0)

    def lift(self, pixels: np.ndarray) -> np.ndarray:
        """The model's points under usable pixels."""
        columns, rows = pixels.round().astype(int).T
        return self.pose.undo(self.camera.rays(pixels) / self.nearness[rows, columns, None])


def discover(view: View, taken: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    """New landmarks at corners of the texture, away from taken pixels, and farther from hidden ones."""
    free = view.usable.copy()
    spacing = max(6, round(0.75 * (np.count_nonzero(free) / _WANTED) ** 0.5))
    for pixel, hidden in zip(taken.round().astype(int).tolist(), is_hidden, strict=True):
        cv2.circle(free, pixel, round(1.5 * spacing) if hidden else spacing, 0, cv2.FILLED)
    x, y, width, height = cv2.boundingRect(free)
    box = np.s_[y : y + height, x : x + width]
    corners = (
        cv2.goodFeaturesToTrack(view.grey[box], _WANTED, 1e-4, spacing, mask=free[box], blockSize=7)
        if width
        else None
    )
    if corners is None:
        return np.empty(0, LANDMARK)
    centres = corners.reshape(-1, 2).astype(float) + np.array([x, y])

    found = np.zeros(len(centres), LANDMARK)
    found["point"] = view.lift(centres)
    ends = np.array([[view.lift(centres + _REACH * sign * axis) for axis in np.eye(2)] for sign in (1, -1)])
    found["steps"] = (ends[0] - ends[1]).transpose(1, 0, 2) / (2 * patches.RADIUS)
    found["template"], contrast = patches.cut(
        view.grey.astype(np.float32), centres, np.tile(_STEP * np.eye(2), (len(found), 1, 1))
    )
    found["solver"] = patches.solvers(found["template"])
    # Across an edge or round a vessel, a patch changes with the viewpoint as no flat one does.
    bend = np.linalg.norm(ends.mean(axis=0) - found["point"], axis=2).max(axis=0)
    is_flat = bend < 0.2 * patches.RADIUS * np.linalg.norm(found["steps"], axis=2).min(axis=1)
    return found[is_flat & (_facing(found, view.pose) > 0.5) & (contrast > _LEAST_CONTRAST)]


def predict(
    landmarks: np.ndarray, grey: np.ndarray, camera: Camera, pose: Pose
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices of those that this pose should show much as they were, their pixels, and their axes."""
    seen = pose.apply(landmarks["point"])
    centres, slopes = camera.project_with_slopes(seen)
    axes = landmarks["steps"] @ pose.rotation.T @ slopes.transpose(0, 2, 1)
    stretch = np.linalg.norm(axes, axis=2) / _STEP
    is_alike = ((stretch > 0.55) & (stretch < 2)).all(axis=1) & (_facing(landmarks, pose) > 0.35)
    [shown] = np.nonzero(is_alike & (seen[:, 2] > 0) & camera.contains(centres, _REACH))
    columns, rows = centres[shown].astype(int).T
    shown = shown[grey[rows, columns] > _BLACK]  # Beyond a round image's rim, none can be missed.
    return shown, centres[shown], axes[shown]


def _facing(landmarks: np.ndarray, pose: Pose) -> np.ndarray:
    """The cosine between the surface's normal and the way to the camera."""
    normals = np.cross(landmarks["steps"][:, 1], landmarks["steps"][:, 0])
    ways = pose.eye - landmarks["point"]
    return np.sum(normals * ways, axis=1) / np.linalg.norm(normals, axis=1) / np.linalg.norm(ways, axis=1)
