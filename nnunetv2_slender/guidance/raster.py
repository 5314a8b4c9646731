"""A depth-buffered rasteriser in NumPy, so that drawing needs no GPU and no display."""

import numpy as np


def rasterise(vertices: np.ndarray, faces: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Pictures of the vertices' values, from the nearest triangle at each pixel, and 0 where there is none.

    The rows of `vertices` are y, x, nearness (1 / depth, which is linear on the screen), and any more values.
    The result has one picture for nearness, and one for each of those.
    """
    width, height = size
    by_height = np.take_along_axis(faces, vertices[0][faces].argsort(axis=1), axis=1)
    top, middle, bottom = (vertices.take(corner, axis=1) for corner in by_height.T)
    # Each row of a triangle runs from its long edge to one of the two short ones, which meet in the middle.
    triangles, rows = _steps(top[0], bottom[0], height)
    long = _at(rows, triangles, top, _slopes(top, bottom))
    upper, lower = (_slopes(*ends).take(triangles, axis=1) for ends in ((top, middle), (middle, bottom)))
    corner = middle.take(triangles, axis=1)
    short = corner[1:] + (rows - corner[0]) * np.where(rows < corner[0], upper, lower)
    is_left = long[0] < short[0]
    left, right = np.where(is_left, long, short), np.where(is_left, short, long)
    runs, columns = _steps(left[0], right[0], width)
    values = _at(columns, runs, left, _slopes(left, right))
    pixels = (rows.astype(np.intp) * width).take(runs) + columns.astype(np.intp)

    pictures = np.zeros((len(values), height * width), np.float32)
    np.maximum.at(pictures[0], pixels, values[0])
    if len(values) > 1:
        nearest = np.flatnonzero(values[0] == pictures[0].take(pixels))
        for picture, own in zip(pictures[1:], values[1:], strict=True):
            picture[pixels.take(nearest)] = own.take(nearest)
    return pictures.reshape(-1, height, width)


def _steps(starts: np.ndarray, ends: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Each whole number that a segment passes, after that segment's index. Neighbours share none."""
    first, stop = (np.ceil(each).clip(0, limit).astype(np.intp) for each in (starts, ends))
    counts = stop - first
    segments = np.arange(len(counts)).repeat(counts)
    return segments, (np.arange(len(segments)) - (counts.cumsum() - stop).take(segments)).astype(np.float32)


def _slopes(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Of the other coordinates by the first."""
    return (ends[1:] - starts[1:]) / np.maximum(ends[0] - starts[0], 1e-12)


def _at(places: np.ndarray, segments: np.ndarray, starts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    own = starts.take(segments, axis=1)
    return own[1:] + (places - own[0]) * slopes.take(segments, axis=1)
