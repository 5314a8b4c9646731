"""A model whose triangles suit drawing: not more than are needed, and none of them long."""

from dataclasses import replace

import numpy as np
import trimesh

from nnunetv2_slender.guidance.meshes.model import Model, Surface

_ENOUGH_VERTICES = 4000
# As shares of the model's size.
_LARGEST_CELL = 0.03
_LONGEST_EDGE = 0.1


def for_drawing(model: Model) -> Model:
    return replace(model, surfaces=[_resampled(surface, model.size) for surface in model.surfaces])


def _resampled(surface: Surface, size: float) -> Surface:
    mesh = trimesh.Trimesh(surface.vertices, surface.faces, process=False)
    if len(surface.vertices) > 2 * _ENOUGH_VERTICES:
        return _clustered(surface, min(np.sqrt(mesh.area / _ENOUGH_VERTICES), _LARGEST_CELL * size))
    vertices, faces, *_ = trimesh.remesh.subdivide_to_size(mesh.vertices, mesh.faces, _LONGEST_EDGE * size)
    return replace(surface, vertices=np.asarray(vertices), faces=np.asarray(faces))


def _clustered(surface: Surface, cell: float) -> Surface:
    """Merge the vertices of each cell, but only those that face the same way, so that thin tubes stay."""
    cells = ((surface.vertices - surface.vertices.min(axis=0)) / cell).astype(np.int64)
    facing = np.column_stack([surface.normals, -surface.normals]).argmax(axis=1)
    keys = np.ravel_multi_index((*cells.T, facing), (*cells.max(axis=0) + 1, 6))
    _, cluster, counts = np.unique(keys, return_inverse=True, return_counts=True)
    vertices = np.column_stack([np.bincount(cluster, part) / counts for part in surface.vertices.T])
    faces = cluster[surface.faces]
    faces = faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]
    return replace(surface, vertices=vertices, faces=faces)
