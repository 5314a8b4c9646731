"""Reading new images as the training images were read, and refusing those that the model cannot take."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunetv2_slender.datasets.images import Image, describe_kind
from nnunetv2_slender.datasets.orientation import NATURAL_IMAGE_READER, RAS_READERS
from nnunetv2_slender.datasets.pairing import by_channel, files_by_stem, skipped_files
from nnunetv2_slender.datasets.reading import ending, read_image, read_input
from nnunetv2_slender.datasets.sidecars import with_sidecar
from nnunetv2_slender.datasets.spacings import Spacings
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.prediction.trained import Trained

# Beyond this factor on every axis, a spacing is in another unit than the training cases'.
_MOST_RESCALING = 20


class Inputs:
    """The cases in a folder, or one case. `spacing` is what follows --spacing, in the dataset's unit."""

    def __init__(self, trained: Trained, source: Path, spacing: Sequence[str] | None = None):
        description = trained.description
        self.trained = trained
        self.channels = len(description.get("channel_names") or description.get("modality", ()))
        self.is_volume = trained.reader != NATURAL_IMAGE_READER
        self.unit = description.get("unit", "mm")
        files = files_by_stem(source)
        self.cases = self._as_channels(files) or {name: [path] for name, path in files.items()}
        self.skipped = [path for path in skipped_files(source, files) if path.suffix != ".json"]
        if spacing and not self.is_volume:
            raise SlenderError("nnU-Net takes pictures pixel by pixel. Leave out --spacing.")
        self.spacings = Spacings(spacing, self.unit, self.cases)

    def read(self, case: str) -> Image:
        path = self.cases[case][0]
        image = read_input(self.cases[case], reorient_channels=self.trained.reader in RAS_READERS)
        if (
            self.channels == 1 < image.channels and not np.ptp(image.pixels, axis=-1).any()
        ):  # grey, saved as RGB
            image = Image(image.pixels[..., :1], image.geometry)
        if image.kind != (expected := describe_kind(self.is_volume, self.channels)):
            raise SlenderError(f"{path} is {image.kind}, but the model takes {expected}.")
        if sum(length > 1 for length in image.size) < 2:
            raise SlenderError(f"{path} has the size {image.size}, which is only a line.")
        return self._with_spacing(case, path, image) if self.is_volume else Image(image.pixels)

    def _as_channels(self, files: dict[str, Path]) -> dict[str, list[Path]]:
        """Files named as in imagesTr. Numbered frames that each hold all channels stay cases of their own."""
        cases = by_channel(files)
        first = next(iter(cases.values()), [])
        if len(first) == 1 and ending(first[0]) == self.trained.description["file_ending"]:
            return cases
        return cases if len(first) == self.channels > 1 and read_image(first[0]).channels == 1 else {}

    def _with_spacing(self, case: str, path: Path, image: Image) -> Image:
        usual = np.array(self.trained.plans["original_median_spacing_after_transp"])
        usual = usual[np.argsort(self.trained.plans["transpose_forward"])]
        to_file_axes = self.trained.get_reorientation(image).inverse
        usual = np.array(to_file_axes.permute(usual.tolist()))
        remedy = f"Give --spacing Z Y X in {self.unit}. The training cases have about {_typed(usual)}."
        if case not in self.spacings.given:
            image = with_sidecar(case, path, image)
            is_stated = image.geometry is not None and image.geometry.is_in_mm
            # Without sidecars, nnU-Net takes a dataset of TIFF stacks to have a spacing of 1.
            is_unscaled = self.unit == "px" or (self.trained.reader == "Tiff3DIO" and (usual == 1).all())
            if is_unscaled and (image.geometry is None or is_stated):
                return Image(image.pixels).with_spacing(usual.tolist())
            if image.geometry is None:
                raise SlenderError(f"{path} needs a voxel size. {remedy}")
            is_converted = path.absolute().parent.name in ("imagesTr", "imagesTs")
            if self.trained.description.get("spacing_overrides_headers") and not is_converted:
                raise SlenderError(
                    f"The training cases' headers were overridden, so {path}'s is not used. {remedy}"
                )
        image = self.spacings.applied(case, path, image)
        spacing = np.array(image.geometry.spacing[::-1] if image.geometry else usual)
        if (spacing > _MOST_RESCALING * usual).all() or (usual > _MOST_RESCALING * spacing).all():
            raise SlenderError(f"{path} has the spacing {_typed(spacing)}, so its unit seems wrong. {remedy}")
        return image


def _typed(spacing: np.ndarray) -> str:
    return " ".join(f"{length:.4g}" for length in spacing)
