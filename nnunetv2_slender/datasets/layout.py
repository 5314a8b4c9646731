"""How a new dataset stores its cases. The first one decides, and the others must be like it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.orientation import NATURAL_IMAGE_READER, SIMPLEITK_RAS_READER, SIMPLEITK_READER
from nnunetv2_slender.errors import SlenderError

_PNG_TYPES = (np.uint8, np.uint16)


@dataclass(frozen=True)
class Layout:
    first_case: str
    kind: str
    has_spacing: bool
    file_ending: str
    channel_names: Sequence[str]

    @classmethod
    def of(cls, case: str, image: Image, channel_names: Sequence[str] | None) -> Layout:
        usual = {1: ["intensity"], 3: [] if image.is_volume else ["R", "G", "B"]}.get(image.channels)
        names = channel_names or usual or [f"channel_{i}" for i in range(image.channels)]
        if len(names) != image.channels:
            raise SlenderError(f"--channels gives {len(names)} name(s), but {case} is {image.kind}.")
        # PNG holds no negative or fractional values.
        ending = ".nii.gz" if image.is_volume else ".png" if image.pixels.dtype in _PNG_TYPES else ".tif"
        return cls(case, image.kind, image.geometry is not None, ending, names)

    def fitted(self, case: str, image: Image) -> Image:
        """The image in a form that the dataset's files hold without loss."""
        if case.endswith("_seg"):
            raise SlenderError(f"nnU-Net would pass over the case {case}, since it ends in _seg. Rename it.")
        if image.kind != self.kind:
            raise SlenderError(f"{case} is {image.kind}, but {self.first_case} is {self.kind}.")
        if (image.geometry is not None) != self.has_spacing:
            raise SlenderError(
                f"Only one of {self.first_case} and {case} states a pixel size. Give --spacing, or --unit px."
            )
        if self.file_ending != ".png" or image.pixels.dtype in _PNG_TYPES:
            return image
        if (image.pixels.astype(np.uint16) != image.pixels).any():
            raise SlenderError(
                f"{case} has {image.pixels.dtype} pixels, but {self.first_case} has whole numbers from 0 up. "
                "Save all images with one type of pixel."
            )
        return Image(image.pixels.astype(np.uint16), image.geometry)

    def choose_reader(self, has_patient_orientation: bool) -> str:
        """Return the name of nnU-Net's reader class.

        Single slices are not reoriented, since nnU-Net needs the slice axis at the same index in all cases.
        """
        if self.file_ending != ".nii.gz":
            return NATURAL_IMAGE_READER
        return SIMPLEITK_RAS_READER if has_patient_orientation else SIMPLEITK_READER

    def create_header(self, reader: str) -> dict[str, Any]:
        return {
            "channel_names": {str(i): name for i, name in enumerate(self.channel_names)},
            "file_ending": self.file_ending,
            # nnU-Net's detection prints tracebacks, and reads a stack of three slices as an RGB image.
            "overwrite_image_reader_writer": reader,
        }
