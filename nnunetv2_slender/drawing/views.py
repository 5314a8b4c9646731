"""Showing a picture as it is, and a volume as three projections in their true proportions."""

from collections.abc import Sequence

import numpy as np
import PIL.Image

_GAP = 8


def projections(array: np.ndarray, is_flat: bool) -> list[np.ndarray]:
    """The brightest voxel along each axis."""
    return [array] if is_flat else [array.max(axis) for axis in range(3)]


def windowed(view: np.ndarray) -> np.ndarray:
    """From 0 to 1. A few outliers must not make all else dark."""
    view = np.nan_to_num(view.astype(np.float32))
    low, high = np.percentile(view, [1, 99.5])
    return np.clip((view - low) / ((high - low) or np.ptp(view) or 1), 0, 1)


def arranged(views: Sequence[np.ndarray], extent: Sequence[float], side: int) -> PIL.Image.Image:
    """One picture of RGB views. `extent` is the image's length on each axis."""
    is_flat = len(views) == 1
    is_slab = not is_flat and extent[0] < max(extent) / 3
    longest = side if is_flat or is_slab else side // 2
    sizes = np.maximum(1, np.round(np.divide(extent, max(extent)) * longest)).astype(int)
    scaled = []
    for axis, pixels in enumerate(views):
        view = PIL.Image.fromarray(pixels)
        height, width = sizes if is_flat else np.delete(sizes, axis)
        # Averaging keeps one-pixel vessels when shrinking, and whole pixels stay honest when growing.
        resampling = PIL.Image.Resampling.BOX if width < view.width else PIL.Image.Resampling.NEAREST
        view = view.resize((int(width), int(height)), resampling)
        # Seen from the side, slices run upwards.
        scaled.append(view.transpose(PIL.Image.Transpose.FLIP_TOP_BOTTOM) if axis else view)
    return _sheet(scaled, is_slab)


def _sheet(views: list[PIL.Image.Image], is_slab: bool) -> PIL.Image.Image:
    """In a row, or for a slab with its two edges unfolded below and beside it."""
    if is_slab:
        views[2] = views[2].transpose(PIL.Image.Transpose.TRANSPOSE)
        corners = [(0, 0), (0, views[0].height + _GAP), (views[0].width + _GAP, 0)]
    else:
        height = max(view.height for view in views)
        corners = [
            (sum(v.width + _GAP for v in views[:i]), (height - view.height) // 2)
            for i, view in enumerate(views)
        ]
    width, height = np.max(
        [np.add(corner, view.size) for corner, view in zip(corners, views, strict=True)], axis=0
    )
    sheet = PIL.Image.new("RGB", (int(width), int(height)))
    for corner, view in zip(corners, views, strict=True):
        sheet.paste(view, corner)
    return sheet
