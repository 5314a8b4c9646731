"""`slender evaluate`, on files as people and nnU-Net save them."""

import json
import math
import shutil
import subprocess
import sys
import tracemalloc

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO, NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient
from results import dice_after, label, probabilities, save, write_json
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score
from workspace import slender

from nnunetv2_slender.datasets.reading import read_image


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("pred", "ref"):
        (tmp_path / name).mkdir()


@pytest.fixture
def evaluate(tmp_path):
    def run(options="", folders="pred ref"):
        slender(f"evaluate {folders} --json scores.json {options}")
        return json.loads((tmp_path / "scores.json").read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def pair(tmp_path):
    def write(prediction, reference, name="a"):
        save(tmp_path / "pred" / f"{name}.png", prediction)
        save(tmp_path / "ref" / f"{name}.png", reference)

    return write


def block(shift=(0, 0, 0)):
    volume = np.zeros((12, 14, 16), np.uint8)
    volume[3:6, 4:8, 2:9] = 1
    return np.roll(volume, shift, (0, 1, 2))


def test_the_table_and_the_json(pair, evaluate, tmp_path, capsys):
    pair(label(4), label(), "a")
    pair(label(20), label(), "b")
    assert list(evaluate()["mean"]) == ["1", "2"]
    write_json(tmp_path / "dataset.json", {"labels": {"background": 0, "artery": 1, "vein": 2}})
    scores = evaluate("--cases")
    assert " ".join(scores["cases"]["a"]["vein"]) == (
        "dice iou hd hd95 avd nsd cldice betti0_error betti1_error betti2_error "
        "accuracy sensitivity specificity precision auc_roc auc_pr"
    )
    assert scores["cases"]["b"]["artery"]["hd"] == 20
    assert scores["mean"]["artery"]["dice"] == pytest.approx((dice_after(4) + dice_after(20)) / 2)
    assert scores["pooled"]["artery"]["dice"] == pytest.approx(dice_after(12))
    output = capsys.readouterr().out
    assert "HD95 (px)" in output
    assert f"{dice_after(20):.4f}" in output


def test_it_runs_without_torch(pair):
    pair(label(4), label())
    code = "import sys; from nnunetv2_slender.cli import main; main(); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "evaluate", "pred", "ref"], text=True)
    assert "clDice" in output
    assert not {"torch", "matplotlib"} & set(output.split())


def test_a_missed_class_counts_and_an_absent_one_does_not(pair, evaluate, capsys):
    only_first = label() == 1
    pair(label(), label(), "found")
    pair(only_first, label(), "lost")
    pair(label(), only_first, "invented")
    pair(only_first, only_first, "absent")
    scores, diagonal = evaluate(), math.hypot(32, 48)
    assert set(scores["cases"]["absent"]["2"].values()) == {None}
    for case in ("lost", "invented"):
        figures = scores["cases"][case]["2"]
        assert [figures[key] for key in ("dice", "hd95", "avd")] == pytest.approx([0, diagonal, diagonal])
    assert scores["missed"] == {"1": [], "2": ["invented", "lost"]}
    assert (scores["mean"]["2"]["dice"], scores["mean"]["2"]["hd"]) == pytest.approx(
        (1 / 3, 2 * diagonal / 3)
    )
    assert scores["mean"]["1"]["dice"] == 1
    assert "invented, lost" in capsys.readouterr().out


def test_regions_and_the_ignore_label(pair, evaluate, tmp_path):
    labels = {"background": 0, "both": [1, 2], "second": 2, "ignore": 3}
    write_json(tmp_path / "dataset.json", {"labels": labels})
    reference, prediction = label(), np.where(label() == 2, 1, label())
    reference[:, 30:], prediction[:, 35:] = 3, 2
    pair(prediction, reference)
    regions = np.stack([prediction > 0, prediction == 2])[:, None].astype(np.float32)
    np.savez(tmp_path / "pred" / "a.npz", probabilities=regions)
    scores = evaluate()["mean"]
    assert list(scores) == ["both", "second"]
    assert [scores["both"][key] for key in ("dice", "hd", "cldice", "betti0_error", "auc_pr")] == [
        1,
        0,
        1,
        0,
        1,
    ]
    assert scores["second"]["accuracy"] == pytest.approx(1 - 3 * 26 / (32 * 30))
    assert scores["second"]["auc_roc"] == 0.5


@pytest.mark.parametrize("reader", [SimpleITKIO, NibabelIO, SimpleITKIOWithReorient, NibabelIOWithReorient])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_every_reader_and_axis_order_gives_the_same_millimetres_and_aucs(evaluate, tmp_path, reader, axes):
    affine = np.diag([-0.5, 0.7, -3, 1])[:, [*axes, 3]]
    for name, volume in (("ref/a", block()), ("moved", block((2, 0, 3)))):
        nibabel.save(nibabel.Nifti1Image(volume.T.transpose(axes), affine), f"{name}.nii.gz")
    # What nnU-Net saves: the probabilities as its reader sees the volume, and the mask written back.
    mask, properties = reader().read_seg("moved.nii.gz")
    reader().write_seg(mask[0], "pred/a.nii.gz", properties)
    np.savez_compressed("pred/a.npz", probabilities=(stored := probabilities(mask[0], classes=2)))
    scores = evaluate()
    assert (scores["unit"], scores["notes"], scores["nsd_tolerance"]) == ("mm", [], {"a": 3})
    assert scores["mean"]["1"]["hd"] == pytest.approx(math.hypot(2 * 3, 3 * 0.5))
    true = reader().read_seg("ref/a.nii.gz")[0].ravel()
    assert scores["mean"]["1"]["auc_roc"] == pytest.approx(roc_auc_score(true, stored[1].ravel()))


@pytest.mark.parametrize("ending", [".nii.gz", ".mha"])
def test_pictures_in_medical_formats_have_their_spacing(evaluate, ending):
    for name, pixels in (("pred", label(4)), ("ref", label())):
        image = sitk.GetImageFromArray(pixels)
        image.SetSpacing((0.25, 2))
        sitk.WriteImage(image, f"{name}/a{ending}")
    figures = evaluate()["mean"]["1"]
    assert (figures["hd"], figures["betti2_error"]) == (1, None)


def test_a_tiff_stack_has_the_spacing_of_the_raw_folders_sidecar(workspace, evaluate):
    raw, copied = workspace.raw / "Dataset003_T", workspace.preprocessed / "Dataset003_T" / "gt_segmentations"
    copied.mkdir(parents=True)
    tifffile.imwrite(copied / "a.tif", block())
    tifffile.imwrite("pred/a.tif", block((2, 0, 0)))
    write_json(workspace.directory / "pred" / "a.json", {"spacing": [1, 1, 1]})
    scores = evaluate(folders=f"pred {copied}")
    assert (scores["mean"]["1"]["hd"], scores["unit"]) == (2, "voxels")
    write_json(raw / "labelsTr" / "a.json", {"spacing": [5, 1, 1]})
    scores = evaluate("--unit um", f"pred {copied}")
    assert (scores["mean"]["1"]["hd"], scores["unit"]) == (10, "um")
    assert evaluate("--spacing 7 1 1", f"pred {copied}")["mean"]["1"]["hd"] == 14


@pytest.mark.parametrize(("predicted", "true"), [(1, 255), (255, 1), (254, 255)])
@pytest.mark.parametrize("options", ["", "--labels vessel=1", "--labels vessel=255", "--threshold 127"])
def test_one_class_may_be_saved_as_1_or_white(pair, evaluate, predicted, true, options):
    pair((label(4) > 0) * predicted, (label() > 0) * true)
    [figures] = evaluate(options)["mean"].values()
    assert figures["dice"] == pytest.approx(dice_after(4))


def test_suffixes_junk_and_references_without_a_prediction(evaluate, tmp_path):
    for name in ("é 1.5", "b", "c"):
        save(tmp_path / "ref" / f"{name}_mask.gif", label())
    for name in ("é 1.5", "b"):
        save(tmp_path / "pred" / f"{name}_pred.PNG", label(4))
    for junk in ("summary.json", "._b_pred.png", "Thumbs.db", "b_pred.pkl"):
        (tmp_path / "pred" / junk).write_text("junk")
    scores = evaluate()
    assert list(scores["cases"]) == ["b", "é 1.5"]
    assert "c_mask" in scores["notes"][0]


def test_aucs_of_only_some_cases_give_no_mean(pair, evaluate, tmp_path):
    pair(label(4), label(), "a")
    pair(label(4), label(), "b")
    np.savez("pred/a.npz", probabilities=np.asfortranarray(stored := probabilities(label(4))))
    scores = evaluate()
    assert scores["cases"]["a"]["2"]["auc_roc"] == pytest.approx(
        roc_auc_score(label().ravel() == 2, stored[2].ravel())
    )
    assert scores["mean"]["2"]["auc_roc"] is scores["pooled"]["2"]["auc_roc"] is None
    assert "probabilities for b" in scores["notes"][0]


def test_pooling_many_cases_takes_no_more_memory_than_a_few(pair, evaluate):
    def peak(cases):
        for i in range(cases):
            pair(label(4), label(), f"case{i}")
            np.savez(f"pred/case{i}.npz", probabilities=probabilities(label(4)))
        tracemalloc.start()
        assert evaluate()["pooled"]["1"]["auc_roc"] > 0.9
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(20)
    assert peak(100) < few + 40e6  # Keeping the 80 more would take 160 MB.


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"softmax": probabilities(label())}, "no array named probabilities"),
        ({"probabilities": probabilities(label().T)}, "their shape is"),
        ({"probabilities": probabilities(label()) - 1}, "between 0 and 1"),
        ({"probabilities": probabilities(label())[:2]}, "do not fit the labels"),
    ],
)
def test_unusable_probabilities_cost_only_the_aucs(pair, evaluate, arrays, reason):
    pair(label(), label())
    np.savez("pred/a.npz", **arrays)
    scores = evaluate()
    assert (scores["mean"]["1"]["dice"], scores["mean"]["1"]["auc_roc"]) == (1, None)
    assert reason in scores["notes"][0]


