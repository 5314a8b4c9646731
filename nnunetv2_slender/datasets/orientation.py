"""Conversion between the axes of a file and the axes that nnU-Net's image readers return."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
from nibabel import orientations

from nnunetv2_slender.datasets.images import Geometry, Image

NATURAL_IMAGE_READER = "NaturalImage2DIO"
SIMPLEITK_READER = "SimpleITKIO"
SIMPLEITK_RAS_READER = "SimpleITKIOWithReorient"
RAS_READERS = (SIMPLEITK_RAS_READER, "NibabelIOWithReorient")


@dataclass(frozen=True)
class Reorientation:
    """Flips and a permutation of an array's last three axes: z, y and x. The default is the identity."""

    #: For each output axis, the index of its input axis.
    source_axes: tuple[int, ...] = (0, 1, 2)
    #: For each output axis, whether it is reversed.
    is_flipped: tuple[bool, ...] = (False, False, False)

    @classmethod
    def from_codes(cls, source: str, target: str) -> Reorientation:
        """Convert between orientation codes such as "LPS", which name the directions of x, y and z."""
        transform = orientations.ornt_transform(*map(orientations.axcodes2ornt, (target, source)))[::-1]
        return cls(tuple(2 - int(axis) for axis in transform[:, 0]), tuple((transform[:, 1] < 0).tolist()))

    @property
    def inverse(self) -> Reorientation:
        axes = tuple(self.source_axes.index(axis) for axis in range(3))
        return Reorientation(axes, tuple(self.is_flipped[axis] for axis in axes))

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Return a reoriented view of `array`."""
        permuted = np.moveaxis(array, [axis - 3 for axis in self.source_axes], (-3, -2, -1))
        return np.flip(permuted, tuple(axis - 3 for axis in range(3) if self.is_flipped[axis]))

    def permute[T](self, values: Sequence[T]) -> list[T]:
        """Reorder per-axis values, such as a shape or a spacing."""
        return [values[axis] for axis in self.source_axes]


def get_reader_reorientation(reader: str, size: Sequence[int], geometry: Geometry | None) -> Reorientation:
    """Return what the nnU-Net reader class named `reader` applies to an image of this size and geometry.

    2D files are not reoriented. A volume without a direction counts as LPS, as `slender convert` writes it.
    """
    if reader not in RAS_READERS or geometry is None or len(size) == 2:
        return Reorientation()
    if size[0] == 1 and not geometry.is_placed:
        return Reorientation()
    return Reorientation.from_codes(get_orientation_code(geometry), "RAS")


def get_orientation_code(geometry: Geometry) -> str:
    """Return the nearest anatomical directions of x, y and z, such as "LPS"."""
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(geometry.direction)


def has_patient_orientation(image: Image) -> bool:
    """Return whether `image` has several slices, and its file declares their direction."""
    return image.geometry is not None and image.geometry.is_placed and image.size[0] > 1


def convert_to_reader_layout(image: Image, reorientation: Reorientation) -> tuple[np.ndarray, list[float]]:
    """Return the array ``(channels, z, y, x)`` and its spacing. A 2D image has the spacing (999, 1, 1)."""
    array = np.moveaxis(image.pixels, -1, 0)
    if not image.is_volume:
        return array[:, None], [999, 1, 1]
    spacing = image.geometry.spacing[::-1] if image.geometry else (1, 1, 1)
    return np.ascontiguousarray(reorientation.apply(array)), reorientation.permute(spacing)


def reorient_like(image: Image, reference: Image) -> Image:
    """Return `image` with the axes of `reference` if both store the same voxel grid, else unchanged."""
    source, target = image.geometry, reference.geometry
    if not (source and target and source.is_placed and target.is_placed):
        return image
    # In array order, each row is the direction of one axis.
    source_rows, target_rows = (np.reshape(each.direction, (3, 3)).T[::-1] for each in (source, target))
    cosines = target_rows @ source_rows.T
    axes = np.abs(cosines).argmax(axis=1)
    is_flipped = cosines[range(3), axes] < 0
    reorientation = Reorientation(tuple(axes.tolist()), tuple(is_flipped.tolist()))
    if reorientation == Reorientation() or len(set(axes)) < 3:
        return image
    spacing, size = reorientation.permute(source.spacing[::-1]), reorientation.permute(image.size)
    offset = (is_flipped * np.subtract(size, 1) * spacing) @ source_rows[axes]
    rows = np.where(is_flipped[:, None], -source_rows[axes], source_rows[axes])
    geometry = replace(
        source,
        spacing=tuple(spacing[::-1]),
        origin=tuple((offset + source.origin).tolist()),
        direction=tuple(rows[::-1].T.ravel().tolist()),
    )
    if tuple(size) != reference.size or geometry.differences(target):
        return image
    pixels = np.moveaxis(reorientation.apply(np.moveaxis(image.pixels, -1, 0)), 0, -1)
    return Image(np.ascontiguousarray(pixels), geometry)
