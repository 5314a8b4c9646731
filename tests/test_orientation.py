"""Volumes in mixed orientations and 2D medical files, with nnU-Net's readers and commands as references."""

import json
import re
import shutil

import blosc2
import numpy as np
import pytest
import SimpleITK as sitk
from files import geometry, save, volume, voxels
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient
from scipy.spatial.transform import Rotation
from sklearn.metrics import roc_auc_score
from workspace import IS_NNUNET_2_8, TINY, Workspace, read_json, requires_nnunet_2_9

from nnunetv2_slender.datasets.orientation import (
    convert_to_reader_layout,
    get_reader_reorientation,
    reorient_like,
)
from nnunetv2_slender.datasets.phantom import kidney_phantom
from nnunetv2_slender.datasets.reading import read_image, read_input
from nnunetv2_slender.guidance.meshes.segmentation import read_segmentation
from nnunetv2_slender.prediction.heatmaps import heat_maps
from nnunetv2_slender.prediction.predictor import Predictor
from nnunetv2_slender.prediction.trained import Choice, Trained

DATASET = "Dataset001_Mixed"
MODEL_OPTIONS = "-d 1 -tr nnUNetTrainerCMR -p test -f 0 -device cpu"
PHANTOM = kidney_phantom(7, size=32)
IMAGE, LABEL = (image.pixels[6:24, 4:26, 3:29, 0] for image in (PHANTOM.image, PHANTOM.label))
SPACING = (0.8, 1.0, 1.5)
IDENTITY = tuple(np.eye(3).ravel())
OBLIQUE_DIRECTIONS = [tuple(matrix.ravel()) for matrix in Rotation.random(20, rng=0).as_matrix()]
CASES = {"axial": "LPS", "flipped": "RPI", "sagittal": "AIL", "coronal": "LIP", "oblique": "PSL"}


def create_volume(array, orientation, direction=IDENTITY, spacing=SPACING):
    """Return the same physical volume for each `orientation`, stored with other axes."""
    return sitk.DICOMOrient(volume(array, spacing, direction=direction), orientation)


