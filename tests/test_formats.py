"""`slender convert pairs` on what microscopes and scanners write."""

import zipfile

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from files import (
    GREY,
    MASK,
    RGB,
    STACK,
    STACK_MASK,
    geometry,
    imagej,
    picture,
    save,
    series,
    stack,
    volume,
    voxels,
)
from workspace import read_json, slender, verify

TWO_CHANNELS = np.stack([STACK, STACK // 2])
LABEL = {"a.tif": STACK_MASK}


def ome(array, axes, **sizes):
    metadata = {"axes": axes} | {f"PhysicalSize{key}": value for key, value in sizes.items()}
    return lambda path: tifffile.imwrite(path, array, ome=True, photometric="minisblack", metadata=metadata)


@pytest.mark.parametrize(
    ("content", "options", "spacing", "unit"),
    [
        (imagej(STACK, unit="micron", spacing=3), "", [3, 1, 0.5], "um"),
        (imagej(STACK, unit="\\u00B5m"), "", [1, 1, 0.5], "um"),
        (imagej(STACK, pixel=200, unit="nm", zunit="um", spacing=2), "", [2, 0.4, 0.2], "um"),
        (imagej(STACK, unit="mm", spacing=3), "", [3, 1, 0.5], "mm"),
        (imagej(STACK, unit="um", spacing=3), "--unit mm", [0.003, 0.001, 0.0005], "mm"),
        (imagej(STACK, unit="um", spacing=3), "--spacing 4 2 2 --unit um", [4, 2, 2], "um"),
        (imagej(STACK, unit="um", spacing=3), "--unit px", [1, 1, 1], "px"),
        (ome(STACK, "ZYX", Z=3, Y=1, X=0.5), "", [3, 1, 0.5], "um"),
        (ome(STACK, "ZYX", Z=3, Y=800, X=400, YUnit="nm", XUnit="nm"), "", [3, 0.8, 0.4], "um"),
    ],
)
def test_spacing_and_unit_come_from_the_metadata(convert, capsys, content, options, spacing, unit):
    dataset = convert({"a.tif": content}, LABEL, options)
    for name, expected in (("imagesTr/a_0000", STACK), ("labelsTr/a", STACK_MASK)):
        array, found = stack(dataset / f"{name}.nii.gz")
        assert np.array_equal(array[0], expected)
        assert found == pytest.approx(spacing)
    assert read_json(dataset / "dataset.json")["unit"] == unit
    assert f"spacing {' x '.join(map(str, spacing))} {unit}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "content",
    [
        imagej(STACK),
        imagej(STACK, unit="inch"),
        imagej(STACK, unit="pixel", spacing=2),
        ome(STACK, "ZYX", Y=1, X=1),
    ],
)
def test_metadata_without_a_whole_voxel_size_is_no_spacing(convert, content):
    with pytest.raises(SystemExit, match="needs a voxel size"):
        convert({"a.tif": content}, LABEL)


@pytest.mark.parametrize(
    "files",
    [
        {"a.tif": imagej(TWO_CHANNELS.swapaxes(0, 1), "ZCYX", unit="um", spacing=3)},
        {"a.ome.tif": ome(TWO_CHANNELS, "CZYX", Z=3, Y=1, X=0.5)},
        {f"a_000{c}.tif": imagej(TWO_CHANNELS[c], unit="um", spacing=3) for c in range(2)},
    ],
    ids=["imagej", "ome", "files"],
)
def test_a_stack_with_channels_gets_a_file_for_each(convert, files):
    dataset = convert(files, LABEL, "--channels lectin dapi")
    array, spacing = stack(*sorted(dataset.glob("imagesTr/*")))
    assert np.array_equal(array, TWO_CHANNELS)
    assert spacing == pytest.approx([3, 1, 0.5])
    assert read_json(dataset / "dataset.json")["channel_names"] == {"0": "lectin", "1": "dapi"}
    verify(dataset)


def test_numbered_frames_are_no_channels(convert):
    dataset = convert(*({f"f_000{n}.png": pixels for n in range(2)} for pixels in (GREY, MASK)))
    assert read_json(dataset / "dataset.json")["numTraining"] == 2


DEEP = RGB.astype(np.uint16) * 200 + 7
INFRARED = np.dstack([RGB, GREY[::-1]])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.png", sitk.GetImageFromArray(DEEP, isVector=True), DEEP),
        ("a.tif", lambda path: tifffile.imwrite(path, DEEP, photometric="rgb", compression="lzw"), DEEP),
        ("a.tif", imagej(STACK[:2], "CYX"), np.moveaxis(STACK[:2], 0, -1)),
        ("a.tif", lambda path: tifffile.imwrite(path, INFRARED, extrasamples=["unspecified"]), INFRARED),
        ("a.tif", GREY / np.float32(-7), GREY / np.float32(-7)),
    ],
    ids=["16-bit colour png", "16-bit colour tiff", "two channels", "infrared", "float"],
)
def test_pictures_that_one_png_cannot_hold_keep_their_values(convert, name, content, expected):
    dataset = convert({name: content}, {"a.png": MASK})
    assert np.array_equal(picture(*sorted(dataset.glob("imagesTr/*"))), expected)
    assert np.array_equal(picture(*dataset.glob("labelsTr/*")), MASK)
    verify(dataset)


