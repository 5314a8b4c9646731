"""Pictures and volumes in memory, and writing them as nnU-Net reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import PIL.Image
import SimpleITK as sitk
import tifffile

from nnunetv2_slender.datasets.units import MM_PER
from nnunetv2_slender.errors import SlenderError, format_list


@dataclass(frozen=True)
class Geometry:
    """Where an image lies. As in SimpleITK, the axes are x, y, z: the reverse of the array's.

    Of a picture's, only the two spacings count.
    """

    spacing: tuple[float, ...]
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    direction: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
    #: The file states its unit, and the reader has converted to mm. NIfTI's default of "mm" means little.
    is_in_mm: bool = False
    #: The file states its direction, as no TIFF does.
    is_placed: bool = False

    @property
    def is_sheared(self) -> bool:
        axes = np.reshape(self.direction, (3, 3))
        return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-3)

    def in_unit(self, unit: str) -> Geometry:
        return replace(self.scaled(1 / MM_PER.get(unit, 1)), is_in_mm=False) if self.is_in_mm else self

    def scaled(self, factor: float) -> Geometry:
        spacing, origin = (tuple(factor * value for value in each) for each in (self.spacing, self.origin))
        return replace(self, spacing=spacing, origin=origin)

    def differences(self, other: Geometry) -> list[str]:
        """The properties that differ by more than the rounding of file headers."""
        voxel = min(self.spacing)
        return [
            f"{name} ({getattr(self, name)} and {getattr(other, name)})"
            for name, tolerance in (("spacing", 1e-4 * voxel), ("origin", 0.01 * voxel), ("direction", 1e-4))
            if not np.allclose(getattr(self, name), getattr(other, name), rtol=0, atol=tolerance)
        ]


@dataclass(frozen=True)
class Image:
    """A picture ``(y, x, channels)`` or a volume ``(z, y, x, channels)``.

    A picture with a palette, ``(entries, 3)``, has the entries' numbers as its pixels.
    """

    pixels: np.ndarray
    geometry: Geometry | None = None
    palette: np.ndarray | None = None

    @property
    def size(self) -> tuple[int, ...]:
        return self.pixels.shape[:-1]

    @property
    def is_volume(self) -> bool:
        return len(self.size) == 3

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1]

    @property
    def kind(self) -> str:
        return describe_kind(self.is_volume, self.channels)

    def in_colour(self) -> Image:
        return self if self.palette is None else Image(self.palette[self.pixels[..., 0]], self.geometry)

    def with_spacing(self, spacing_zyx: Sequence[float]) -> Image:
        spacing = tuple(reversed(spacing_zyx))
        return Image(self.pixels, replace(self.geometry or Geometry(spacing), spacing=spacing))


def describe_kind(is_volume: bool, channels: int) -> str:
    return f"a {'volume' if is_volume else 'picture'} with {channels} channel{'s' * (channels != 1)}"


def check_aligned(path: Path, image: Image, other_path: Path, other: Image) -> None:
    differences = [] if image.size == other.size else [f"size ({image.size} and {other.size})"]
    if image.geometry and other.geometry and image.is_volume == other.is_volume:
        differences += image.geometry.differences(other.geometry)
    if differences:
        raise SlenderError(f"{path} and {other_path} differ in {format_list(differences)}.")


def distinct_values(pixels: np.ndarray) -> np.ndarray:
    """Sorted. A mask has long runs along the memory, so only their starts are looked at."""
    flat = pixels.ravel(order="K")
    is_new = flat[1:] != flat[:-1]
    runs = np.append(flat[:1], flat[1:][is_new])
    return np.unique(runs)


def write_image(image: Image, path: Path) -> None:
    """Write a picture as its ending says, or a volume of one channel as NIfTI."""
    pixels = image.pixels[..., 0] if image.channels == 1 else image.pixels
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels, compression="zlib")
        return
    if image.geometry is None or not image.is_volume:
        picture = PIL.Image.fromarray(pixels)
        if image.palette is not None:
            picture.putpalette(image.palette.tobytes())
        picture.save(path, compress_level=1)
        return
    volume = sitk.GetImageFromArray(pixels, isVector=False)
    volume.SetSpacing(image.geometry.spacing)
    volume.SetOrigin(image.geometry.origin)
    volume.SetDirection(image.geometry.direction)
    sitk.WriteImage(volume, str(path))
