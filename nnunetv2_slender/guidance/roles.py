"""What the pairs tell of each surface. A scan's organs need not all be in their places in the video."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from nnunetv2_slender.guidance.camera import Camera, Pose
from nnunetv2_slender.guidance.canvas import Canvas
from nnunetv2_slender.guidance.meshes.model import Model, Surface

# As shares of the model's size.
OFF_THE_SURFACE = 0.08
_TOUCHING = 0.02
# A surface hides a point only if it hides all of these around it: a vessel may graze the line of sight.
_AROUND = 0.05 * np.array([(x, y, 0) for x in (-1, 0, 1) for y in (-1, 0, 1)])


@dataclass(frozen=True)
class Roles:
    """The pairs lie on `organ`. What is `absent` would hide one of them. Of `neighbours` they say nothing."""

    organ: Model
    neighbours: list[Surface]
    absent: list[Surface]
    size: float

    @classmethod
    def of(cls, model: Model, camera: Camera, pose: Pose, points: np.ndarray) -> Roles:
        organ, canvas = _carriers(model, points), Canvas(camera)
        surroundings = pose.apply(points)[:, None] + model.size * _AROUND
        neighbours: list[Surface] = []
        absent: list[Surface] = []
        for index, surface in enumerate(model.surfaces):
            if index not in organ:
                nearness = canvas.nearness(replace(model, surfaces=[surface]), pose)
                hidden = [_lie_behind(nearness, camera, seen, model.size).all() for seen in surroundings]
                (absent if any(hidden) else neighbours).append(surface)
        own = replace(model, surfaces=[model.surfaces[index] for index in organ])
        return cls(own, neighbours, absent, model.size)

    @property
    def drawn(self) -> Model:
        """Whatever their names, the organ and what is absent do not hide the rest."""
        main, *others = self.organ.surfaces
        if not any(surface.is_translucent for surface in others):  # Otherwise the main one may be a tumour.
            main = replace(main, is_translucent=True)
        absent = [replace(surface, is_translucent=True) for surface in self.absent]
        return replace(self.organ, surfaces=[main, *others, *self.neighbours, *absent])

    def nearness(self, canvas: Canvas, pose: Pose) -> np.ndarray:
        """The organ's 1 / depth at each pixel. It is 0 where the video may show a neighbour instead."""
        own = canvas.nearness(self.organ, pose)
        if self.neighbours:
            theirs = canvas.nearness(replace(self.organ, surfaces=self.neighbours), pose)
            own[theirs * (1 - _TOUCHING * self.size * own) > own] = 0
        return own

    def on_the_far_side(self, camera: Camera, pose: Pose, points: np.ndarray) -> np.ndarray:
        return _lie_behind(Canvas(camera).nearness(self.organ, pose), camera, pose.apply(points), self.size)


def _carriers(model: Model, points: np.ndarray) -> list[int]:
    """Few surfaces that carry all points, by how many they carry. Where two touch, either will do."""
    distances = np.array([KDTree(surface.vertices).query(points)[0] for surface in model.surfaces])
    carries = distances <= distances.min(axis=0) + _TOUCHING * model.size
    chosen = []
    while carries.any():
        chosen.append(best := int(carries.sum(axis=1).argmax()))
        carries = carries[:, ~carries[best]]
    return chosen


def _lie_behind(nearness: np.ndarray, camera: Camera, seen: np.ndarray, size: float) -> np.ndarray:
    """`seen` are points in the camera's coordinates."""
    columns, rows = camera.project(seen).round().astype(int).clip(0, np.subtract(camera.size, 1)).T
    return (seen[:, 2] - OFF_THE_SURFACE * size) * nearness[rows, columns] > 1
