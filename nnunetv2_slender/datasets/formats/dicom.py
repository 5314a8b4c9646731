"""DICOM: a series of slices in a folder, or one file."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_slender.datasets.formats.limits import check_size
from nnunetv2_slender.datasets.images import Geometry, Image
from nnunetv2_slender.errors import SlenderError

_MOST_FILES_TRIED = 200  # in a folder that may hold anything
_PIXEL_SPACING_TAGS = ("0028|0030", "0018|1164")
_SLACK = 0.1  # of the gap between slices, since scanners round their positions


def is_dicom(path: Path) -> bool:
    """Scanners give their files any name. DICOMDIR is a disc's index."""
    if not path.is_file() or path.name.startswith(".") or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".dcm" or file.read(132)[128:] == b"DICM"


def holds_dicom(folder: Path) -> bool:
    return any(map(is_dicom, islice(_files_below(folder), _MOST_FILES_TRIED)))


def series_in(folder: Path) -> list[list[str]]:
    """The files of each series that lies in the folder itself, in their order in space."""
    names = sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    return [list(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), name)) for name in names]


def read_dicom(path: Path) -> Image:
    files = _only_series(path) if path.is_dir() else [str(path)]
    reader = sitk.ImageFileReader()
    reader.SetImageIO("GDCMImageIO")
    reader.SetFileName(files[0])
    reader.ReadImageInformation()
    width, height, frames = reader.GetSize()
    depth, channels = frames * len(files), reader.GetNumberOfComponents()
    check_size((depth, height, width)[depth == 1 :], channels)
    if frames > 1 and len(files) > 1:
        raise SlenderError(f"its series has {len(files)} volumes. Keep one")
    spacing, origin, direction = reader.GetSpacing(), reader.GetOrigin(), reader.GetDirection()
    pixel = _pixel_size(reader)

    # One by one. SimpleITK's series reader rounds every slice to the first one's type, and hides a tilt.
    slices, positions = [], []
    for file in files:
        reader.SetFileName(file)
        part = reader.Execute()
        own = (*part.GetSize(), *part.GetSpacing()[:2], *part.GetDirection())
        if not np.allclose(own, (width, height, frames, *spacing[:2], *direction), atol=1e-4):
            raise SlenderError(f"{Path(file).name} differs from the first slice in size or direction")
        slices.append(sitk.GetArrayFromImage(part).reshape(frames, height, width, channels))
        positions.append(part.GetOrigin())
    if depth == 1:
        return Image(slices[0][0], Geometry(pixel, is_in_mm=True) if pixel else None)
    if len(files) > 1:
        step, axes = _step(np.array(positions)), np.reshape(direction, (3, 3))
        spacing = (*spacing[:2], float(np.linalg.norm(step)))
        normal = step / spacing[2]
        if not np.allclose(normal, axes[:, 2], atol=1e-3):  # beyond the rounding of the positions
            direction = tuple(np.c_[axes[:, :2], normal].ravel().tolist())
    # GDCM makes up a spacing of 1. Frames that state nothing else may as well be a film.
    is_stated = pixel is not None if len(files) > 1 else spacing[2] != 1 or any(origin)
    geometry = Geometry((*(pixel or spacing[:2]), spacing[2]), origin, direction, True, is_placed=True)
    return Image(np.concatenate(slices), geometry if is_stated else None)


def _pixel_size(reader: sitk.ImageFileReader) -> tuple[float, ...] | None:
    """x and y. For photographs and X-rays, GDCM passes over the calibrated size."""
    for tag in filter(reader.HasMetaDataKey, _PIXEL_SPACING_TAGS):
        lengths = [float(text) for text in reader.GetMetaData(tag).split("\\") if text.strip(" \0")]
        if len(lengths) == 2 and min(lengths) > 0:
            return lengths[1], lengths[0]
    return None


def _files_below(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _only_series(folder: Path) -> list[str]:
    files = list(filter(is_dicom, _files_below(folder)))
    found = [series for parent in sorted({file.parent for file in files}) for series in series_in(parent)]
    if len(found) != 1:
        raise SlenderError(f"it holds {len(found)} DICOM series. Give each case a folder with one")
    # GDCM passes over a damaged slice, and at either end no gap would show.
    used = {Path(file).name for file in found[0]}
    if lost := [
        file.name for file in files if file.name not in used and file.parent == Path(found[0][0]).parent
    ]:
        raise SlenderError(f"{lost[0]} is damaged, or no slice of its series")
    return found[0]


def _step(positions: np.ndarray) -> np.ndarray:
    """From one slice to the next."""
    steps = np.diff(positions, axis=0)
    step, gaps = steps.mean(axis=0), np.linalg.norm(steps, axis=1)
    if not gaps.min() or np.linalg.norm(steps - step, axis=1).max() > _SLACK * gaps.mean():
        raise SlenderError(
            f"its slices are {gaps.min():.3g} to {gaps.max():.3g} mm apart, so some are missing or repeated"
        )
    return step
