"""The field of view of a fundus photograph, for sets that ship none."""

import numpy as np
from scipy import ndimage

from nnunetv2_slender.datasets.images import Image


def field_of_view(image: Image, surround: float) -> Image:
    """The lit disc: the largest area above `surround` times the brightest, with its holes filled."""
    # Red is the channel that stays bright out to the rim.
    red = ndimage.uniform_filter(image.pixels[..., 0].astype(np.float32), 5)
    areas, _ = ndimage.label(red > surround * red.max())
    disc = areas == np.bincount(areas.ravel(), minlength=2)[1:].argmax() + 1
    # A disc is convex, so it holds whatever lies between two of its pixels in a row.
    filled = np.maximum.accumulate(disc, axis=1) & np.maximum.accumulate(disc[:, ::-1], axis=1)[:, ::-1]
    return Image(filled.astype(np.uint8)[..., None])
