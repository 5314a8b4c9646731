"""Every labelled set in SLENDER_DATA converts, passes nnU-Net's verification, and keeps each label pixel."""

import gzip
import io

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from sklearn.metrics import f1_score
from workspace import read_json, slender, verify

from nnunetv2_slender.metrics import dice


def pixels(path):
    if path.suffix == ".tif":
        return tifffile.imread(path)
    if path.name.endswith(".nii.gz"):
        return sitk.GetArrayFromImage(sitk.ReadImage(path))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return np.asarray(Image.open(io.BytesIO(file.read())))


def test_chase(data, workspace):
    source = data / "CHASE_DB1"
    slender("convert chase {} --id 1", source)
    dataset = workspace.raw / "Dataset001_CHASE_DB1"
    cases = sorted(path.stem for path in (dataset / "labelsTs").iterdir())
    assert cases == [path.stem for path in sorted(source.glob("*.jpg"))[20:]]
    assert np.array_equal(pixels(dataset / "imagesTr/Image_01L_0000.png"), pixels(source / "Image_01L.jpg"))
    for label in dataset.glob("labelsT?/*.png"):
        assert np.array_equal(pixels(label), pixels(source / f"{label.stem}_1stHO.png"))
    verify(dataset)
    for split in read_json(dataset / "splits_final.json"):
        assert len(split["val"]) == 4
        assert len({case[:-1] for case in split["val"]}) == 2

    inside = np.stack([pixels(dataset / f"fovTs/{case}.png") for case in cases]) == 1
    first = np.stack([pixels(dataset / f"labelsTs/{case}.png") for case in cases])[inside]
    second = np.stack([pixels(dataset / f"observer2Ts/{case}.png") for case in cases])[inside]
    assert inside.mean() == pytest.approx(0.69, abs=0.02)
    assert dice(second, first) == pytest.approx(f1_score(first, second))
    assert dice(second, first) == pytest.approx(0.797, abs=0.0005)


def test_stare(data, workspace):
    slender("convert stare {} --id 1", data / "STARE")
    dataset = workspace.raw / "Dataset001_STARE"
    assert sorted(path.stem for path in (dataset / "labelsTs").iterdir()) == [f"im000{n}" for n in "12345"]
    labels = sorted(dataset.glob("labelsT?/*.png"))
    assert len(labels) == 20
    second = pixels(data / "STARE/labels-vk/im0324.vk.ppm.gz") > 0
    assert np.array_equal(pixels(dataset / "observer2Tr/im0324.png"), second)
    verify(dataset)
    for path in labels:
        label, inside = pixels(path), pixels(dataset / f"fov{path.parent.name[-2:]}" / path.name)
        assert np.array_equal(label, pixels(data / f"STARE/labels-ah/{path.stem}.ah.ppm.gz") > 0)
        assert inside[label == 1].mean() > 0.995
        assert 0.7 < inside.mean() < 0.9


@pytest.mark.parametrize(
    ("images", "labels", "options"),
    [
        ("STARE/stare-images", "STARE/labels-vk", ""),
        ("roads/images", "roads/groundtruth", "--threshold 127"),
        ("vesselNN/images", "vesselNN/labels", "--spacing 5 2 2 --unit um"),
        ("tUbeNet_OCTA/OCTA-Data.tif", "tUbeNet_OCTA/OCTA-Labels.tif", "--spacing 1 1 1 --unit px"),
    ],
)
def test_pairs(data, workspace, images, labels, options):
    slender(f"convert pairs {{}} {{}} --id 1 {options}", data / images, data / labels)
    for source, folder in ((data / images, "imagesTr"), (data / labels, "labelsTr")):
        originals = sorted(source.iterdir()) if source.is_dir() else [source]
        converted = sorted((workspace.raw / "Dataset001_Pairs" / folder).iterdir())
        for original, written in zip(originals, converted, strict=True):
            expected = pixels(original) if folder == "imagesTr" else pixels(original) > 127
            assert np.array_equal(pixels(written), expected)
            if spacing := options.split()[1:4] * ("--spacing" in options):
                assert sitk.ReadImage(written).GetSpacing()[::-1] == tuple(map(float, spacing))
    verify(workspace.raw / "Dataset001_Pairs")
