"""Small images as people's programs save them, and reading them back as nnU-Net does."""

import numpy as np
import pydicom
import SimpleITK as sitk
import tifffile
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from PIL import Image

RNG = np.random.default_rng(0)
RGB = RNG.integers(256, size=(12, 16, 3), dtype=np.uint8)
GREY = RGB[..., 0]
MASK = (RNG.random((12, 16)) < 0.3).astype(np.uint8)
STACK = RNG.integers(4000, size=(3, 12, 16), dtype=np.uint16)
STACK_MASK = (STACK > 3000).astype(np.uint8)


def palette(ids, colours=(0, 0, 0, 255, 0, 0, 0, 255, 0)):
    picture = Image.fromarray(ids)
    picture.putpalette(colours)
    return picture


def volume(array, spacing=(0.5, 0.7, 2.5), origin=(1, 2, 3), direction=(0, 1, 0, -1, 0, 0, 0, 0, 1)):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction)
    return image


def imagej(array, axes="ZYX", pixel=0.5, **metadata):
    """Its pixels are twice as high as they are wide."""
    options = {"imagej": True, "resolution": (1 / pixel, 0.5 / pixel), "metadata": {"axes": axes, **metadata}}
    return lambda path: tifffile.imwrite(path, array, **options)


def series(array, positions=None, slopes=None, orientation=(0, 1, 0, -1, 0, 0), uid="1.2.3"):
    """A DICOM series on the grid of `volume`. Its files have no ending, and are named in no order."""

    def write(folder):
        folder.mkdir(exist_ok=True)
        for z, layer in enumerate(array):
            file = pydicom.Dataset()
            file.SOPClassUID, file.Modality = pydicom.uid.CTImageStorage, "CT"
            file.StudyInstanceUID, file.SeriesInstanceUID = "1.2", uid
            file.ImagePositionPatient = list(positions[z]) if positions else [1, 2, 3 + 2.5 * z]
            file.ImageOrientationPatient, file.PixelSpacing = list(orientation), [0.7, 0.5]
            file.RescaleSlope, file.RescaleIntercept = slopes[z] if slopes else 1, -1000
            file.set_pixel_data(layer, "MONOCHROME2", 16)
            file.save_as(folder / f"IM{uid[-1]}{(7 * z + 3) % 10}{z}", enforce_file_format=True)

    return write


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if callable(content):
        content(path)
    elif isinstance(content, bytes | str):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    elif isinstance(content, sitk.Image):
        sitk.WriteImage(content, path)
    elif isinstance(content, Image.Image):
        content.save(path)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, content, photometric="minisblack")
    else:
        Image.fromarray(content).save(path)


def picture(*paths):
    return np.moveaxis(NaturalImage2DIO().read_images(paths)[0][:, 0], 0, -1).squeeze()


def stack(*paths):
    """``(channels, z, y, x)``, and the spacing."""
    array, properties = SimpleITKIO().read_images([str(path) for path in paths])
    return array, list(properties["spacing"])


def voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def geometry(image):
    image = image if isinstance(image, sitk.Image) else sitk.ReadImage(image)
    return [*image.GetSpacing(), *image.GetOrigin(), *image.GetDirection()]
