"""A mask's closed surface, in which thin things stay whole and keep their thickness."""

import numpy as np
from scipy import ndimage, sparse
from skimage.measure import marching_cubes

from nnunetv2_slender.guidance.meshes.model import vertex_normals

# Halfway between voxels that share only a corner, the interpolated mask is 1/4. A lower level joins them.
_JOINING_LEVEL = 0.2
_ROUNDS = 8


def count_triangles(mask: np.ndarray) -> int:
    """Nearly, and without making them: two for each bare side of a voxel."""
    return 2 * sum(int(np.count_nonzero(np.diff(mask, axis=axis))) for axis in range(3))


def mask_surface(mask: np.ndarray, smooth: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Vertices as indices into the mask, in the order of its axes, and outward faces."""
    [box] = ndimage.find_objects(mask.view(np.uint8))
    padded = np.pad(mask[box], 1)  # This closes what the volume's border cuts.
    crossings, faces, _, _ = marching_cubes(padded, _JOINING_LEVEL, gradient_direction="ascent")
    # The level has decided what is joined. The vertices belong on the voxels' sides.
    sides = (np.floor(crossings) + np.ceil(crossings)).astype(float) / 2
    vertices = _smoothed(sides, faces) if smooth else sides
    return vertices + [part.start - 1 for part in box], faces


def _smoothed(sides: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Average neighbours, and give back along the normals what that took from each neighbourhood."""
    mean = _neighbour_mean(faces, len(sides))
    # Marching cubes cuts corners, which halves a one-voxel vessel. Aiming beyond them makes up for it.
    aims = sides + (sides - mean @ sides)
    vertices = sides
    for _ in range(_ROUNDS):
        vertices = mean @ vertices
        normals = vertex_normals(vertices, faces)
        shrinkage = np.sum((aims - vertices) * normals, axis=1)
        for _ in range(_ROUNDS):
            shrinkage = mean @ shrinkage
        vertices = np.clip(vertices + shrinkage[:, None] * normals, sides - 0.5, sides + 0.5)
    return vertices


def _neighbour_mean(faces: np.ndarray, count: int) -> sparse.csr_array:
    """Moves each vertex halfway to the mean of its neighbours."""
    edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    shares = 0.5 / np.bincount(edges[0])[edges[0]]
    return sparse.csr_array((shares, edges), (count, count)) + sparse.identity(count) / 2
