"""Heat maps over their image: a row for each class, and one for the attention."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm

from nnunetv2_slender.drawing.figures import saved_figure
from nnunetv2_slender.drawing.overlay import in_rgb

if TYPE_CHECKING:
    from nnunetv2_slender.prediction.heatmaps import HeatMaps

_PANEL = 480
_DIRECTIONS = ("through the slices", "up and down", "left and right")


def save_heat_maps(maps: HeatMaps, title: str, path: Path, chosen_slice: int | None) -> None:
    """Unless a slice is chosen, each class is shown in the one that has most of it."""
    shape = maps.pixels.shape[:3]
    slice_axis = shape.index(1) if 1 in shape else 0
    axis_order = [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]
    depth, height, width = (shape[axis] for axis in axis_order)
    aspect = maps.spacing[axis_order[1]] / maps.spacing[axis_order[2]]
    directions = {"zyx"[axis]: text for axis, text in zip(axis_order, _DIRECTIONS, strict=True)}

    def get_slice(array: np.ndarray, index: int) -> np.ndarray:
        return np.moveaxis(array, slice_axis, 0)[index]

    rows = len(maps.masks) + bool(maps.attention)
    row_height = _PANEL * float(np.clip(aspect * height / width, 0.3, 1.5)) + 30
    with saved_figure(path, 3 * _PANEL + 120, rows * row_height + 30) as figure:
        figure.suptitle(title, fontsize=11)
        grid = figure.subplots(rows, 3, squeeze=False)
        for axes in grid.flat:
            axes.set_axis_off()

        def show(axes: Any, caption: str, z: int, heat: np.ndarray | None = None, **style: Any) -> Any:
            axes.set_title(caption)
            rgb_slice = in_rgb(get_slice(maps.pixels, z))
            if heat is None:
                return axes.imshow(rgb_slice, aspect=aspect)
            axes.imshow(rgb_slice.mean(axis=-1), cmap="gray", aspect=aspect)
            return axes.imshow(get_slice(heat, z), aspect=aspect, **style)

        for row, (name, mask) in zip(grid, maps.masks.items(), strict=False):
            amounts = (mask if mask.any() else maps.probabilities[name]).sum(axis=tuple(axis_order[1:]))
            z = int(amounts.argmax()) if chosen_slice is None else chosen_slice
            slice_suffix = f", slice {z}" * (depth > 1)
            show(row[0], f"{name}{slice_suffix}{'' if mask.any() else ' (predicted nowhere)'}", z)
            style = {"cmap": "inferno", "vmin": 0, "vmax": 1, "alpha": 0.7}
            show(row[1], "Probability", z, maps.probabilities[name], **style)
            shown = show(row[2], f"Grad-CAM at {maps.layer}", z, maps.grad_cams[name], **style)
            figure.colorbar(shown, ax=row[2], shrink=0.8)

        if maps.attention:
            even = 1 / len(maps.attention)  # White is no preference.
            deviations = [np.abs(get_slice(weights, z) - even) for weights in maps.attention.values()]
            reach = np.nanmax(deviations, initial=0.01)
            norm = TwoSlopeNorm(even, max(0, even - reach), min(1, even + reach))
            style = {"cmap": "coolwarm", "norm": norm, "alpha": 0.85}
            for axes, (axis, weights) in zip(
                grid[-1, -len(maps.attention) :], maps.attention.items(), strict=True
            ):
                shown = show(
                    axes, f"Attention along {axis}, {directions[axis]}{slice_suffix}", z, weights, **style
                )
            figure.colorbar(shown, ax=grid[-1, 2], shrink=0.8)
