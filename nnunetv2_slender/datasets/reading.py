"""Reading image files with their pixel values intact, or not at all."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunetv2_slender.datasets.formats.dicom import is_dicom, read_dicom
from nnunetv2_slender.datasets.formats.medical import read_medical
from nnunetv2_slender.datasets.formats.pictures import read_picture
from nnunetv2_slender.datasets.formats.tiff import read_tiff
from nnunetv2_slender.datasets.images import Image, check_aligned
from nnunetv2_slender.datasets.orientation import reorient_like
from nnunetv2_slender.errors import SlenderError, format_list

JPEG_ENDINGS = (".jpg", ".jpeg")
_PICTURE_ENDINGS = (*JPEG_ENDINGS, ".png", ".gif", ".bmp", ".ppm", ".pgm", ".ppm.gz", ".pgm.gz")
TIFF_ENDINGS = (".tif", ".tiff")
NIFTI_ENDINGS = (".nii", ".nii.gz")
MEDICAL_ENDINGS = (*NIFTI_ENDINGS, ".nrrd", ".mha")
ENDINGS = (*_PICTURE_ENDINGS, *TIFF_ENDINGS, *MEDICAL_ENDINGS)


def ending(path: Path) -> str:
    """The file's ending in lower case, or "" if it is not one that we read."""
    return next((known for known in ENDINGS if path.name.lower().endswith(known)), "")


def stem(path: Path) -> str:
    return path.name[: len(path.name) - len(ending(path))]


def read_image(path: Path) -> Image:
    """From a file, or from a folder with a DICOM series."""
    try:
        if path.is_dir() or (not ending(path) and is_dicom(path)):
            image = read_dicom(path)
        elif ending(path) in MEDICAL_ENDINGS:
            image = read_medical(path, is_nifti=ending(path) in NIFTI_ENDINGS)
        elif ending(path) in TIFF_ENDINGS:
            image = read_tiff(path)
        elif ending(path):
            image = read_picture(path)
        else:
            raise SlenderError(f"its ending is none of {format_list(ENDINGS)}")
        return replace(image, pixels=_in_common_type(image.pixels))
    except SlenderError as error:
        raise SlenderError(f"Cannot use {path}: {error}.") from None
    except Exception as error:  # Decoders raise all kinds on a damaged file.
        reason = " ".join(str(error).strip().splitlines()[-2:])
        raise SlenderError(f"Cannot read {path}. It may be damaged or cut short: {reason}") from error


def read_input(paths: Sequence[Path], reorient_channels: bool = False) -> Image:
    """Read a network input: finite values on an orthogonal grid. Several files are its channels.

    With `reorient_channels`, they may store the first file's grid in another orientation.
    """
    first, *others = (read_image(path).in_colour() for path in paths)
    if reorient_channels:
        others = [reorient_like(image, first) for image in others]
    images = [first, *others]
    for path, image in zip(paths, images, strict=True):
        check_aligned(paths[0], first, path, image)
        if image.pixels.dtype.kind == "c" or not np.isfinite(image.pixels).all():
            raise SlenderError(f"{path} holds NaN, infinite or complex values, which no network can take.")
        if image.geometry and image.geometry.is_sheared:
            raise SlenderError(f"{path} is sheared, as by a tilted gantry. Resample it to a square grid.")
    return (
        Image(np.concatenate([image.pixels for image in images], axis=-1), first.geometry)
        if others
        else first
    )


def _in_common_type(pixels: np.ndarray) -> np.ndarray:
    widened = {"bool": np.uint8, "float16": np.float32}
    return pixels.astype(widened.get(pixels.dtype.name, pixels.dtype.newbyteorder("=")), copy=False)
