"""Phantom videos, and the overlay's error against their true poses."""

import csv

import cv2
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation
from workspace import slender

from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom

NAMES = ",".join(f"{name}={value}" for name, value in LABELS.items())


def write_volume(path, voxels, spacing=(1, 1, 1), origin=(0, 0, 0), direction=None):
    image = sitk.GetImageFromArray(voxels.astype(np.uint8))
    image.SetSpacing(list(map(float, spacing)))
    image.SetOrigin(list(map(float, origin)))
    image.SetDirection((np.eye(3) if direction is None else direction).ravel().tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return image


def refusal(command, *paths):
    with pytest.raises(SystemExit) as stop:
        slender(command, *paths)
    return str(stop.value)


def frames_of(path):
    capture = cv2.VideoCapture(str(path))
    while (result := capture.read())[0]:
        yield result[1]


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def placed(row, points):
    """Where a table's row puts the points before the camera."""
    values = [float(row[key]) for key in ("rx", "ry", "rz", "tx", "ty", "tz")]
    return Rotation.from_rotvec(values[:3]).apply(points) + values[3:]


class Film:
    """A kidney far from the scanner's origin, with its mesh and its video."""

    def __init__(self, folder, frames, seed=200, height=360):  # No setting was chosen on this seed.
        self.seed = seed
        self.directory = folder
        self.label, self.mesh, self.video, self.camera, self.pairs = (
            folder / name for name in ("label.nii.gz", "kidney.glb", "video.mp4", "camera.yml", "pairs.csv")
        )
        voxels = kidney_phantom(seed).label.pixels[..., 0]
        image = write_volume(self.label, voxels, (2, 2, 2), (-150, 40, -900))
        middle = np.argwhere(voxels == LABELS["tumour"]).mean(axis=0)[::-1]
        self.tumour = np.array(image.TransformContinuousIndexToPhysicalPoint(middle.tolist()))
        slender(f"mesh {{}} -o {{}} --labels {NAMES}", self.label, self.mesh)
        slender(f"film {{}} -o {{}} --frames {frames} --height {height} --seed {seed}", self.label, folder)
        self.truth = rows_of(folder / "truth.csv")
        self.clicks = np.loadtxt(self.pairs, delimiter=",", skiprows=1)

    def overlay(self, folder, options="", **inputs):
        """The rows of poses. `inputs` replace the film's own files."""
        paths = [inputs.get(name, getattr(self, name)) for name in ("mesh", "video", "camera", "pairs")]
        slender(f"overlay {{}} {{}} --camera {{}} --pairs {{}} -o {{}} {options}", *paths, folder / "out.mp4")
        return rows_of(folder / "out_poses.csv")

    def errors(self, rows):
        """At the tumour, in mm, and NaN where there is no pose."""
        return np.array(
            [
                np.linalg.norm(placed(row, self.tumour) - placed(true, self.tumour)) if row["rx"] else np.nan
                for row, true in zip(rows, self.truth, strict=False)
            ]
        )
