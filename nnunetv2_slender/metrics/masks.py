"""What the metrics share: how an array is taken as a mask."""

import numpy as np
from numpy.typing import ArrayLike


def as_masks(*arrays: ArrayLike) -> list[np.ndarray]:
    masks = [np.asarray(array, dtype=bool) for array in arrays]
    if len({mask.shape for mask in masks}) > 1:
        raise ValueError(f"The masks differ in shape: {' and '.join(str(mask.shape) for mask in masks)}")
    return masks


def spatial_axes(shape: tuple[int, ...]) -> list[int]:
    """The two or three axes that count. nnU-Net holds a picture as ``(1, H, W)``, which is no thin volume."""
    axes = list(range(len(shape)))
    for axis in axes.copy():
        if shape[axis] == 1 and len(axes) > 2:
            axes.remove(axis)
    if len(axes) not in (2, 3):
        raise ValueError(f"A mask must be 2D or 3D, but its shape is {shape}")
    return axes


def squeezed(mask: np.ndarray) -> np.ndarray:
    return mask.reshape([mask.shape[axis] for axis in spatial_axes(mask.shape)])


def bounding_box(*masks: np.ndarray) -> tuple[slice, ...]:
    """The smallest box that holds all their foreground."""
    box: list[slice] = []
    for axis in range(masks[0].ndim):
        others = tuple(other for other in range(masks[0].ndim) if other != axis)
        used = np.flatnonzero(np.any([mask[tuple(box)].any(axis=others) for mask in masks], axis=0))
        box.append(slice(used[0], used[-1] + 1) if len(used) else slice(0, 0))
    return tuple(box)


def along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    """The index that slices one axis."""
    return (slice(None),) * axis + (slice(start, stop),)
