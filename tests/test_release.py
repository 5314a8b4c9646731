"""What the first release stored with nnU-Net 2.8.1 (format 1) still predicts, ranks and resumes."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from files import voxels
from workspace import FINAL, read_json, requires_nnunet_2_9, slender

from nnunetv2_slender.comparison.runs import Run
from nnunetv2_slender.postprocessing.stored import stored
from nnunetv2_slender.workspace.nnunet_compat import load_checkpoint_file

pytestmark = pytest.mark.slow

# The directory in expected/, and the run's dataset, trainer, plans and configuration.
MODELS = {
    "cmr_3d": ("Dataset001_Phantoms", "nnUNetTrainerCMR", "tiny", "3d_fullres"),
    "cmr_light_2d": ("Dataset002_Lines", "nnUNetTrainerCMR", "light", "2d"),
    "bot_2d": ("Dataset002_Lines", "nnUNetTrainerBoT", "tiny", "2d"),
}


@pytest.fixture
def release(workspace):
    if not os.environ.get("SLENDER_RELEASE_SAMPLES"):
        pytest.skip("SLENDER_RELEASE_SAMPLES is not set")
    source = Path(os.environ["SLENDER_RELEASE_SAMPLES"])
    for path in filter(Path.is_file, source.rglob("*")):  # without their permissions, which may be read-only
        (destination := workspace.directory / path.relative_to(source)).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copyfile(path, destination)
    return workspace


def get_run_directory(release, name):
    dataset, *parts = MODELS[name]
    return release.results / dataset / "__".join(parts)


def train(release, name, arguments):
    dataset, trainer, plans, configuration = MODELS[name]
    return release.call(
        f"nnUNetv2_train {dataset} {configuration} {arguments} -tr {trainer} -p {plans} -device cpu"
    )


def assert_predicts_expected_mask(release, name, options=""):
    images = release.raw / MODELS[name][0] / "imagesTs"
    release.call(
        f"slender predict {get_run_directory(release, name)} -i {images} -o out -device cpu {options}"
    )
    [expected] = (
        path for path in (release.directory / "expected" / name).iterdir() if path.suffix != ".json"
    )
    assert voxels(expected).any()
    assert np.array_equal(voxels(release.directory / "out" / expected.name), voxels(expected))


@pytest.mark.workflow
@pytest.mark.parametrize("name", MODELS)
def test_stored_model_predicts_its_expected_mask(release, name):
    assert_predicts_expected_mask(release, name)


@pytest.mark.parametrize(
    "name", ["cmr_3d", pytest.param("cmr_light_2d", marks=pytest.mark.workflow), "bot_2d"]
)
def test_stored_model_can_be_extended(release, name):
    dataset, _, plans_name, _ = MODELS[name]
    run_directory = get_run_directory(release, name)
    original = (run_directory / "fold_0" / "checkpoint_final.pth").read_bytes()
    release.edit_settings(plans_name, dataset, epochs=4)

    output = train(release, name, "0 --c")
    assert re.findall(r": Epoch (\d+)", output) == ["3"]
    assert "no optimizer state" not in output
    assert (run_directory / "earlier/fold_0.1/fold_0/checkpoint_final.pth").read_bytes() == original
    assert {path.name for path in run_directory.glob("fold_0/checkpoint_[fl]*")} == {FINAL}
    extended = load_checkpoint_file(str(run_directory / "fold_0" / FINAL))
    step_counts = {
        int(state["step"]) for state in extended["optimizer_state"]["state"].values() if "step" in state
    }
    assert step_counts == {100}  # 75 stored steps and 25 new ones


@pytest.mark.workflow
def test_new_folds_and_runs_rank_beside_stored_ones(release):
    command = "slender cv 2 2d -tr nnUNetTrainerCMR -p light -f 0 1 -device cpu --dry-run"
    assert "fold 0: finished\n# nnUNetTrainerCMR fold 1: to start" in release.call(command)
    run_directory = get_run_directory(release, "cmr_light_2d")
    train(release, "cmr_light_2d", "1")
    assert {path.name for path in run_directory.glob("*/checkpoint_final.*")} == {
        "checkpoint_final.pth",
        FINAL,
    }
    slender("plan 2 --name new --base light --epochs 1 --iterations 2")
    release.call("nnUNetv2_train 2 2d 0 -tr nnUNetTrainerCMR -p new -device cpu")

    slender("leaderboard 2 --json {}", release.directory / "leaderboard.json")
    runs = {run["plans"]: run for run in read_json(release.directory / "leaderboard.json")["runs"]}
    assert runs.keys() == {"light", "tiny", "new"}
    assert runs["light"]["folds"] == ["0", "1"]
    assert runs["light"]["parameters"] == runs["new"]["parameters"] > 0
    assert runs["light"]["score"] > runs["new"]["score"]

    # Both commands ensemble the two folds.
    images = "-i raw/Dataset002_Lines/imagesTs -device cpu -tr nnUNetTrainerCMR -p light"
    assert "folds 0, 1" in release.call(f"slender predict 2 {images} -o actual --no-postprocessing")
    release.call(f"nnUNetv2_predict -d 2 -c 2d -f 0 1 {images} -o expected_masks -npp 0 -nps 0")
    assert np.array_equal(
        voxels(release.directory / "actual/c5.png"), 255 * voxels(release.directory / "expected_masks/c5.png")
    )


@pytest.mark.workflow
def test_retraining_keeps_stored_weights(release):
    run_directory = get_run_directory(release, "cmr_light_2d")
    original = (run_directory / "fold_0" / "checkpoint_final.pth").read_bytes()
    release.edit_settings("light", "Dataset002_Lines", epochs=1, iterations=1)
    train(release, "cmr_light_2d", "0")
    assert (run_directory / "earlier/fold_0.1/fold_0/checkpoint_final.pth").read_bytes() == original
    assert stored(Run(run_directory)) is None


@requires_nnunet_2_9
def test_conversion_to_safetensors_keeps_mask_and_postprocessing(release):
    run_directory = get_run_directory(release, "cmr_light_2d")
    expected = stored(Run(run_directory))
    release.call(f"nnUNetv2_convert_checkpoints_to_safetensors -i {run_directory}")
    assert [path.name for path in run_directory.glob("fold_0/checkpoint*")] == [FINAL]
    assert stored(Run(run_directory)) == expected is not None
    assert_predicts_expected_mask(release, "cmr_light_2d")