@pytest.mark.parametrize(
    ("content", "options"), [(GREY, "--spacing 1 0.5 --unit um"), (imagej(GREY, "YX", unit="um"), "")]
)
def test_a_pictures_pixel_size_reaches_the_metrics(convert, workspace, content, options):
    dot = np.zeros_like(MASK)
    dot[2, 3] = 1
    dataset = convert({"a.tif": content}, {"a.png": dot}, options)
    save(workspace.directory / "predicted" / "a.png", np.roll(dot, (3, 8), (0, 1)))
    slender("evaluate predicted {} --json scores.json", dataset / "labelsTr")
    scores = read_json(workspace.directory / "scores.json")
    assert (scores["mean"]["foreground"]["hd"], scores["unit"]) == (pytest.approx(5), "um")


def test_pictures_with_and_without_a_pixel_size_do_not_mix(convert):
    files = {"a.tif": imagej(GREY, "YX", unit="um"), "b.png": GREY}, {"a.png": MASK, "b.png": MASK}
    with pytest.raises(SystemExit, match="Only one of a and b states a pixel size"):
        convert(*files)
    assert read_json(convert(*files, "--unit px") / "dataset.json")["unit"] == "px"


TURNED = volume(STACK_MASK, direction=(0, -1, 0, 1, 0, 0, 0, 0, 1))


@pytest.mark.parametrize("place", ["a", "a/study/series"])
def test_a_dicom_series_is_sorted_in_space_and_keeps_its_geometry(convert, place):
    images = {place: series(STACK), "b": series(STACK[::-1].copy()), f"{place}/notes.txt": "no slice"}
    dataset = convert(images, {"a.nii.gz": TURNED, "b.nrrd": TURNED}, "--channels CT")
    assert np.array_equal(voxels(dataset / "imagesTr/a_0000.nii.gz"), STACK - 1000.0)
    assert geometry(dataset / "imagesTr/a_0000.nii.gz") == pytest.approx(geometry(TURNED), abs=1e-6)


def test_each_slice_has_its_own_scale_and_the_folder_may_be_the_series(workspace):
    save(workspace.directory / "scan", series(STACK, slopes=[1, 0.5, 40]))
    save(workspace.directory / "label.nii.gz", TURNED)
    slender("convert pairs {} {} --id 1", workspace.directory / "scan", workspace.directory / "label.nii.gz")
    expected = STACK * np.array([1, 0.5, 40])[:, None, None] - 1000
    assert np.array_equal(voxels(workspace.raw / "Dataset001_Pairs/imagesTr/scan_0000.nii.gz"), expected)


