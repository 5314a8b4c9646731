"""The JSON files that hold a spacing for formats without one: {"spacing": [z, y, x]}, as in nnU-Net."""

import math
from pathlib import Path

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.reading import TIFF_ENDINGS, ending
from nnunetv2_slender.errors import SlenderError, format_list


def read_sidecar(sidecar: Path, path: Path, image: Image) -> tuple[float, ...]:
    content = directories.read_json(sidecar)
    stated = content.get("spacing") if isinstance(content, dict) else None
    return checked_spacing(stated, f"The spacing in {sidecar}", path, image)


def with_sidecar(case: str, path: Path, image: Image) -> Image:
    """A TIFF stack with the spacing of the CASE.json beside it, if there is one."""
    sidecar = path.with_name(f"{case}.json")
    if image.is_volume and ending(path) in TIFF_ENDINGS and sidecar.exists():
        return Image(image.pixels).with_spacing(read_sidecar(sidecar, path, image))
    return image


def checked_spacing(spacing: object, source: str, path: Path, image: Image) -> tuple[float, ...]:
    axes = "ZYX"[-len(image.size) :]
    numbers = list(spacing) if isinstance(spacing, list | tuple) else []
    if len(numbers) != len(axes) or not all(isinstance(n, int | float) and 0 < n < math.inf for n in numbers):
        raise SlenderError(
            f"{source} is {spacing!r}, but {path} needs a positive number for each of {format_list(axes)}."
        )
    return tuple(map(float, numbers))
