"""A case's errors, drawn over its image. A volume is projected along each of its axes."""

import io
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_rgb

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.leaderboard import Leaderboard
from nnunetv2_slender.comparison.scoring.cases import Case
from nnunetv2_slender.datasets.pairing import files_in
from nnunetv2_slender.datasets.reading import read_image
from nnunetv2_slender.drawing.views import arranged, projections, windowed
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.metrics.masks import spatial_axes, squeezed

COLOURS = {"found": "#ffffff", "missed": "#ff6a1f", "false": "#2fb4ff"}
_SIDE = 840


@dataclass(frozen=True)
class Backdrop:
    """A case's image in dim grey, in each view."""

    views: list[np.ndarray]

    @classmethod
    def of(cls, board: Leaderboard, name: str, case: Case) -> Backdrop:
        folder = board.dataset.existing("imagesTs" if board.question.test else "imagesTr", directories.RAW)
        pixels = np.zeros_like(case.reference)
        # The errors are worth showing even without it.
        if folder and (path := files_in(folder).get(f"{name}_0000")):
            try:
                image = read_image(path).in_colour()
                if image.size == pixels.shape:
                    pixels = image.pixels[..., image.pixels.shape[-1] // 2]  # green shows vessels best
            except SlenderError:
                pass
        pixels = squeezed(pixels)
        return cls([0.4 * windowed(view) for view in projections(pixels, pixels.ndim == 2)])


def error_picture(case: Case, prediction: np.ndarray, reference: np.ndarray, backdrop: Backdrop) -> bytes:
    """As WebP. Along a ray, the colours mix by their numbers of voxels, so a missed vessel shows in full."""
    prediction, reference = squeezed(prediction), squeezed(reference)
    kinds = [prediction & reference, reference > prediction, prediction > reference]
    extent = [case.spacing[a] * case.reference.shape[a] for a in spatial_axes(case.reference.shape)]
    views = []
    for axis, grey in enumerate(backdrop.views):
        counts = np.stack([k if k.ndim == 2 else k.sum(axis, dtype=np.int32) for k in kinds], axis=-1)
        total = counts.sum(axis=-1, keepdims=True)
        mixed = counts @ np.array([to_rgb(colour) for colour in COLOURS.values()]) / np.maximum(total, 1)
        view = np.where(total > 0, mixed, grey[..., None])
        views.append((255 * view).astype(np.uint8))
    arranged(views, extent, _SIDE).save(file := io.BytesIO(), "WEBP", quality=88, method=2)
    return file.getvalue()
