"""TIFF pictures and stacks, with the axes and the voxel size of ImageJ's or OME's metadata."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from nnunetv2_slender.datasets.formats.limits import check_size
from nnunetv2_slender.datasets.formats.pictures import without_alpha
from nnunetv2_slender.datasets.images import Geometry, Image
from nnunetv2_slender.datasets.units import MM_PER, length_unit
from nnunetv2_slender.errors import SlenderError

# Pages of no stated meaning are slices, and a pixel's samples are its channels.
_ROLES = str.maketrans("IQS", "ZZC")


def read_tiff(path: Path) -> Image:
    with tifffile.TiffFile(path) as file:
        series, count = file.series[0], len(file.series)
        page: Any = series.keyframe
        shape, axes = series.shape, series.axes
        if count > 1:  # as in a stack that was written slice by slice
            if file.is_ome or axes != "YX" or any(other.shape != shape for other in file.series):
                raise SlenderError(f"it holds {count} separate images")
            shape, axes = (count, *shape), "ZYX"
        roles = axes.translate(_ROLES)
        if len(set(roles)) < len(roles) or not {"Y", "X"} <= set(roles) <= set("ZYXC"):
            raise SlenderError(f"its axes are {axes} {shape}, not those of one picture or stack")
        sizes = dict(zip(roles, shape, strict=True))
        space = "ZYX" if "Z" in sizes else "YX"
        check_size([sizes[axis] for axis in space], sizes.get("C", 1))
        if page.tags.valueof("Orientation", 1) != 1:
            raise SlenderError("it has an orientation tag, which only some viewers obey. Save it upright")
        if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            raise SlenderError("it is in CMYK. Save it as RGB")
        pixels = file.asarray(key=range(count) if count > 1 else None)
        geometry = _geometry(file, space)
        # A stack's palette is only how its viewer showed it.
        colours = page.colormap if axes == "YX" else None
    pixels = np.moveaxis(pixels, roles.index("C"), -1) if "C" in roles else pixels[..., None]
    if any(page.extrasamples):  # One of no stated meaning is a channel, such as near infrared.
        pixels = without_alpha(pixels)
    return Image(pixels, geometry, None if colours is None else (colours.T >> 8).astype(np.uint8))


def _geometry(file: tifffile.TiffFile, space: str) -> Geometry | None:
    """Dots per inch are for printing, so the resolution tags alone are no spacing."""
    stated = _ome_lengths(file) if file.is_ome else _imagej_lengths(file) if file.is_imagej else {}
    spacing = []
    for axis in reversed(space):
        length, name = stated.get(axis, (0, ""))
        if (unit := length_unit(str(name))) is None or not 0 < float(length) < math.inf:
            return None
        spacing.append(float(length) * MM_PER[unit])
    return Geometry(tuple(spacing), is_in_mm=True)


def _ome_lengths(file: tifffile.TiffFile) -> dict[str, tuple[Any, str]]:
    pixels: Any = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
    return {a: (pixels.get(f"PhysicalSize{a}", 0), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "ZYX"}


def _imagej_lengths(file: tifffile.TiffFile) -> dict[str, tuple[Any, str]]:
    """ImageJ leaves out a length of 1, and a unit that is the same as that of x."""
    metadata, tags = file.imagej_metadata or {}, file.pages.first.tags
    lengths = {"Z": abs(metadata.get("spacing", 1))}
    for axis in "YX":
        pixels, per = tags.valueof(f"{axis}Resolution", (1, 1))
        lengths[axis] = pixels and per / pixels
    return {a: (n, metadata.get(f"{a.lower()}unit", metadata.get("unit", ""))) for a, n in lengths.items()}
