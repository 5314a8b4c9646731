"""`slender check`"""

import json
import re
from importlib.metadata import version

import blosc2
import numpy as np
import pytest
from files import GREY, MASK, RGB, palette, save, volume
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import measure
from workspace import PHANTOMS, TINY, read_json, slender

from nnunetv2_slender.checking import blocks
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.metrics.width import widths


def row(output, name):
    """The cells of each table's row that begins with the name."""
    return [
        re.split(r" {2,}", line.strip())[1:] for line in output.splitlines() if line.startswith(f"{name} ")
    ]


def test_the_install(workspace):
    output = workspace.call("slender check")
    assert re.search(rf"nnU-Net +{re.escape(version('nnunetv2'))}", output)
    assert "finds nnUNetTrainerCMR" in output
    assert str(workspace.results) in output
    assert "All is in place" in output


def test_every_fault_of_the_install_is_named_with_its_remedy(workspace):
    with pytest.raises(SystemExit) as stop:
        workspace.call("slender check", nnUNet_raw="", nnUNet_results="~/results", nnUNet_extTrainer="")
    for remedy in (
        "export nnUNet_raw=",
        "$Env:nnUNet_raw =",
        "nnUNet_results must be a whole path",
        "Install the",
    ):
        assert remedy in str(stop.value)


@pytest.mark.slow
def test_a_real_step_reports_time_and_memory_and_touches_no_results(phantoms, capsys):
    slender(f"plan 1 --name tiny {TINY} --epochs 100 --iterations 3 --checkpointing on")
    with pytest.raises(SystemExit, match=r"nnUNetTrainerCRM was found\. Did you mean nnUNetTrainerCMR"):
        slender("check 1 -p tiny -tr nnUNetTrainerCRM -tr nnUNetTrainerCMR -device cpu")
    [[device, step, _, memory, fold]] = row(capsys.readouterr().out, "nnUNetTrainerCMR")
    seconds = float(fold.split()[0]) * {"s": 1, "min": 60}[fold.split()[1]]
    assert seconds == pytest.approx(300 * float(step.removesuffix(" s")), rel=0.02)
    assert device == "cpu"
    assert re.fullmatch(r"\d+\.\d GB, checkpointed", memory)
    assert not phantoms.results.exists()


@given(st.integers(1, 9), st.sampled_from([2, 3]), st.floats(0.1, 3))
def test_a_bar_has_its_width(width, dims, spacing):
    mask = np.zeros((14,) * (dims - 1) + (60,), bool)
    mask[(slice(2, 2 + width),) * (dims - 1)] = True
    voxels, lengths = widths(mask, [spacing] * dims)
    assert (np.median(voxels), np.median(lengths)) == pytest.approx((width, width * spacing))


@pytest.mark.parametrize("radius", [3, 6])
def test_an_oblique_tube_has_its_width_in_anisotropic_voxels(radius):
    spacing = np.array([1.5, 0.5, 0.5])
    points = np.moveaxis(np.indices((30, 90, 90)), 0, -1) * spacing - 22
    mask = np.linalg.norm(np.cross(points, np.array([1, 2, 2]) / 3), axis=-1) <= radius
    assert np.median(widths(mask, spacing)[1]) == pytest.approx(2 * radius, abs=spacing.max())


def test_pictures_get_their_widths_and_a_contact_sheet(convert, workspace):
    label = np.zeros((60, 80), np.uint8)
    label[10], label[30:36] = 1, 2
    names = ("$a^$.png", "血管.png")
    options = "--labels '[red]artery=1,vein=2' --spacing 2 2 --unit um"
    convert(dict.fromkeys(names, 0 * label), dict.fromkeys(names, label), options)
    output = workspace.call("slender check 5")
    assert row(output, "[red]artery") == [["2", "1.0 px, 2 um", "100%"]]
    assert row(output, "vein") == [["2", "6.0 px, 12 um", "0%"]]
    assert "does not resample pictures" in output
    with Image.open(workspace.directory / "Dataset005_Pairs_check.png") as sheet:
        red, green, blue = np.asarray(sheet.convert("RGB"), int).T
    assert np.mean((blue > 170) & (red < 50) & (green < 120)) > 0.01  # the vein, over black
    assert not workspace.preprocessed.exists()


def test_a_huge_label_is_measured_in_a_block_around_each_class(monkeypatch):
    monkeypatch.setattr(blocks, "MOST_VOXELS", 1000)
    ids = np.zeros((40, 50, 60), np.uint8)
    ids[1, 2, 3], ids[38:, 45:, 20:23] = 1, 2
    found = list(blocks.blocks(ids, [1] * 3, [1] * 3, Labelling({"a": [1], "b": [2], "c": [3]})))
    assert [(block.names, block.ids.sum()) for block in found] == [(["a"], 1), (["b"], 60)]
    assert all(500 < block.ids.size <= 1000 for block in found)


