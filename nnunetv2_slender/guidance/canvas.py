"""Drawing a model as the camera sees it: first as a pinhole would, then warped by the lens's distortion."""

import cv2
import numpy as np

from nnunetv2_slender.guidance.camera import Camera, Pose
from nnunetv2_slender.guidance.meshes.model import Model
from nnunetv2_slender.guidance.raster import rasterise

_WIDEST = 2.5  # the tangent of 68 degrees, past which a pinhole's picture grows without bounds
_GRID = 4  # Distortion is smooth, so it is inverted only every few pixels.

type Box = tuple[slice, slice]


class Canvas:
    """A pinhole's picture that covers the frame. From 720 rows on, it has half the frame's resolution."""

    def __init__(self, camera: Camera):
        coarse = camera.resized((-(-camera.size[0] // _GRID), -(-camera.size[1] // _GRID)))
        pixels = np.stack(np.meshgrid(*map(np.arange, coarse.size)), axis=-1)
        rays = coarse.rays(pixels.reshape(-1, 2))[:, :2]
        rays[np.abs(rays).max(axis=1) > _WIDEST] = np.nan
        self._focal = camera.matrix.diagonal()[:2] * np.clip(360 / min(camera.size), 0.5, 1)
        self._centre = 1 - np.nanmin(rays, axis=0) * self._focal
        places = (rays * self._focal + self._centre).astype(np.float32)
        width, height = np.nanmax(places, axis=0).astype(int) + 2
        self._size = int(width), int(height)
        self._places = np.nan_to_num(cv2.resize(places.reshape(pixels.shape), camera.size), nan=-9)

    def draw(self, points: np.ndarray, faces: np.ndarray, *values: np.ndarray) -> np.ndarray:
        """Pictures of nearness and of the values, for vertices in the camera's coordinates."""
        x, y, z = points.T
        nearness = 1 / np.where(z > 1e-3 * np.abs(z).max(), z, np.nan)
        columns = x * nearness * self._focal[0] + self._centre[0]
        rows = y * nearness * self._focal[1] + self._centre[1]
        vertices = np.array([rows, columns, nearness, *values], np.float32)
        (ya, yb, yc), (xa, xb, xc) = vertices[:2].take(faces.T, axis=1)
        # NaN, from behind the camera, compares as facing away.
        faces_us = (xb - xa) * (yc - ya) < (xc - xa) * (yb - ya)
        return rasterise(vertices, faces.compress(faces_us, axis=0), self._size)

    def box(self, drawn: np.ndarray) -> Box:
        """The part of the frame that holds all of a mask on the canvas."""
        x, y, width, height = cv2.boundingRect(drawn.view(np.uint8))
        lowest, highest = (x - _GRID, y - _GRID), (x + width + _GRID, y + height + _GRID)
        inside = cv2.inRange(
            self._places[::_GRID, ::_GRID], np.array(lowest, float), np.array(highest, float)
        )
        x, y, width, height = (_GRID * n for n in cv2.boundingRect(inside))
        return slice(max(0, y - _GRID), y + height + _GRID), slice(max(0, x - _GRID), x + width + _GRID)

    def to_frame(self, picture: np.ndarray, box: Box = (slice(None), slice(None))) -> np.ndarray:
        return cv2.remap(picture, self._places[box], None, cv2.INTER_LINEAR)

    def nearness(self, model: Model, pose: Pose) -> np.ndarray:
        """1 / depth of the model at each pixel of the frame, and 0 beside it."""
        return self.to_frame(self.draw(pose.apply(model.vertices), model.faces)[0])
