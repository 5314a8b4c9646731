"""Reading a label file as one channel of values, however its program stored them."""

from pathlib import Path

import numpy as np

from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.reading import JPEG_ENDINGS, ending, read_image
from nnunetv2_slender.errors import SlenderError

# Values up to this are taken for class ids, and larger ones for grey levels.
LARGEST_USUAL_ID = 32


def read_mask(path: Path) -> Image:
    """The values of a label with hard edges. It keeps its palette if they are the palette's numbers."""
    _refuse_jpeg(path, "Give, say, --threshold 127")
    return _one_channel(path, as_grey=False)


def read_thresholded(path: Path, threshold: float) -> Image:
    """1 where the label's values exceed the threshold."""
    on_grey_levels = threshold > LARGEST_USUAL_ID
    image = _one_channel(path, as_grey=on_grey_levels)
    top = image.pixels.max()
    if on_grey_levels and 0 < top <= 1 and not np.isin(image.pixels, (0, 1)).all():
        raise SlenderError(f"{path} runs from 0 to 1, which --threshold {threshold:g} would empty.")
    if on_grey_levels and 0 < top <= threshold and np.isin(image.pixels, (0, top)).all():
        if top != 1:
            raise SlenderError(f"{path} has only 0 and {top}, which --threshold {threshold:g} would empty.")
        threshold = 0  # a mask of 0 and 1 among grey ones
    return Image((image.pixels > threshold).astype(np.uint8), image.geometry)


def read_colours(path: Path) -> Image:
    """Each pixel's colour as one number, 0xRRGGBB."""
    _refuse_jpeg(path, "Save it as PNG")
    image = read_image(path).in_colour()
    if image.pixels.dtype != np.uint8 or image.channels not in (1, 3):
        raise SlenderError(f"{path} is not in 8-bit colour, so --colours does not apply. Use --labels.")
    red, green, blue = (image.pixels[..., [c % image.channels]].astype(np.uint32) for c in range(3))
    return Image(red << 16 | green << 8 | blue, image.geometry)


def _refuse_jpeg(path: Path, remedy: str) -> None:
    if ending(path) in JPEG_ENDINGS:
        raise SlenderError(f"{path} is a JPEG, which blurs labels. {remedy}.")


def read_fov(path: Path) -> Image:
    """1 inside the field of view: the brighter half of the file's range."""
    image = _one_channel(path, as_grey=True)
    return Image((image.pixels > image.pixels.max() / 2).astype(np.uint8), image.geometry)


def _one_channel(path: Path, as_grey: bool) -> Image:
    image = read_image(path)
    if image.palette is not None:
        used = np.unique(image.pixels)
        colours = image.palette[used]
        black = ~colours.any(axis=1)
        grey = not np.ptp(colours, axis=1).any()
        # Programs that make their own palette order it as they like, and may give white the number 0.
        arbitrary = (black.any() and not black[used == 0].any()) or (grey and colours[used == 0].any())
        if not (as_grey or arbitrary):
            return image
        image = image.in_colour()
    if ending(path) in JPEG_ENDINGS:  # Its colours are too blurred to tell classes.
        return Image(image.pixels.max(axis=-1, keepdims=True))
    pixels = image.pixels[..., :1]
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise SlenderError(f"{path} holds NaN or infinite values.")
    if not (image.pixels[..., 1:] == pixels).all():
        if image.channels != 3:
            raise SlenderError(
                f"{path} is {image.kind}, but a mask has one. If they are slices, save them so."
            )
        raise SlenderError(
            f"{path} is colour-coded. Save it with one grey value for each class, or give slender convert "
            "a table of the colours with --colours."
        )
    return Image(pixels, image.geometry)
