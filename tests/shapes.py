"""Masks whose properties are known."""

import numpy as np
from scipy import ndimage


def _offsets(shape):
    return [axis - (size - 1) / 2 for axis, size in zip(np.indices(shape, sparse=True), shape, strict=True)]


def ball(shape, radius):
    return sum(offset**2 for offset in _offsets(shape)) <= radius**2


def shell():
    return ball((24,) * 3, 9) & ~ball((24,) * 3, 6)


def torus():
    z, y, x = _offsets((24,) * 3)
    return (np.hypot(y, x) - 7) ** 2 + z**2 <= 2.5**2


def roughened(mask, seed=0):
    """Like a prediction of it: the walls move, and the thinnest branches break."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(mask.shape, np.float32), 2)
    blurred = ndimage.gaussian_filter(mask.astype(np.float32), 0.8)
    return blurred + 0.12 * noise / noise.std() * ndimage.binary_dilation(mask) > 0.52
