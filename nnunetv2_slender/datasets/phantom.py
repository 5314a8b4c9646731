"""A synthetic CT angiogram of a kidney: a tumour, and artery and vein trees that thin to one voxel."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nnunetv2_slender.datasets.images import Geometry, Image
from nnunetv2_slender.datasets.writer import Case

# KiPA22's ids.
LABELS = {"background": 0, "vein": 1, "kidney": 2, "artery": 3, "tumour": 4}

# Hounsfield units + 1000, as KiPA22 stores them. Neighbouring tissues are about two noise levels apart.
_BRIGHTNESS = {"background": 980, "tumour": 1060, "kidney": 1140, "vein": 1220, "artery": 1380}
_NOISE = 30
_GENERATIONS = 4


def kidney_phantom(seed: int, size: int = 64) -> Case:
    """A cube of `size` voxels a side. Pose, shape, contrast and noise all follow from the seed."""
    rng = np.random.default_rng(seed)
    # In the kidney's frame the cube spans -1 to 1, the long axis comes first, and the hilum faces -x.
    pose = Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix()
    centre = (size - 1) / 2 + size * (rng.uniform(-0.03, 0.03, 3) + np.array([0, 0, 0.06]))
    points = (np.moveaxis(np.indices((size,) * 3), 0, -1) - centre) @ pose / (size / 2)
    lumps = ndimage.gaussian_filter(rng.normal(size=(size,) * 3), size / 12, mode="wrap")
    lumps /= lumps.std()

    def ellipsoid(middle: np.ndarray, radii: np.ndarray) -> np.ndarray:
        return np.linalg.norm((points - middle) / radii, axis=-1) < 1 + 0.03 * lumps

    label = np.zeros((size,) * 3, np.uint8)
    radii = np.array([0.78, 0.42, 0.5]) * rng.uniform(0.9, 1.05, 3)
    hilum = ellipsoid(np.array([0, 0, -0.42]), np.array([0.34, 0.26, 0.42]))
    label[ellipsoid(np.zeros(3), radii) & ~hilum] = LABELS["kidney"]
    outward = _unit(np.array([rng.uniform(-1, 1), rng.uniform(-0.6, 0.6), rng.uniform(0.5, 1)]))
    label[ellipsoid(0.85 * radii * outward, rng.uniform(0.2, 0.3, 3))] = LABELS["tumour"]
    for name, side, radius in (("vein", 0.11, 0.085), ("artery", -0.11, 0.065)):
        root = np.array([rng.uniform(-0.1, 0.1), side, -1.05])
        for start, end, thickness in _tree(rng, root, np.array([0.0, 0, 1]), 0.55, radius, _GENERATIONS):
            ends = (centre + pose @ point * size / 2 for point in (start, end))
            label[_tube(label.shape, *ends, radius=thickness * size / 2)] = LABELS[name]

    brightness = np.array([_BRIGHTNESS[name] for name in LABELS]) + rng.normal(0, 5, len(LABELS))
    # The blur is the partial volume effect, which dims the thinnest branches.
    image = ndimage.gaussian_filter(brightness[label], 0.5) + 8 * lumps + rng.normal(0, _NOISE, label.shape)
    geometry = Geometry((128 / size,) * 3)
    pixels = image.round().astype(np.uint16)
    return Case(f"kidney_{seed:02d}", Image(pixels[..., None], geometry), Image(label[..., None], geometry))


def _tree(
    rng: np.random.Generator,
    start: np.ndarray,
    heading: np.ndarray,
    length: float,
    radius: float,
    generations: int,
) -> list[tuple[np.ndarray, np.ndarray, float]]:
    """The start, end and radius of each branch of a tree that forks in two."""
    end = start + length * heading
    branches = [(start, end, radius)]
    if generations > 1:
        # Mostly along the kidney's long axis, as renal vessels fan out.
        sideways = _unit(np.cross(heading, [rng.normal(0, 0.4), 1, rng.normal(0, 0.4)]))
        for sign in (-1, 1):
            turned = _unit(heading + sign * rng.uniform(0.45, 0.8) * sideways)
            branches += _tree(rng, end, turned, rng.uniform(0.22, 0.32), 0.62 * radius, generations - 1)
    return branches


def _tube(shape: tuple[int, ...], start: np.ndarray, end: np.ndarray, *, radius: float) -> np.ndarray:
    """The voxels within `radius` of a segment, and always an unbroken line of them."""
    steps = int(np.abs(end - start).max()) + 2
    line = np.linspace(start, end, steps).round().astype(int)
    inside = np.zeros(shape, bool)
    inside[tuple(line[((line >= 0) & (line < shape)).all(axis=1)].T)] = True
    if radius < 1:
        return inside
    offsets = np.indices((2 * int(radius) + 1,) * 3) - int(radius)
    return ndimage.binary_dilation(inside, np.linalg.norm(offsets, axis=0) <= radius)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