@pytest.mark.parametrize(
    ("description", "names"),
    [({"training": []}, ["1", "2"]), ({"labels": {"0": "Background", "1": "a", "2": "b"}}, ["a", "b"])],
)
def test_other_programs_dataset_json(pair, evaluate, tmp_path, description, names):
    pair(label(), label())
    write_json(tmp_path / "dataset.json", description)
    assert list(evaluate()["mean"]) == names


def test_a_white_prediction_is_not_the_ignore_label(pair, evaluate):
    pair((label() > 0) * 255, np.where(label() == 2, 255, label()))
    assert evaluate("--labels vessel=1,ignore=255")["mean"]["vessel"]["dice"] == 1


@pytest.mark.parametrize(
    ("header_unit", "shear", "options", "expected"),
    [("micron", 0, "--unit um", 4), ("micron", 0, "", 0.004), ("mm", 0, "--unit um", 4), ("mm", 0.3, "", 4)],
)
def test_nifti_units_shear_and_scaled_ids(evaluate, header_unit, shear, options, expected):
    affine = np.diag([2.0, 1, 1, 1])
    affine[1, 2] = shear
    for name, volume in (("pred", block((0, 0, 2))), ("ref", block())):
        volume[-1, -1, -1] = 3
        image = nibabel.Nifti1Image(volume.T * 1.00002, affine)
        image.header.set_xyzt_units(header_unit)
        nibabel.save(image, f"{name}/a.nii.gz")
    assert evaluate(options)["mean"]["1"]["hd"] == pytest.approx(expected)


