"""`slender predict`, held to `nnUNetv2_predict` on the same images in nnU-Net's own form."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
from files import geometry, imagej, save, series, volume, voxels
from PIL import Image
from skimage import measure
from workspace import FINAL, PHANTOMS, TINY, Workspace, edit_checkpoint, read_json, slender

from nnunetv2_slender.comparison.digests import digest
from nnunetv2_slender.datasets.phantom import kidney_phantom

pytestmark = pytest.mark.slow

STOCK = "nnUNetv2_predict -d 1 -tr nnUNetTrainerCMR -p test -device cpu -npp 0 -nps 0"
SCAN = kidney_phantom(7, size=32).image.pixels[:20, :24, :, 0]
PHOTO = np.dstack([(SCAN[z] - 800) // 4 for z in (8, 10, 12)]).astype(np.uint8)


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture)


def edit(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


@pytest.fixture(scope="session")
def photos_once(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("photos"))
    for number in range(5):
        save(space.directory / f"images/{number}.jpg", np.roll(PHOTO, number, 0))
        save(space.directory / f"labels/{number}.png", np.roll(PHOTO[..., 1] > 90, number, 0))
    space.call("slender convert pairs images labels --id 1 --labels vessel=1")
    space.call("nnUNetv2_plan_and_preprocess -d 1 -c 2d -np 1 -npfp 1", nnUNet_n_proc_DA="1")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in space.variables.items():
            patch.setenv(name, value)
        for fold in (0, 2):
            space.untrained(f"{TINY} --mirroring on --seed 0", configuration="2d", fold=fold)
    return space


@pytest.fixture
def photos(photos_once, workspace):
    shutil.copytree(photos_once.directory, workspace.directory, dirs_exist_ok=True)
    save(workspace.directory / "new/a.png", PHOTO)
    return workspace


def predict(space, options="", model="1"):
    return space.call(f"slender predict {model} -i new -o out -device cpu {options}")


def test_photographs_as_they_are_give_nnunets_masks_under_their_own_names(photos):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "œil v1.2.JPG": lambda path: Image.fromarray(np.rot90(PHOTO)).save(path, exif=exif),
        "alpha.png": np.dstack([PHOTO[::-1], np.full(PHOTO.shape[:2], 255, np.uint8)]),
        "Thumbs.db": b"",
        "notes.txt": b"",
    }
    for name, content in files.items():
        save(photos.directory / "new" / name, content)
    upright = {
        "a": PHOTO,
        "alpha": PHOTO[::-1],
        "œil v1.2": np.rot90(pixels(photos.directory / "new/œil v1.2.JPG"), -1),
    }
    for name, content in upright.items():
        save(photos.directory / "stock" / f"{name}_0000.png", content)
    photos.call(f"{STOCK} -c 2d -f 0 2 -i stock -o expected --save_probabilities")

    output = predict(photos, "--probabilities")
    assert "folds 0, 2" in output
    assert "we read: notes.txt\n" in output
    for name, photo in upright.items():
        expected, out = pixels(photos.directory / "expected" / f"{name}.png"), photos.directory / "out"
        assert 0.02 < expected.mean() < 0.98
        assert np.array_equal(pixels(out / f"{name}.png"), 255 * expected)
        assert np.array_equal((pixels(out / "overlays" / f"{name}.png") != photo).any(axis=-1), expected)
    ours, theirs = (
        np.load(photos.directory / folder / "a.npz")["probabilities"] for folder in ("out", "expected")
    )
    assert np.array_equal(ours, theirs)

    photos.call("slender evaluate out expected --json scores.json")
    assert read_json(photos.directory / "scores.json")["mean"]["vessel"]["dice"] == 1

    photos.call(f"{STOCK} -c 2d -f 2 -i stock -o plain --disable_tta")
    predict(photos, "-f 2 --no-mirroring --overwrite")
    assert np.array_equal(
        pixels(photos.directory / "out/a.png"), 255 * pixels(photos.directory / "plain/a.png")
    )
    assert not (photos.directory / "out/a.npz").exists()


def test_an_archive_is_predicted_and_nan_gives_no_mask_with_any_trainer(photos):
    shutil.make_archive(photos.directory / "new", "zip", photos.directory, "new")
    assert "Wrote 1 mask" in predict(photos, "-i new.zip -o unzipped")

    model = photos.untrained(f"{TINY} --mirroring on --seed 0", "nnUNetTrainerBaseline", "2d")
    with edit_checkpoint(model / "fold_0" / FINAL) as checkpoint:
        for weights in checkpoint["network_weights"].values():
            weights.fill_(torch.nan)
        checkpoint["trainer_name"] = "nnUNetTrainer"
    with pytest.raises(SystemExit, match="output is NaN"):
        predict(photos, model=model)
    assert not (photos.directory / "out").exists()


def test_a_bad_file_stops_no_other_and_no_mask_is_replaced_unasked(photos):
    save(photos.directory / "new/0 grey.png", PHOTO[..., 0])
    save(photos.directory / "new/b.jpg", b"cut short")
    with pytest.raises(
        SystemExit, match=r"2 of 3 cases.*\n0 grey: .*takes a picture with 3 channels.\nb: Cannot read"
    ):
        predict(photos)
    mask = photos.directory / "out/a.png"
    predicted = mask.read_bytes()
    mask.write_bytes(b"corrected by the user")
    with pytest.raises(SystemExit, match="already holds masks of a"):
        predict(photos)

    (photos.directory / "new/0 grey.png").unlink()
    save(photos.directory / "new/b.jpg", PHOTO)
    assert "Wrote 1 mask" in predict(photos, "--continue")
    assert mask.read_bytes() == b"corrected by the user"
    assert "Wrote 2 mask" in predict(photos, "--overwrite")
    assert mask.read_bytes() == predicted


def test_stored_postprocessing_is_applied_until_the_model_changes(photos):
    [model] = photos.results.glob("*/*__2d")
    digests = {f"fold_{n}/{FINAL}": digest(model / f"fold_{n}/{FINAL}") for n in (0, 2)}
    stored = {"steps": [{"label": "vessel", "kind": "specks", "size": 4}], "cases": 2, "learnt_from": digests}
    save(model / "slender_postprocessing.json", json.dumps(stored))

    def mask(options, said=""):
        assert said in predict(photos, f"--overwrite {options}")
        return pixels(photos.directory / "out/a.png") > 0

    plain = mask("--no-postprocessing")
    pieces = measure.label(plain)
    expected = plain & (np.bincount(pieces.ravel())[pieces] > 4)
    assert expected.sum() < plain.sum()
    assert np.array_equal(mask("", "vessel: drop pieces of up to 4"), expected)
    shutil.copy(model / "fold_0" / FINAL, model / "fold_2")
    assert np.array_equal(mask("", "has been trained since"), mask("--no-postprocessing"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-i raw", "holds no image"),
        ("-i nowhere", "does not exist"),
        ("-o new --overwrite", "The images lie in new"),
        ("-o new/a.png", "is a file"),
        ("-f 1", "Choose from: 0, 2"),
        ("-chk checkpoint_best.pth", f"give -chk {FINAL}"),
        ("-tr nnUNetTrainerBoT", "Choose from: nnUNetTrainerCMR"),
        ("--spacing 1 1", "Leave out --spacing"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_written(photos, options, message):
    with pytest.raises(SystemExit, match=message):
        predict(photos, options)
    assert not (photos.directory / "out").exists()
    assert np.array_equal(pixels(photos.directory / "new/a.png"), PHOTO)


def test_a_damaged_checkpoint_and_several_runs_are_named(photos):
    [model] = photos.results.glob("*/*__2d")
    (model / "fold_2" / FINAL).write_bytes(b"cut short")
    with pytest.raises(SystemExit, match="Cannot load"):
        predict(photos)
    shutil.copytree(model, model.with_name("nnUNetTrainerCMR__other__2d"))
    with pytest.raises(SystemExit, match="Several runs fit"):
        predict(photos)


def test_our_commands_work_under_spawn_and_predict_needs_only_the_models_folder(photos):
    [model] = photos.results.glob("*/*__2d")
    shutil.copytree(model, photos.directory / "copy")
    code = """