def test_dicom_files_that_are_each_a_series_are_pictures(convert, workspace):
    for name, uid in (("a", "1.2.3"), ("b", "1.2.4")):
        save(folder := workspace.directory / "images", series(STACK[:1], uid=uid))
        next(folder.glob("IM*")).rename(folder / f"{name}.dcm")
    dataset = convert({}, {"a.png": MASK, "b.png": MASK})
    assert np.array_equal(picture(dataset / "imagesTr/b_0000.tif"), STACK[0] - 1000.0)
    assert read_json(dataset / "spacings/b.json") == {"spacing": pytest.approx([0.7, 0.5])}


def test_pairs_come_from_archives_too(workspace):
    for kind, pixels in (("images", RGB), ("labels", MASK)):
        save(workspace.directory / "a.png", pixels)
        with zipfile.ZipFile(workspace.directory / f"{kind}.zip", "w") as archive:
            archive.write(workspace.directory / "a.png", f"export/{kind}/a.png")
            archive.writestr("__MACOSX/._a.png", "junk")
    slender(
        "convert pairs {} {} --id 1", workspace.directory / "images.zip", workspace.directory / "labels.zip"
    )
    assert np.array_equal(picture(workspace.raw / "Dataset001_Pairs/labelsTr/a.png"), MASK)
    assert [path.name for path in workspace.raw.iterdir()] == ["Dataset001_Pairs"]


def dicom_file(array, kind, **tags):
    def write(path):
        file = pydicom.Dataset()
        file.update({"SOPClassUID": kind, **tags})
        file.set_pixel_data(array, "MONOCHROME2", 16)
        file.save_as(path, enforce_file_format=True)

    return write


def test_an_x_ray_has_its_calibrated_pixel_size(convert):
    kind = pydicom.uid.DigitalXRayImageStorageForPresentation
    image = dicom_file(STACK[0], kind, PixelSpacing=[0.2, 0.3], ImagerPixelSpacing=[0.4, 0.4])
    assert read_json(convert({"a.dcm": image}, {"a.png": MASK}) / "spacings/a.json") == {
        "spacing": [0.2, 0.3]
    }


def nrrd(fields):
    header = f"NRRD0004\ntype: ushort\ndimension: 3\nsizes: 16 12 3\nendian: little\nencoding: raw\n{fields}"
    return f"{header}\n".encode() + STACK.tobytes()


def test_a_nrrd_files_unit_counts(convert):
    image = nrrd(
        'space dimension: 3\nspace directions: (2,0,0) (0,3,0) (0,0,5)\nspace units: "um" "um" "um"\n'
    )
    dataset = convert({"a.nrrd": image}, {"a.tif": STACK_MASK}, "--unit mm")
    assert stack(dataset / "imagesTr/a_0000.nii.gz")[1] == pytest.approx([0.005, 0.003, 0.002])


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.nrrd": nrrd("")}, "", "needs a voxel size"),
        ({"a.dcm": dicom_file(STACK, pydicom.uid.XRayAngiographicImageStorage)}, "", "needs a voxel size"),
        ({"a.tif": imagej(STACK, unit="um", spacing=2)}, "--spacing 0.002 0.001 0.001", "give its --unit"),
    ],
)
def test_no_spacing_or_unit_is_made_up(convert, files, options, message):
    with pytest.raises(SystemExit, match=message):
        convert(files, {"a.tif": STACK_MASK}, options)


def test_a_coloured_jpeg_mask_takes_a_threshold_and_emptied_masks_are_named(convert, capsys):
    red = np.zeros((16, 32, 3), np.uint8)
    red[:, 16:, 0] = 255
    labels = {"a.jpg": red, "faint.jpg": red // 3}
    dataset = convert(dict.fromkeys(labels, red), labels, "--threshold 127 --test faint.jpg")
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), red[..., 0] > 0)
    assert "These labels are empty: faint" in capsys.readouterr().out