def create_case(name, array):
    tilted = tuple(Rotation.from_euler("xz", [20, 25], degrees=True).as_matrix().ravel())
    return create_volume(array, CASES[name], tilted if name == "oblique" else IDENTITY)


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def write_raw_dataset(workspace, cases, extension=".nii.gz", **entries):
    """Write (image, label) pairs by case name. `entries` are added to dataset.json."""
    directory = workspace.raw / DATASET
    for name, (image, label) in cases.items():
        save(directory / f"imagesTr/{name}_0000{extension}", image)
        save(directory / f"labelsTr/{name}{extension}", label)
    labels = {"background": 0, "vein": 1, "kidney": 2, "artery": 3, "tumour": 4}
    content = {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": extension}
    save(directory / "dataset.json", json.dumps(content | {"numTraining": len(cases)} | entries))
    return directory


def run_evaluate(workspace, predictions, references):
    workspace.call(f"slender evaluate {predictions} {references} --json scores.json")
    return read_json(workspace.directory / "scores.json")


@pytest.mark.parametrize("reader", [SimpleITKIO, SimpleITKIOWithReorient, NibabelIOWithReorient])
def test_reorientation_matches_reader_for_oblique_directions(tmp_path, reader):
    path = tmp_path / "a.nii.gz"
    for direction in OBLIQUE_DIRECTIONS:
        save(path, volume(IMAGE[:3, :4, :5], direction=direction))
        expected, properties = reader().read_images([str(path)])
        image = read_image(path)
        reorientation = get_reader_reorientation(reader.__name__, image.size, image.geometry)
        actual, spacing = convert_to_reader_layout(image, reorientation)
        assert np.array_equal(actual, expected)
        assert spacing == pytest.approx(properties["spacing"])
        assert np.array_equal(reorientation.inverse.apply(actual[0]), IMAGE[:3, :4, :5])


@pytest.mark.parametrize("orientation", CASES.values())
def test_reorient_like_requires_same_physical_grid(tmp_path, orientation):
    paths = [tmp_path / f"{name}.nii" for name in ("reference", "reoriented", "shifted")]
    reoriented = create_volume(IMAGE, orientation, OBLIQUE_DIRECTIONS[0])
    save(paths[0], reference := create_volume(IMAGE, "SRA", OBLIQUE_DIRECTIONS[0]))
    save(paths[1], reoriented)
    reoriented.SetOrigin(np.add(reoriented.GetOrigin(), 1).tolist())
    save(paths[2], reoriented)
    channels = read_input(paths[:2], reorient_channels=True).pixels
    assert np.array_equal(channels[..., 1], sitk.GetArrayFromImage(reference))
    shifted = read_image(paths[2])
    assert reorient_like(shifted, read_image(paths[0])) is shifted


def test_convert_names_reorienting_reader(convert, capsys):
    names = ("sagittal", "coronal", "flipped")
    dataset = convert(*({f"{n}.nrrd": create_case(n, array) for n in names} for array in (IMAGE, LABEL)))
    assert read_json(dataset / "dataset.json")["overwrite_image_reader_writer"] == "SimpleITKIOWithReorient"
    assert "median spacing 1.5 x 1 x 0.8 mm" in capsys.readouterr().out
    for name in names:
        actual, _ = SimpleITKIOWithReorient().read_images([str(dataset / f"imagesTr/{name}_0000.nii.gz")])
        assert np.array_equal(actual[0], IMAGE[:, ::-1, ::-1])


@pytest.mark.parametrize("kind", ["tiff_stack", "2d_file", "sagittal_slice"])
def test_convert_does_not_reorient_single_slices_or_tiff_stacks(convert, kind):
    def create_files(array):
        return {
            "tiff_stack": {"a.tif": array},
            "2d_file": {"a.nii": sitk.GetImageFromArray(array[9])},
            "sagittal_slice": {"a.nii": create_volume(array[..., 12:13], "AIL")},
        }[kind]

    dataset = convert(create_files(IMAGE), create_files(np.minimum(LABEL, 1)), "--spacing 3 1 1")
    assert read_json(dataset / "dataset.json")["overwrite_image_reader_writer"] == "SimpleITKIO"


def test_mesh_is_independent_of_stored_orientation(tmp_path):
    surfaces = []
    for orientation in ("LPS", "AIL", "RPS"):
        save(path := tmp_path / f"{orientation}.nii", create_volume((LABEL == 2).astype("u1"), orientation))
        surfaces += read_segmentation(path).model().surfaces
    for surface in surfaces[1:]:
        assert surface.volume == pytest.approx(surfaces[0].volume, rel=0.01)
        assert surface.vertices.mean(axis=0) == pytest.approx(surfaces[0].vertices.mean(axis=0), abs=0.05)


@pytest.mark.parametrize("has_properties", [True, False])
def test_auc_of_class_that_is_never_predicted_uses_reader_orientation(workspace, has_properties):
    """Flips keep the shape, and no probability of class 2 exceeds 0.5."""
    label = np.select([LABEL == 2, LABEL == 4], [1, 2]).astype(np.uint8)
    save(workspace.directory / "ref/a.nii.gz", create_volume(label, "LPS"))
    reader = SimpleITKIOWithReorient()
    [ras_label], properties = reader.read_seg(str(workspace.directory / "ref/a.nii.gz"))
    # With the properties, even an empty mask is unambiguous.
    first_class = (0.4 if has_properties else 0.9) * (ras_label == 1)
    probabilities = np.stack([1 - first_class - 0.3 * (ras_label == 2), first_class, 0.3 * (ras_label == 2)])
    (directory := workspace.directory / "pred").mkdir()
    reader.write_seg(probabilities.argmax(axis=0), str(directory / "a.nii.gz"), properties)
    np.savez(directory / "a.npz", probabilities=probabilities)
    if has_properties:
        save(directory / "a_properties.json", json.dumps(properties))
    scores = run_evaluate(workspace, "pred", "ref")
    assert (scores["notes"], scores["mean"]["2"]["auc_roc"]) == ([], 1)

    save(directory / "a.b2nd", b"truncated")
    (directory / "a.npz").unlink()
    assert "file is corrupt" in run_evaluate(workspace, "pred", "ref")["notes"][0]


def create_model(workspace, configuration, patch_size):
    workspace.call(
        f"nnUNetv2_plan_and_preprocess -d 1 -c {configuration} -np 1 -npfp 1", nnUNet_n_proc_DA="1"
    )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in workspace.variables.items():
            patch.setenv(name, value)
        workspace.untrained(f"{TINY} --seed 0 --patch-size {patch_size}", configuration=configuration)
    workspace.call(
        f"nnUNetv2_predict {MODEL_OPTIONS} -c {configuration} -npp 0 -nps 0 --save_probabilities"
        f" -i raw/{DATASET}/imagesTr -o expected"
    )


@pytest.fixture(scope="session")
def mixed_template(tmp_path_factory):
    """One volume in each orientation. The axial case's label has another orientation than its image."""
    workspace = Workspace(tmp_path_factory.mktemp("mixed"))
    cases = {name: (create_case(name, IMAGE), create_case(name, LABEL)) for name in CASES}
    cases["axial"] = (cases["axial"][0], create_volume(LABEL, "RAS"))
    cases["coronal"] = tuple(create_volume(array, "LIP", spacing=(0.5, 1.0, 1.2)) for array in (IMAGE, LABEL))
    entries = {"overwrite_image_reader_writer": "SimpleITKIOWithReorient"} if IS_NNUNET_2_8 else {}
    write_raw_dataset(workspace, cases, **entries)
    create_model(workspace, "3d_fullres", "16 16 16")
    return workspace


@pytest.fixture
def mixed(mixed_template, workspace):
    shutil.copytree(mixed_template.directory, workspace.directory, dirs_exist_ok=True)
    return workspace


@pytest.mark.workflow
@pytest.mark.slow
def test_predict_and_evaluate_match_nnunet(mixed):
    shutil.copytree(
        mixed.directory / "expected", mixed.directory / "actual"
    )  # with properties that become stale
    mixed.call(
        f"slender predict 1 -i raw/{DATASET}/imagesTr -o actual -device cpu --probabilities --overwrite"
    )
    labels = mixed.raw / DATASET / "labelsTr"
    all_scores = [run_evaluate(mixed, directory, labels) for directory in ("actual", "expected")]
    reader = SimpleITKIOWithReorient()
    for name in CASES:
        actual, expected = (
            mixed.directory / directory / f"{name}.nii.gz" for directory in ("actual", "expected")
        )
        assert len(np.unique(voxels(expected))) > 1
        assert np.array_equal(voxels(actual), voxels(expected))
        assert geometry(actual) == pytest.approx(geometry(expected), abs=1e-4)
        probabilities = np.load(mixed.directory / f"actual/{name}.npz")["probabilities"]
        assert np.array_equal(probabilities.argmax(axis=0), voxels(actual))

        predicted, true = (reader.read_seg(str(path))[0] == 2 for path in (expected, labels / expected.name))
        probabilities = np.load(mixed.directory / f"expected/{name}.npz")["probabilities"]
        for scores in all_scores:
            metrics = scores["cases"][name]["kidney"]
            assert scores["notes"] == []
            assert metrics["dice"] == pytest.approx(
                2 * (predicted & true).sum() / (predicted.sum() + true.sum())
            )
            assert metrics["auc_roc"] == pytest.approx(roc_auc_score(true.ravel(), probabilities[2].ravel()))


@pytest.mark.slow
@requires_nnunet_2_9
def test_evaluate_reads_streamed_probabilities(mixed):
    for kind, suffix in (("images", "_0000.nii.gz"), ("labels", ".nii.gz")):
        (mixed.directory / kind).mkdir()
        shutil.copy(mixed.raw / DATASET / f"{kind}Tr/sagittal{suffix}", mixed.directory / kind)
    mixed.call(
        f"nnUNetv2_predict_streaming {MODEL_OPTIONS} -c 3d_fullres -npp 1 -nps 1 --save_probabilities"
        " -i images -o streamed"
    )
    stored = blosc2.open(str(mixed.directory / "streamed/sagittal.b2nd"), mode="r")[2]
    true = SimpleITKIOWithReorient().read_seg(str(mixed.directory / "labels/sagittal.nii.gz"))[0] == 2
    scores = run_evaluate(mixed, "streamed", "labels")
    assert scores["notes"] == []
    assert scores["mean"]["kidney"]["auc_roc"] == pytest.approx(roc_auc_score(true.ravel(), stored.ravel()))


@pytest.mark.slow
def test_heat_maps_have_axes_of_file(mixed):
    predictor = Predictor(Trained.find(Choice("1")), "cpu")
    axial, sagittal = (
        heat_maps(
            predictor, read_image(mixed.raw / DATASET / f"imagesTr/{name}_0000.nii.gz"), ["kidney"], None
        )
        for name in ("axial", "sagittal")
    )

    def convert_to_sagittal(array):
        return sitk.GetArrayFromImage(create_volume(np.ascontiguousarray(array), "AIL"))

    assert np.array_equal(sagittal.masks["kidney"], voxels(mixed.directory / "expected/sagittal.nii.gz") == 2)
    assert np.array_equal(sagittal.pixels[..., 0], convert_to_sagittal(IMAGE))
    assert sagittal.spacing == pytest.approx([0.8, 1.5, 1])
    assert np.allclose(sagittal.grad_cams["kidney"], convert_to_sagittal(axial.grad_cams["kidney"]))
    for sagittal_axis, axial_axis in zip("zyx", "xzy", strict=True):
        assert np.allclose(
            sagittal.attention[sagittal_axis], convert_to_sagittal(axial.attention[axial_axis])
        )


@pytest.mark.slow
def test_check_suggests_spacing_in_reader_axis_order(mixed):
    output = mixed.call("slender check 1")
    assert "has the spacing 1.5 x 1 x 0.8." in output
    mixed.call(re.search(r"slender plan .*", output)[0])
    directory = mixed.preprocessed / DATASET
    spacing = np.array(read_json(directory / "fine.json")["configurations"]["3d_fullres"]["spacing"])
    assert spacing / spacing[1] == pytest.approx([1.2, 1, 0.5], rel=1e-4)

    # A fingerprint that was extracted with another reader has another axis order.
    edit_json(
        directory / "dataset_fingerprint.json", image_reader_writer="SimpleITKIO", spacings=[[1, 2, 3]] * 5
    )
    assert mixed.call("slender check 1") == output
    with pytest.raises(SystemExit, match="fingerprint has the axes of SimpleITKIO"):
        mixed.call("slender plan 1 --name light --preset light")

    edit_json(directory / "nnUNetPlans.json", image_reader_writer="SimpleITKIO")
    with pytest.raises(SystemExit, match=r"axial.* differ in origin"):
        mixed.call("slender check 1")


@pytest.mark.slow
@requires_nnunet_2_9
def test_plans_without_target_spacing(mixed):
    for path in (*mixed.results.glob("*/*/plans.json"), mixed.preprocessed / DATASET / "nnUNetPlans.json"):
        configurations = read_json(path)["configurations"]
        configurations["3d_fullres"]["spacing"] = [None] * 3
        edit_json(path, configurations=configurations)
    (mixed.directory / "images").mkdir()
    shutil.copy(mixed.raw / DATASET / "imagesTr/coronal_0000.nii.gz", mixed.directory / "images")
    mixed.call(f"nnUNetv2_predict {MODEL_OPTIONS} -c 3d_fullres -npp 0 -nps 0 -i images -o unresampled")
    mixed.call("slender predict 1 -i images -o actual -device cpu")
    assert np.array_equal(
        *(voxels(mixed.directory / name / "coronal.nii.gz") for name in ("actual", "unresampled"))
    )
    assert "resamples none of these cases" in mixed.call("slender check 1")
    with pytest.raises(SystemExit, match="has no target spacing"):
        mixed.call("slender plan 1 --name small --patch-size 16 16 16")


@pytest.mark.slow
@requires_nnunet_2_9
def test_2d_files_and_single_slices_with_default_reader(workspace):
    def create_2d_image(array):
        image = sitk.GetImageFromArray(array)
        image.SetSpacing((0.8, 1.0))
        return image

    cases = {f"c{z}": (create_2d_image(IMAGE[z]), create_2d_image(LABEL[z])) for z in range(7, 12)}
    write_raw_dataset(workspace, cases, ".mha")
    create_model(workspace, "2d", "16 16")
    assert "2d in nnUNetPlans has the spacing 1 x 0.8." in workspace.call("slender check 1")

    for extension in ("nii", "nrrd", "mha"):
        save(workspace.directory / f"images/{extension}.{extension}", cases["c9"][0])
    workspace.call("slender predict 1 -i images -o actual -device cpu")
    expected = voxels(workspace.directory / "expected/c9.mha")
    assert len(np.unique(expected)) > 1
    for extension in ("nii", "nrrd", "mha"):
        assert np.array_equal(voxels(workspace.directory / f"actual/{extension}.nii.gz").squeeze(), expected)
    assert run_evaluate(workspace, "expected", f"raw/{DATASET}/labelsTr")["notes"] == []

    # The reader reorients a 3D file of one slice, whichever axis has the length 1.
    save(workspace.directory / "slices/a_0000.mha", create_volume(IMAGE[9:10], "SLP"))
    workspace.call(f"nnUNetv2_predict {MODEL_OPTIONS} -c 2d -npp 0 -nps 0 -i slices -o expected")
    workspace.call("slender predict 1 -i slices -o actual -device cpu")
    assert np.array_equal(
        *(voxels(workspace.directory / name) for name in ("actual/a.nii.gz", "expected/a.mha"))
    )
    assert "Wrote" in workspace.call("slender heatmap 1 -i slices -o heat.png --label kidney -device cpu")