@pytest.mark.slow
def test_a_diagonal_vessel_that_resampling_breaks_is_spared_by_the_printed_commands(convert, workspace):
    label = np.zeros((24, 24, 24), np.uint8)
    label[np.diag_indices(24, 3)] = 1
    label[:10, 12:, 12:] = 2
    spacings = {"a": 1, "b": 1, "c": 1, "coarse": 1.3, "fine": 0.8}
    grids = {f"{case}.nii": {"spacing": (s, 1.1 * s, 1.2 * s)} for case, s in spacings.items()}
    files = (
        {name: volume(array, **grid) for name, grid in grids.items()} for array in (50 + 50 * label, label)
    )
    convert(*files, "--labels vessel=1,organ=2")
    quick = {"nnUNet_n_proc_DA": "1"}
    workspace.call("nnUNetv2_plan_and_preprocess -d 5 -c 3d_fullres -np 1 -npfp 1", **quick)

    def pieces_trained_on(plans):
        dataset = workspace.preprocessed / "Dataset005_Pairs"
        data = (
            dataset / read_json(dataset / f"{plans}.json")["configurations"]["3d_fullres"]["data_identifier"]
        )
        return {
            case: measure.label(blosc2.open(data / f"{case}_seg.b2nd")[:][0] == 1).max() for case in spacings
        }

    output = workspace.call("slender check 5")
    [_, broken, spared], before = row(output, "vessel"), pieces_trained_on("nnUNetPlans")
    assert (broken[0], broken[-1], spared[-1], row(output, "organ")[1][-1]) == (
        "2",
        "damaged",
        "kept",
        "kept",
    )
    assert broken[3].startswith(f"2 > {before['coarse'] + before['fine']} > ")
    assert before["coarse"] > 1

    plan, preprocess = re.findall(r"^  (\S.*)", output, re.MULTILINE)
    assert preprocess in workspace.call(plan)
    with pytest.raises(SystemExit, match=f"not preprocessed yet. Run:\n  {preprocess}"):
        workspace.call("nnUNetv2_train 5 3d_fullres 0 -tr nnUNetTrainerCMR -p fine -device cpu")
    workspace.call(f"{preprocess} -np 1")
    assert pieces_trained_on("fine") == dict.fromkeys(spacings, 1)
    assert pieces_trained_on("nnUNetPlans") == before
    assert "damaged" not in workspace.call("slender check 5 -p fine")
    slender(f"plan 5 --name tiny --base fine {TINY} --patch-size 32 32 32")
    assert "Mean Validation" in workspace.call(
        "nnUNetv2_train 5 3d_fullres 0 -tr nnUNetTrainerCMR -p tiny -device cpu"
    )


def test_a_new_spacing_gets_its_own_data_and_strides(phantoms):
    phantoms.edit("nnUNetPlans", transpose_forward=[2, 0, 1])
    slender("plan 1 --name a --spacing 1 2 8")
    slender("plan 1 --name b --spacing 1 2 4")
    stock, a, b = (phantoms.plans(name)["configurations"] for name in ("nnUNetPlans", "a", "b"))
    assert a["3d_fullres"]["spacing"] == [8, 1, 2]
    assert a["3d_fullres"]["architecture"]["arch_kwargs"]["strides"][1] == [1, 2, 1]
    assert len({each["3d_fullres"]["data_identifier"] for each in (stock, a, b)}) == 3
    assert a["2d"] == stock["2d"]


@pytest.mark.parametrize(
    ("spacing", "message"),
    [
        ("1", "Give 2 for 2d, 3 for 3d"),
        ("0 1 1", "positive"),
        ("1e-3 1e-3 1e-3", "unit right"),
        ("900 900 900", "unit right"),
    ],
)
def test_a_senseless_spacing_is_refused(phantoms, spacing, message):
    with pytest.raises(SystemExit, match=message):
        slender(f"plan 1 --name a --spacing {spacing}")


def test_volumes_that_are_not_resampled(phantoms):
    assert "resamples none" in phantoms.call(f"slender check {PHANTOMS} --cases 2 --sheet out/sheet.png")
    with pytest.raises(SystemExit, match=r"sheet\.png exists"):
        phantoms.call("slender check 1 --sheet out/sheet.png")


GOOD = {
    "channel_names": {"0": "grey"},
    "labels": {"background": 0, "road": 1},
    "numTraining": 1,
    "file_ending": ".png",
}
TEXT = json.dumps(GOOD, indent=2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dataset.json": TEXT.encode("utf-8-sig")}, "without a byte-order mark"),
        ({"dataset.json": TEXT.encode("utf-16")}, "Save it as UTF-8"),
        ({"dataset.json": TEXT.replace("road", "Straße").encode("cp1252")}, "Save it as UTF-8"),
        ({"dataset.json": TEXT.replace('".png"', '".png",')}, "not valid JSON.*line 1[01]"),
        ({"dataset.json": TEXT.replace('"road": 1', '"road": 255')}, "are 0, 255"),
        ({"dataset.json": TEXT.replace('"background": 0', '"0": "background"')}, "map names to ids"),
        ({"dataset.json": json.dumps(GOOD | {"numTraining": 2})}, "is 2, but there are 1"),
        ({"dataset.json": json.dumps(GOOD | {"numTraining": "1"})}, "numTraining: .*integer"),
        ({"dataset.json": json.dumps(GOOD | {"file_ending": ".jpg"})}, "no file of .*'.jpg'"),
        ({"dataset.json": TEXT.replace("channel_names", "channels")}, "channel_names: Field required"),
        ({"dataset.json": TEXT.replace('"road": 1', '"ignore": 1, "road": 2')}, "must have the highest id"),
        ({"dataset.json": TEXT.replace('"road": 1', '"road": [1, 2], "line": 2')}, "regions_class_order"),
        ({"imagesTr/a_0000.png": RGB}, "3 channels, but dataset.json names 1"),
        ({"imagesTr/b.png": GREY}, "named CASE_0000.png"),
        ({"imagesTr/b_0000.png": GREY}, "lacks b.png"),
        ({"labelsTr/a.png": 255 * MASK}, "values that dataset.json lacks: 255"),
        ({"labelsTr/a.png": palette(MASK)}, "in colour"),
    ],
)
def test_what_nnunet_would_stumble_over_is_named(workspace, files, message):
    for name, content in (
        {"dataset.json": TEXT, "imagesTr/a_0000.png": GREY, "labelsTr/a.png": MASK} | files
    ).items():
        save(workspace.raw / "Dataset003_Own" / name, content)
    with pytest.raises(SystemExit, match=message):
        workspace.call("slender check 3")
