import itertools
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from results import CASES, Results, label, save, write_json
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from skimage import measure
from workspace import read_json, slender

from nnunetv2_slender.comparison.scoring.cases import Case
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.postprocessing.learning import learn
from nnunetv2_slender.postprocessing.steps import bridge_gaps, drop_specks

STORED = "slender_postprocessing.json"


@st.composite
def dust(draw, classes=1):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shape = draw(st.sampled_from([(24, 30), (9, 10, 11), (1, 20, 20)]))
    return (rng.random(shape) < draw(st.sampled_from([0.02, 0.06, 0.3, 0]))) * rng.integers(
        1, classes + 1, shape
    )


@given(dust(classes=2), st.integers(1, 5))
def test_exactly_the_small_pieces_go_and_take_the_id_that_they_touch_most(ids, largest):
    expected, pieces = ids.copy(), measure.label(ids == 1)
    for piece in measure.regionprops(pieces):
        if piece.area <= largest:
            outside = np.argwhere(ids != 1)
            touched = ids[tuple(outside[np.nonzero(cdist(piece.coords, outside) == 1)[1]].T)]
            expected[pieces == piece.label] = np.bincount(touched).argmax()
    assert np.array_equal(drop_specks(ids, [1], largest), expected)


@given(dust(), st.sampled_from([2, 3, 5]), st.sampled_from([1, 2.5]))
def test_pieces_are_joined_if_they_are_near_enough(ids, longest, thickness):
    spacing = [thickness, *[1] * (ids.ndim - 1)]
    bridged = bridge_gaps(ids, [1], longest, spacing)
    assert (bridged >= ids).all()
    voxels = np.argwhere(ids)
    near = (cdist(voxels * spacing, voxels * spacing) <= longest) | (cdist(voxels, voxels, "chebyshev") <= 1)
    count, groups = connected_components(near)
    pieces = measure.label(bridged)[tuple(voxels.T)]
    assert all(len(set(pieces[groups == group])) == 1 for group in range(count))
    # No more than a spanning tree of lines.
    assert (bridged != ids).sum() <= (measure.label(ids).max() - count) * (longest - 1)


def test_a_bridge_follows_the_spacing_and_crosses_no_other_class():
    ids = np.zeros((9, 9), np.uint8)
    ids[0, 0] = ids[0, 4] = ids[4, 0] = 1
    assert np.argwhere(bridge_gaps(ids, [1], 4, [2, 1]) != ids).tolist() == [[0, 1], [0, 2], [0, 3]]
    ids[0, 2] = 2
    assert np.argwhere(bridge_gaps(ids, [1], 4, [1, 1]) != ids).tolist() == [[1, 0], [2, 0], [3, 0]]
    assert bridge_gaps(ids, [1, 2], 2, [1, 1])[0, :5].all()


@given(dust(classes=2), st.sampled_from([2, 5]))
def test_a_wide_bridge_holds_the_thin_one_and_takes_only_background(ids, longest):
    thin, wide = (bridge_gaps(ids, [1], longest, [1] * ids.ndim, is_wide) for is_wide in (False, True))
    assert (wide[thin == 1] == 1).all()
    assert np.array_equal(wide[ids > 0], ids[ids > 0])


def test_a_broken_vessel_gets_a_bridge_along_its_middle():
    reference = np.zeros((40, 90), np.uint8)
    reference[19:22, 5:85] = 1
    prediction = reference.copy()
    prediction[:, 40:44] = 0
    assert not bridge_gaps(prediction, [1], 5, [1, 1])[20, 40:44].any()
    assert np.array_equal(bridge_gaps(prediction, [1], 5, [1, 1], is_wide=True), reference)


def line(*gaps):
    ids = np.zeros((40, 90), np.uint8)
    ids[20, 5:85] = 1
    for start, stop in gaps:
        ids[20, start:stop] = 0
    return ids


def learnt(prediction, reference, **classes):
    labelling = Labelling(classes or {"vessel": [1]})
    return learn([Case(prediction, reference, None, (1, 1), "px", None)], labelling)


def test_false_specks_go_and_true_gaps_are_bridged():
    prediction = line((20, 24), (26, 28))
    prediction[23, 50] = prediction[3:6, 3:6] = 1
    result = learnt(prediction, line())
    assert [(step.kind, step.size) for step in result.steps] == [("specks", 1), ("gaps", 5), ("specks", 16)]
    assert result.before["vessel"]["betti0_error"] == 4
    assert result.after["vessel"] == {"dice": 1, "cldice": 1, "betti0_error": 0}


def test_true_specks_stay_and_false_bridges_are_not_built():
    # The label is one piece by a detour, which the prediction lacks. Either step would mend the count.
    prediction, reference = line((78, 82)), line((78, 82))
    reference[10:20, [77, 82]] = reference[10, 77:83] = 1
    result = learnt(prediction, reference)
    assert (result.steps, result.after) == ([], result.before)
    assert result.before["vessel"]["betti0_error"] == 1


def test_a_step_that_harms_another_class_is_not_kept():
    reference = np.zeros((30, 30), np.uint8)
    reference[2:20, 2:20], reference[24:29, 2:20], reference[10, 10] = 1, 2, 0
    prediction = np.where(reference == 0, 0, reference)
    prediction[10, 10] = 2  # Dropping it would fill the organ's true hole.
    assert learnt(prediction, reference, tumour=[2]).steps
    assert not learnt(prediction, reference, organ=[1], tumour=[2]).steps


