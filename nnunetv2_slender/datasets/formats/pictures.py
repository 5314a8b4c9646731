"""PNG, JPEG, GIF, BMP and PPM, through Pillow."""

import gzip
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import SimpleITK as sitk

from nnunetv2_slender.datasets.formats.limits import MAX_PIXELS, check_size
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.errors import SlenderError


def read_picture(path: Path) -> Image:
    # Packed files are read from memory, since Pillow would take their size on the disk for the picture's.
    file: Any
    with (
        gzip.open(io.BytesIO(path.read_bytes())) if path.suffix.lower() == ".gz" else path.open("rb") as file
    ):
        stored = _opened(file)
        if stored.format in ("GIF", "PNG") and getattr(stored, "n_frames", 1) > 1:
            raise SlenderError("it is an animation. Save a stack as TIFF")
        if _would_be_rescaled(stored):
            if stored.format != "PNG":
                raise SlenderError(
                    "its values do not run to 255, or in grey to 65535. Save it as PNG or TIFF"
                )
            return Image(without_alpha(sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="PNGImageIO"))))
        picture = PIL.ImageOps.exif_transpose(stored) or stored
        if picture.mode in ("CMYK", "YCbCr"):
            picture = picture.convert("RGB")
        palette = None
        if picture.mode == "P":
            palette = np.resize(np.array(picture.getpalette(), np.uint8), (256, 3))
        return Image(without_alpha(np.atleast_3d(np.asarray(picture))), palette=palette)


def without_alpha(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[-1] not in (2, 4):
        return pixels
    if pixels[..., -1].min() != pixels[..., -1].max():
        raise SlenderError("its alpha channel varies, so dropping it would lose something. Flatten it")
    return pixels[..., :-1]


def _opened(file: Any) -> PIL.Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)  # from half our limit
            stored = PIL.Image.open(file)
    except PIL.Image.DecompressionBombError:
        raise SlenderError(f"it is past the limit of {MAX_PIXELS:,} pixels. Cut it into tiles") from None
    check_size(stored.size)
    return stored


def _would_be_rescaled(stored: Any) -> bool:
    """Pillow does that silently, and only its decoder's arguments tell."""
    decoder, _, _, arguments = stored.tile[0]
    maximum = arguments[-1] if decoder.startswith("ppm") and isinstance(arguments, tuple) else 255
    is_deep = maximum > 255 or ";16B" in str(arguments)
    return maximum not in (255, 65535) or (is_deep and stored.mode in ("RGB", "RGBA"))