import multiprocessing, os
multiprocessing.set_start_method("spawn")
from nnunetv2_slender.cli import main
for command in ("convert pairs images labels --id 2", "check 2", "evaluate labels labels"):
    main(command.split())
for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
    del os.environ[name]
main("predict copy -i new -o out".split())
"""
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=photos.directory,
        env=photos.environment(),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert pixels(photos.directory / "out/a.png").shape == PHOTO.shape[:2]


GRID = {"spacing": (0.5, 0.7, 2.5), "direction": (0, -1, 0, 1, 0, 0, 0, 0, 1)}  # that of `series`


@pytest.fixture
def model(phantoms):
    """Of volumes. It resamples `GRID` a little, and transposes it."""
    folder = phantoms.untrained(f"{TINY} --patch-size 16 16 16")
    plans = read_json(folder / "plans.json")
    plans["configurations"]["3d_fullres"]["spacing"] = [0.8, 2, 0.6]
    edit(folder / "plans.json", **plans | {"transpose_forward": [1, 0, 2], "transpose_backward": [1, 0, 2]})
    return folder


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIOWithReorient"])
def test_volumes_of_any_format_give_nnunets_mask_on_their_own_grid(phantoms, model, reader):
    edit(model / "plans.json", image_reader_writer=reader)
    scan = volume(SCAN, **GRID)
    files = {"nifti.nii": scan, "nrrd.nrrd": scan, "dicom": series(SCAN + 1000)}
    for name, content in files.items():
        save(phantoms.directory / "new" / name, content)
    save(phantoms.directory / "stock/a_0000.nii.gz", scan)
    phantoms.call(f"{STOCK} -c 3d_fullres -f 0 -i stock -o expected")
    expected = voxels(phantoms.directory / "expected/a.nii.gz")
    assert len(np.unique(expected)) > 1

    predict(phantoms)
    for name in ("nifti", "nrrd", "dicom"):
        mask = phantoms.directory / "out" / f"{name}.nii.gz"
        assert (voxels(mask) == expected).mean() > 0.999  # NIfTI rounds the spacing.
        assert geometry(mask) == pytest.approx(geometry(scan), abs=1e-6)
        assert sitk.ReadImage(mask).GetPixelID() == sitk.sitkUInt8
        assert np.ptp(pixels(phantoms.directory / "out/overlays" / f"{name}.png"), axis=-1).any()


def test_volume_is_reoriented_to_orientation_declared_in_dataset_json(phantoms, model):
    scan = volume(SCAN, **GRID)
    save(phantoms.directory / "new/a.nii", scan)
    predict(phantoms, "-o undeclared")
    edit(model / "dataset.json", orientation="PRS")  # the code of GRID
    save(phantoms.directory / "new/sagittal.nii", sagittal := sitk.DICOMOrient(scan, "AIL"))
    predict(phantoms)
    assert np.array_equal(*(voxels(phantoms.directory / name / "a.nii.gz") for name in ("out", "undeclared")))
    expected = sitk.DICOMOrient(sitk.ReadImage(phantoms.directory / "out/a.nii.gz"), "AIL")
    assert np.array_equal(
        voxels(phantoms.directory / "out/sagittal.nii.gz"), sitk.GetArrayFromImage(expected)
    )
    assert geometry(phantoms.directory / "out/sagittal.nii.gz") == pytest.approx(geometry(sagittal), abs=1e-5)


def test_a_stack_needs_a_spacing_in_the_training_cases_unit(phantoms, model):
    save(phantoms.directory / "new/a.tif", SCAN)
    with pytest.raises(SystemExit, match=r"Give --spacing Z Y X in mm\. The training cases have about 4 4 4"):
        predict(phantoms)
    with pytest.raises(SystemExit, match="unit seems wrong"):
        predict(phantoms, "--spacing 2500 1000 500")
    predict(phantoms, "--spacing 2.5 1 0.5")
    expected = voxels(phantoms.directory / "out/a.nii.gz")

    save(phantoms.directory / "new/imagej.tif", imagej(SCAN, pixel=500, unit="um", spacing=2500))
    tifffile.imwrite(phantoms.directory / "new/sidecar.tif", SCAN)
    save(phantoms.directory / "new/sidecar.json", '{"spacing": [2.5, 1, 0.5]}')
    predict(phantoms, "--continue")
    for name in ("a", "imagej", "sidecar"):
        assert np.array_equal(voxels(mask := phantoms.directory / "out" / f"{name}.nii.gz"), expected)
        assert geometry(mask)[:3] == pytest.approx([0.5, 1, 2.5])


def test_headers_that_training_did_not_trust_are_not_trusted(phantoms, model):
    save(phantoms.directory / "new/a.nii", volume(SCAN, spacing=(1, 1, 1)))
    save(phantoms.directory / "labels/a.nii", volume((SCAN > 1100).astype(np.uint8), spacing=(1, 1, 1)))
    phantoms.call("slender convert pairs new labels --id 2 --spacing 2 1 1")
    converted = read_json(phantoms.raw / "Dataset002_Pairs/dataset.json")
    edit(model / "dataset.json", spacing_overrides_headers=converted["spacing_overrides_headers"])
    with pytest.raises(SystemExit, match="Give --spacing"):
        predict(phantoms)
    predict(phantoms, "--spacing 2 1 1")
    assert geometry(phantoms.directory / "out/a.nii.gz")[:3] == [1, 1, 2]


def test_several_classes_in_a_picture_keep_their_ids_and_show_in_colour(phantoms):
    model = phantoms.untrained(f"{TINY} --patch-size 16 16", configuration="2d")
    plans = read_json(model / "plans.json")
    plans["configurations"]["2d"]["spacing"] = [1, 1]
    edit(model / "plans.json", **plans | {"image_reader_writer": "NaturalImage2DIO"})
    edit(model / "dataset.json", file_ending=".png")
    save(phantoms.directory / "new/a_0000.png", SCAN[10])
    phantoms.call(f"{STOCK} -c 2d -f 0 -i new -o expected")
    slender("predict 1 -i {} -o {} -device cpu", phantoms.directory / "new", phantoms.directory / "out")
    expected = pixels(phantoms.directory / "expected/a.png")
    with Image.open(phantoms.directory / "out/a.png") as mask:
        assert np.array_equal(mask, expected)
        assert len(mask.convert("RGB").getcolors()) == len(np.unique(expected)) > 1
        assert np.array_equal(np.asarray(mask.convert("L")) > 60, expected > 0)
    assert (
        read_json(phantoms.directory / "out/dataset.json")["labels"]
        == read_json(phantoms.raw / PHANTOMS / "dataset.json")["labels"]
    )