def test_false_specks_in_empty_cases_do_not_pay_for_true_lesions():
    speck, lesion, empty = (np.zeros((40, 90), np.uint8) for _ in range(3))
    speck[3, 3:7] = lesion[9:11, 9:11] = 1
    pairs = 3 * [(speck, empty)] + 2 * [(lesion, lesion)] + 5 * [(line((5, 65)), line())]
    cases = [Case(*pair, None, (1, 1), "px", None) for pair in pairs]
    assert not learn(cases, Labelling({"lesion": [1]})).steps
    assert learn(cases[:3], Labelling({"lesion": [1]})).steps


def broken():
    pixels = label()
    pixels[6:9, 20:22], pixels[28, 30] = 0, 2
    return pixels


@pytest.fixture
def run(workspace):
    folder = Results(workspace).add("A", lost=0)
    for path in folder.rglob("*.png"):
        save(path, broken())
    save(workspace.directory / "new" / "x.png", broken())
    return folder


def test_it_learns_on_the_folds_and_mends_new_predictions(run, tmp_path, capsys):
    for name in ("new", "mended"):
        write_json(tmp_path / name / "dataset.json", {"name": name})
    slender("postprocess 7 2d -i {} -o {}", tmp_path / "new", tmp_path / "mended")
    assert read_json(tmp_path / "mended" / "dataset.json") == {"name": "mended"}
    output = capsys.readouterr().out
    assert f"Learnt from {len(CASES)} validation" in output
    assert "artery: bridge gaps of up to 3 voxels\nvein: drop pieces of up to 1 voxel\n" in output
    mended = np.array(Image.open(tmp_path / "mended" / "x.png"))
    assert [measure.label(mended == i).max() for i in (1, 2)] == [1, 1]
    assert np.array_equal(Image.open(tmp_path / "new" / "x.png"), broken())


def test_stored_steps_serve_until_the_run_is_trained_again(run, tmp_path, capsys):
    folders = (tmp_path / f"mended{number}" for number in itertools.count())

    def learns():
        capsys.readouterr()
        slender("postprocess 7 2d -tr A -i {} -o {}", tmp_path / "new", next(folders))
        return "Betti-0 error" in capsys.readouterr().out.partition("Learnt from")[0]

    assert [learns(), learns()] == [True, False]
    for path in run.rglob("*.png"):
        save(path, label())
    assert learns()
    assert read_json(run / STORED)["steps"] == []
    for fold in range(1, 5):
        shutil.rmtree(run / f"fold_{fold}" / "validation")
    assert not learns()
    write_json(run / "fold_1" / "checkpoint_final.pth", "new weights")
    assert learns()
    assert read_json(run / STORED)["remarks"] == ["partial: 1 of 5 folds"]


@pytest.mark.parametrize(("name", "dims"), [*itertools.product(["x.nii.gz", "x.nrrd", "x.tif"], [2, 3])])
def test_a_file_keeps_its_format_and_geometry(run, tmp_path, name, dims):
    pixels, path = broken() if dims == 2 else np.stack([broken(), *[0 * broken()] * 4]), tmp_path / name
    image = sitk.GetImageFromArray(pixels)
    image.SetSpacing((0.5, 0.5, 3)[:dims])
    image.SetOrigin((7, -8, 9)[:dims])
    image.SetDirection(np.diag([1.0, -1, -1][:dims]).ravel())
    tifffile.imwrite(path, pixels) if name == "x.tif" else sitk.WriteImage(image, path)
    slender("postprocess 7 2d -i {} -o {}", path, tmp_path / "mended")

    before, after = (sitk.ReadImage(file) for file in (path, tmp_path / "mended" / name))
    for get in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection", "GetPixelID"):
        assert getattr(after, get)() == getattr(before, get)()
    assert (sitk.GetArrayFromImage(after) != pixels).sum() == 2 + 1


def test_refusals_lose_nothing(run, workspace, tmp_path):
    new = tmp_path / "new"

    def refused(message, options, *paths):
        with pytest.raises(SystemExit, match=message):
            slender(f"postprocess 7 2d {options}", *paths)

    refused("both -i and -o", "-i {}", new)
    refused("already holds x.png", "-i {} -o {}", new, new)
    save(tmp_path / "x.jpg", label())
    refused("as PNG first", "-i {} -o {}", tmp_path / "x.jpg", tmp_path / "out")
    write_json(new / "dataset.json", {"labels": {"background": 0, "artery": 2, "vein": 1}})
    refused("other labels", "-i {} -o {}", new, tmp_path / "out")
    (new / "dataset.json").unlink()
    refused("does not exist", "-i {} -o {}", tmp_path / "none", tmp_path / "out")
    write_json(run / STORED, {"steps": [{"label": "vein", "kind": "holes", "size": 1}], "learnt_from": {}})
    refused("steps.0.kind", "-i {} -o {}", new, tmp_path / "out")
    Results(workspace).add("B", lost=0, folds=["all"])
    refused("Several runs fit", "")
    refused("trained on its validation cases", "-tr B")
    assert not (tmp_path / "out").exists()
    assert np.array_equal(Image.open(new / "x.png"), broken())