def test_a_grey_threshold_does_not_empty_probabilities(evaluate, tmp_path):
    tifffile.imwrite("pred/a.tif", label().astype(np.float32) / 2)
    save(tmp_path / "ref" / "a.jpg", (label() > 0) * 255)
    with pytest.raises(SystemExit, match="runs from 0 to 1"):
        evaluate("--threshold 127")


BAD = {
    "no partner": (
        lambda t: (t / "ref/a.png").rename(t / "ref/b.png"),
        "",
        "Predictions without a reference: a.png",
    ),
    "nothing": (lambda t: (t / "pred/a.png").unlink(), "", "holds no image"),
    "size": (lambda t: save(t / "ref/a.png", label()[1:]), "", r"pred.a.png and ref.a.png differ in size"),
    "cut short": (lambda t: (t / "pred/a.png").write_bytes(b"\x89PNG"), "", "Cannot read pred.a.png"),
    "soft": (
        lambda t: save(t / "ref/a.png", np.arange(32 * 48).reshape(32, 48) % 256),
        "",
        "--threshold 127",
    ),
    "other values": (
        lambda t: save(t / "ref/a.png", 100 * label()),
        "",
        "values 1, 2, but the references 100, 200",
    ),
    "stray": (lambda t: None, "--labels artery=1", "has the values 2, but the labels have 0, 1"),
    "other class": (
        lambda t: save(t / "ref/a.png", label() == 1),
        "--labels vein=2",
        "ref.a.png has the values 1",
    ),
    "spacing": (lambda t: None, "--spacing 1 1 1", "a positive number for each of Y, X"),
    "fov": (lambda t: save(t / "fov/a.png", 0 * label()), "--fov fov", "is empty"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named(pair, evaluate, tmp_path, case):
    spoil, options, message = BAD[case]
    pair(label(4), label())
    spoil(tmp_path)
    with pytest.raises(SystemExit, match=message):
        evaluate(options)


def test_the_second_observer_of_chase_and_aucs_on_its_masks(data, workspace, evaluate):
    slender("convert chase {} --id 1", data / "CHASE_DB1")
    dataset = workspace.raw / "Dataset001_CHASE_DB1"
    inside = {}
    for path in sorted((dataset / "labelsTs").iterdir()):
        second = shutil.copy(data / "CHASE_DB1" / f"{path.stem}_2ndHO.png", "pred")
        true, fov, mask = (
            read_image(workspace.directory / p).pixels[..., 0] > 0
            for p in (path, dataset / "fovTs" / path.name, second)
        )
        soft = ndimage.gaussian_filter(mask.astype(np.float32), 1.5)
        np.savez(second.replace(".png", ".npz"), probabilities=np.stack([1 - soft, soft])[:, None])
        inside[path.stem] = true[fov], soft[fov]
    scores = evaluate(f"--fov {dataset}/fovTs", f"pred {dataset}/labelsTs")
    pooled, first = scores["pooled"]["vessel"], scores["cases"]["Image_11L"]["vessel"]
    assert round(pooled["dice"], 3) == 0.797
    case = dataset / "labelsTs" / "Image_11L.png"
    second = read_image(data / "CHASE_DB1" / "Image_11L_2ndHO.png").pixels[..., 0]
    save(workspace.directory / "whole" / case.name, second > 0)
    summary = compute_metrics(str(case), f"whole/{case.name}", NaturalImage2DIO(), [1])["metrics"][1]
    whole = evaluate(folders=f"whole {dataset}/labelsTs")["mean"]["vessel"]
    assert (whole["dice"], whole["iou"]) == pytest.approx((summary["Dice"], summary["IoU"]), abs=1e-12)
    # scikit-learn computes in the scores' own type.
    inside = {name: (true, soft.astype(float)) for name, (true, soft) in inside.items()}
    together = [np.concatenate(side) for side in zip(*inside.values(), strict=True)]
    for key, reference in (("auc_roc", roc_auc_score), ("auc_pr", average_precision_score)):
        assert first[key] == pytest.approx(reference(*inside["Image_11L"]), abs=1e-9)
        assert pooled[key] == pytest.approx(reference(*together), abs=1e-4)
