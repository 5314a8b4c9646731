"""Classes in colour over their image."""

from collections.abc import Mapping, Sequence

import numpy as np
import PIL.Image

from nnunetv2_slender.colours import class_colours, is_translucent
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.drawing.views import arranged, projections, windowed
from nnunetv2_slender.metrics.masks import spatial_axes, squeezed

_OPACITY, _FAINT = 0.7, 0.35
_SIDES = (800, 2400)  # of a volume's picture


def overlay(
    image: Image, ids: np.ndarray, classes: Mapping[str, Sequence[int]], side: int | None = None
) -> PIL.Image.Image:
    """A picture keeps its size unless `side` is given. A volume is projected along each of its axes."""
    ids, colours = squeezed(ids), class_colours(classes)
    is_flat = ids.ndim == 2
    views = [in_rgb(view) for view in projections(image.pixels.reshape(*ids.shape, -1), is_flat)]
    masks = {name: projections(np.isin(ids, members), is_flat) for name, members in classes.items()}
    # The largest goes first, so that it hides no other.
    for name in sorted(masks, key=lambda name: -masks[name][0].sum()):
        opacity = _FAINT if is_translucent(name) and not is_flat else _OPACITY
        for view, mask in zip(views, masks[name], strict=True):
            view[mask] = (1 - opacity) * view[mask] + np.multiply(opacity, colours[name])
    if side is None and not image.is_volume:
        return PIL.Image.fromarray(views[0])
    spacing = image.geometry.spacing[::-1] if image.geometry else (1, 1, 1)
    extent = [image.size[axis] * spacing[axis] for axis in spatial_axes(image.size)]
    return arranged(views, extent, side or int(np.clip(2 * max(ids.shape), *_SIDES)))


def in_rgb(view: np.ndarray) -> np.ndarray:
    """A photograph stays as it is. Other images show their first three channels, or the first in grey."""
    if view.shape[-1] == 3 and view.dtype == np.uint8:
        return view.copy()
    shown = [(255 * windowed(view[..., c])).astype(np.uint8) for c in range(3 if view.shape[-1] > 2 else 1)]
    return np.dstack(shown * (3 // len(shown)))
