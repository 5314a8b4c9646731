"""NIfTI, NRRD and MHA, with SimpleITK's geometry."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk

from nnunetv2_slender.datasets.formats.limits import check_size
from nnunetv2_slender.datasets.images import Geometry, Image
from nnunetv2_slender.datasets.units import MM_PER, length_unit
from nnunetv2_slender.errors import SlenderError


def read_medical(path: Path, is_nifti: bool) -> Image:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    # SimpleITK would give zeros for NaN, and for the rest of a NIfTI file that is cut short.
    nifti: Any = nibabel.load(path, mmap=False) if is_nifti else None
    try:
        reader.ReadImageInformation()
        size, components = reader.GetSize(), reader.GetNumberOfComponents()
        geometry = Geometry(reader.GetSpacing(), reader.GetOrigin(), reader.GetDirection(), is_placed=True)
        if nifti is not None and nifti.header.get_xyzt_units()[0] in ("micron", "meter"):
            geometry = replace(geometry, is_in_mm=True)
    except RuntimeError as error:
        if "orthonormal" not in str(error):
            raise
        size, components, geometry = nifti.shape, 1, _sheared_geometry(nifti.affine)
    if len(size) not in (2, 3) or components != 1:
        raise SlenderError(f"it is not a one-channel 2D or 3D image (its size is {size})")
    if len(size) == 2:
        size, geometry = (*size, 1), _as_thick_slice(geometry)
    check_size(size)
    if nifti is not None:
        return Image(np.asarray(nifti.dataobj).reshape(size).T[..., None], geometry)
    return Image(sitk.GetArrayFromImage(reader.Execute()).reshape(*size[::-1], 1), _as_stated(path, geometry))


def _as_stated(path: Path, geometry: Geometry) -> Geometry | None:
    """By the header of a NRRD or MHA file. SimpleITK passes over its unit, and makes up a spacing of 1."""
    with path.open("rb") as file:
        header = re.split(r"\n\r?\n|ElementDataFile", file.read(2**20).decode(errors="replace"))[0]
    if not re.search(r"(?im)^(space ?directions|spacings|ElementSpacing|ElementSize) *[:=]", header):
        return None
    found = re.search(r"(?im)^(?:space ?)?units:(.*)", header)
    units = {length_unit(name) for name in re.findall(r'"(.*?)"', found[1] if found else "")}
    if len(units) > 1:
        raise SlenderError("its axes have different units")
    if (unit := next(iter(units), None)) in (None, "mm"):  # As in NIfTI, mm is often only a default.
        return geometry
    return replace(geometry.scaled(MM_PER[str(unit)]), is_in_mm=True)


def _sheared_geometry(affine: np.ndarray) -> Geometry:
    """As from a tilted gantry, which SimpleITK refuses."""
    lps = np.diag([-1, -1, 1]) @ affine[:3]
    spacing = np.linalg.norm(lps[:, :3], axis=0)
    return Geometry(
        tuple(spacing.tolist()), tuple(lps[:, 3].tolist()), tuple((lps[:, :3] / spacing).ravel().tolist())
    )


def _as_thick_slice(flat: Geometry) -> Geometry:
    """As nnU-Net holds a picture."""
    direction = (*flat.direction[:2], 0.0, *flat.direction[2:], 0.0, 0.0, 0.0, 1.0)
    return Geometry((*flat.spacing, 999 * max(flat.spacing)), (*flat.origin, 0.0), direction, flat.is_in_mm)
