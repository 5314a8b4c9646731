"""Writing a changed mask in the format, and with the header, of the file that it came from."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
import tifffile

from nnunetv2_slender.datasets.images import Image, write_image
from nnunetv2_slender.datasets.reading import (
    JPEG_ENDINGS,
    MEDICAL_ENDINGS,
    NIFTI_ENDINGS,
    TIFF_ENDINGS,
    ending,
)

UNWRITABLE_ENDINGS = (*JPEG_ENDINGS, ".ppm.gz", ".pgm.gz", "")  # The last is DICOM's.


def write_like(ids: np.ndarray, original: Path, path: Path) -> None:
    """`ids` has the axes that `read_image` gives, without the channels."""
    if ending(original) in NIFTI_ENDINGS:
        nifti: Any = nibabel.load(original)
        type(nifti)(ids.T.reshape(nifti.shape), nifti.affine, nifti.header, dtype=ids.dtype).to_filename(path)
    elif ending(original) in MEDICAL_ENDINGS:
        source = sitk.ReadImage(original)
        image = sitk.GetImageFromArray(ids.reshape(source.GetSize()[::-1]))
        image.CopyInformation(source)
        sitk.WriteImage(image, path, useCompression=True)
    elif ending(original) in TIFF_ENDINGS:
        tifffile.imwrite(path, ids, photometric="minisblack", compression="zlib")
    else:
        write_image(Image(ids[..., None]), path)
