"""What is drawn on a frame: the model, or the reason why it is not."""

import cv2
import numpy as np

from nnunetv2_slender.guidance.camera import Camera, Pose
from nnunetv2_slender.guidance.canvas import Canvas
from nnunetv2_slender.guidance.meshes.model import Model, Surface

_SHADES = 64


class Painter:
    """Each pixel gets a number in a palette, from its surface, its slant, and whether it is buried."""

    def __init__(self, model: Model, camera: Camera):
        self._model, self._canvas = model, Canvas(camera)
        surfaces = model.surfaces
        self._normals = np.concatenate([surface.normals for surface in surfaces])
        owners = np.arange(len(surfaces)).repeat([len(surface.vertices) for surface in surfaces])
        self._first_shade = 1 + _SHADES * owners
        of_faces = owners[model.faces[:, 0]]
        is_glass = np.array([surface.is_translucent for surface in surfaces])[of_faces]
        self._layers = model.faces[~is_glass], model.faces[is_glass]
        shades = [_shades(surface, buried) for buried in (False, True) for surface in surfaces]
        self._palette = (
            np.concatenate([np.zeros((1, 4)), *shades]).round().astype(np.uint8).view(np.uint32).ravel()
        )

    def paint(self, frame: np.ndarray, pose: Pose) -> np.ndarray:
        points = pose.apply(self._model.vertices)
        along = np.einsum("ij,ij->i", self._normals @ pose.rotation.T, points)
        facing = -along / np.sqrt(np.einsum("ij,ij->i", points, points))
        shades = self._first_shade + 0.5 + (_SHADES - 1) * facing.clip(0, 1)
        (solid_nearness, solid), (glass_nearness, glass) = (
            self._canvas.draw(points, faces, shades) for faces in self._layers
        )
        solid += (glass_nearness > solid_nearness) * np.float32(_SHADES * len(self._model.surfaces))
        np.copyto(glass, solid, where=solid_nearness > 0)
        box, colours = self._canvas.box(glass > 0), self._palette.take(glass.astype(np.intp), mode="clip")
        layer = self._canvas.to_frame(colours[..., None].view(np.uint8), box)
        kept = cv2.cvtColor(cv2.bitwise_not(cv2.extractChannel(layer, 3)), cv2.COLOR_GRAY2BGR)
        behind, painted = cv2.multiply(frame[box], kept, scale=1 / 255), frame.copy()
        painted[box] = cv2.add(behind, cv2.cvtColor(layer, cv2.COLOR_BGRA2BGR))
        return painted


def _shades(surface: Surface, buried: bool) -> np.ndarray:
    """Premultiplied BGRA, from edge-on to face-on. A translucent rim is denser, to be checked by eye."""
    facing = np.linspace(0, 1, _SHADES)[:, None]
    if surface.is_translucent:
        light, opacity = np.ones_like(facing), 0.15 + 0.65 * (1 - facing) ** 3
    else:
        light, opacity = 0.45 + 0.55 * facing, np.full_like(facing, 0.5 if buried else 0.8)
    return opacity * np.hstack([light * surface.colour[::-1], np.full_like(facing, 255)])


def with_banner(frame: np.ndarray, text: str) -> np.ndarray:
    scale = frame.shape[1] / 1280
    height = round(56 * scale)
    marked = frame.copy()
    marked[:height] = (20, 20, 150)
    corner = height // 3, round(0.72 * height)
    cv2.putText(marked, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 1.1 * scale, (255,) * 3, 2, cv2.LINE_AA)
    return marked
