"""Named, coloured surfaces in patient coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_TRIANGLES = 10_000_000


@dataclass(frozen=True)
class Surface:
    """Seen from outside, the corners of each face run anticlockwise."""

    name: str
    vertices: np.ndarray
    faces: np.ndarray
    colour: tuple[int, int, int]
    is_translucent: bool

    @property
    def volume(self) -> float:
        a, b, c = (self.vertices - self.vertices.mean(axis=0))[self.faces.T]
        return float(np.sum(a * np.cross(b, c)) / 6)

    @cached_property
    def normals(self) -> np.ndarray:
        return vertex_normals(self.vertices, self.faces)


@dataclass(frozen=True)
class Model:
    surfaces: list[Surface]
    unit: str

    @cached_property
    def vertices(self) -> np.ndarray:
        return np.concatenate([surface.vertices for surface in self.surfaces])

    @cached_property
    def faces(self) -> np.ndarray:
        """Of all surfaces, as indices into `vertices`."""
        starts = np.cumsum([0, *(len(surface.vertices) for surface in self.surfaces)])
        return np.concatenate([s.faces + start for s, start in zip(self.surfaces, starts, strict=False)])

    @cached_property
    def size(self) -> float:
        """Twice the vertices' RMS distance from their centre. A stray speck hardly changes that."""
        return float(2 * np.sqrt(self.vertices.var(axis=0).sum()))

    @cached_property
    def probes(self) -> np.ndarray:
        """A few vertices from all over, at which poses are compared."""
        return self.vertices[np.linspace(0, len(self.vertices) - 1, 100).astype(int)]


def vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    a, b, c = vertices[faces.T]
    areas = np.cross(b - a, c - a)
    sums = [np.bincount(faces.ravel(), part.repeat(3), len(vertices)) for part in areas.T]
    return np.transpose(sums / np.maximum(np.linalg.norm(sums, axis=0), 1e-30))
