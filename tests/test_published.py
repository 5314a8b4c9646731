"""The papers' datasets, as generated files in their publishers' layouts and archives."""

import gzip
import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import tifffile
from files import MASK, RGB, STACK, geometry, palette, picture, save, volume, voxels
from workspace import read_json, slender, verify

from nnunetv2_slender.datasets import archives
from nnunetv2_slender.planning.class_weights import KIDNEY_WEIGHTS, resolve_class_weights

KIDNEY = (STACK % 5).astype(np.uint8)


def names(folder):
    return sorted(path.name.partition(".")[0] for path in folder.glob("*"))


def packed(folder, kind="zip"):
    """In place of the folder."""
    archive = shutil.make_archive(folder, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return archive


@pytest.fixture
def drive(workspace):
    for number in range(1, 41):
        half, n = "test" if number <= 20 else "training", f"{number:02d}"
        folder = workspace.directory / "DRIVE" / half
        save(folder / f"images/{n}_{half}.tif", lambda path: tifffile.imwrite(path, RGB, compression="lzw"))
        save(folder / f"1st_manual/{n}_manual1.gif", 255 * np.roll(MASK, number))
        save(folder / f"mask/{n}_{half}_mask.gif", 255 * (1 - MASK))
        if half == "test":
            save(folder / f"2nd_manual/{n}_manual2.gif", palette(MASK, [0, 0, 0, 255, 255, 255]))
    return workspace.directory / "DRIVE"


def test_drive(drive, workspace):
    slender("convert drive {} --id 1", drive)
    dataset = workspace.raw / "Dataset001_DRIVE"
    assert names(dataset / "labelsTr") == [f"{n}_training" for n in range(21, 41)]
    assert (
        names(dataset / "labelsTs")
        == names(dataset / "observer2Ts")
        == [f"{n:02d}_test" for n in range(1, 21)]
    )
    assert np.array_equal(picture(dataset / "imagesTs/03_test_0000.png"), RGB)
    assert np.array_equal(picture(dataset / "labelsTr/23_training.png"), np.roll(MASK, 23))
    assert np.array_equal(picture(dataset / "observer2Ts/03_test.png"), MASK)
    assert np.array_equal(picture(dataset / "fovTr/23_training.png"), 1 - MASK)
    verify(dataset)


def test_drive_as_a_zip_of_zips_without_test_labels(drive, workspace, capsys):
    for kind in ("1st_manual", "2nd_manual"):
        shutil.rmtree(drive / "test" / kind)
    packed(drive / "test"), packed(drive / "training")
    slender("convert drive {} --id 1", packed(drive))
    [dataset] = workspace.raw.iterdir()
    assert [len(names(dataset / kind)) for kind in ("labelsTr", "imagesTs", "fovTs", "labelsTs")] == [
        20,
        20,
        20,
        0,
    ]
    assert "came without labels" in capsys.readouterr().out


def test_an_archive_may_lie_beside_its_content_unless_they_differ(drive, workspace):
    shutil.make_archive(drive / "test", "zip", drive, "test")
    slender("convert drive {} --id 1", drive)
    save(drive / "test/1st_manual/01_manual1.gif", 255 * MASK)
    with pytest.raises(SystemExit, match=r"test\.zip.test.1st_manual.01_manual1\.gif.* differ"):
        slender("convert drive {} --id 2", drive)


@pytest.mark.parametrize("lost", ["test/1st_manual/02_manual1.gif", "training/mask/22_training_mask.gif"])
def test_a_missing_part_of_a_case_is_named(drive, workspace, lost):
    (drive / lost).unlink()
    with pytest.raises(SystemExit, match=f"lacks {(drive / lost).stem}."):
        slender("convert drive {} --id 1", drive)
    assert not list(workspace.raw.iterdir())


def test_another_set_is_refused(drive):
    with pytest.raises(SystemExit, match="no file of CHASE_DB1, such as Image_01L"):
        slender("convert chase {} --id 1", drive)


def test_kipa22_from_two_archives_gets_the_papers_weights(workspace, capsys):
    for number in (0, 1, 69, 70, 99):
        half = workspace.directory / ("train" if number < 70 else "test")
        save(half / f"image/{number}.nii.gz", volume(STACK + number))
        if number < 70:
            save(half / f"label/{number}.nii.gz", volume(KIDNEY))
    slender(
        "convert kipa22 {} {} --id 22",
        packed(workspace.directory / "train"),
        packed(workspace.directory / "test"),
    )
    dataset = workspace.raw / "Dataset022_KiPA22"
    description = read_json(dataset / "dataset.json")
    assert description["labels"] == {"background": 0, "vein": 1, "kidney": 2, "artery": 3, "tumour": 4}
    assert resolve_class_weights(None, description["labels"]) == pytest.approx(KIDNEY_WEIGHTS)
    assert (description["channel_names"], description["unit"]) == ({"0": "CT"}, "mm")
    assert names(dataset / "imagesTs") == ["70_0000", "99_0000"]
    assert np.array_equal(voxels(dataset / "imagesTr/69_0000.nii.gz"), STACK + 69)
    assert np.array_equal(voxels(dataset / "labelsTr/69.nii.gz"), KIDNEY)
    assert geometry(dataset / "labelsTr/69.nii.gz") == pytest.approx(geometry(volume(STACK)), abs=1e-6)
    assert "95 of the 100 published cases were not found" in capsys.readouterr().out
    verify(dataset)


def test_stare_from_a_folder_of_its_tar_files(workspace):
    for folder, suffix, header, pixels in (
        ("stare-images", "", b"P6", RGB),
        ("labels-ah", ".ah", b"P5", 255 * MASK),
        ("labels-vk", ".vk", b"P5", 255 - 255 * MASK),
    ):
        for number in (5, 44, 77):
            content = gzip.compress(header + b" 16 12 255\n" + pixels.tobytes())
            save(workspace.directory / "downloads" / folder / f"im{number:04d}{suffix}.ppm.gz", content)
        packed(workspace.directory / "downloads" / folder, "tar")
    slender("convert stare {} --id 1", workspace.directory / "downloads")
    dataset = workspace.raw / "Dataset001_STARE"
    assert (names(dataset / "labelsTs"), names(dataset / "fovTr")) == (["im0005"], ["im0044", "im0077"])
    assert np.array_equal(picture(dataset / "observer2Tr/im0044.png"), 1 - MASK)


def everything_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.mark.parametrize(
    "name", ["../../../../out.png", "a/../../out.png", "..\\..\\out.png", "C:/out.png", "{}/out.png"]
)
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_cannot_write_outside_its_folder(workspace, kind, name):
    name, archive = name.format(workspace.directory), workspace.directory / f"a.{kind}"
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr(name, "")
    else:
        with tarfile.open(archive, "w") as file:
            file.addfile(tarfile.TarInfo(name))
    with pytest.raises(SystemExit, match="would lie outside its folder"):
        slender("convert chase {} --id 1", archive)
    assert everything_in(workspace.directory) == [archive.name, "raw"]


def test_a_link_in_an_archive_is_not_followed(workspace):
    link = tarfile.TarInfo("door")
    link.type, link.linkname = tarfile.SYMTYPE, str(workspace.directory)
    with tarfile.open(workspace.directory / "a.tar", "w") as file:
        file.addfile(link)
        file.addfile(tarfile.TarInfo("door/out.png"), io.BytesIO())
    with pytest.raises(SystemExit, match="holds no file of"):
        slender("convert chase {} --id 1", workspace.directory / "a.tar")
    assert everything_in(workspace.directory) == ["a.tar", "raw"]


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_an_archive_past_the_limit_is_refused_from_its_headers(workspace, kind):
    archive = workspace.directory / f"a.{kind}"
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr("a.png", "")
            file.filelist[0].file_size = archives.MAX_BYTES + 1
    else:
        member = tarfile.TarInfo("a.png")
        member.size = archives.MAX_BYTES + 1
        archive.write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(SystemExit, match="past the limit of 50 GB"):
        slender("convert chase {} --id 1", archive)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_download_that_was_cut_short_is_named(drive, kind):
    with open(archive := packed(drive, kind), "r+b") as file:  # noqa: PTH123
        file.truncate(1500)
    with pytest.raises(SystemExit, match=r"Cannot unpack .*DRIVE\..* cut short"):
        slender("convert drive {} --id 1", archive)
