"""The preset: its rule, and its models through nnU-Net's commands."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from PIL import Image
from torch.testing import assert_close
from workspace import PHANTOMS, TINY, read_json, slender

from nnunetv2_slender import trainers
from nnunetv2_slender.planning.light import lighten, resampled_shapes
from nnunetv2_slender.planning.tiling import size_multiples, tile_of
from nnunetv2_slender.planning.topology import Shape
from nnunetv2_slender.trainers import memory
from nnunetv2_slender.trainers.data_loading import CachedDataset


def lightened(phantoms, spacing, shape, classes=2, others=None):
    plans = phantoms.plans("nnUNetPlans")
    configuration = plans["configurations"]["2d" if len(shape) == 2 else "3d_fullres"]
    configuration["spacing"] = list(spacing)
    lighten({"one": configuration}, {"one": np.array(others or [shape])}, classes, Shape())
    return configuration


def network_on_meta(phantoms, configuration, trainer="CMR"):
    """With the configuration as prediction then sees it."""
    manager = ConfigurationManager(copy.deepcopy(configuration))
    with torch.device("meta"):
        build = getattr(trainers, f"nnUNetTrainer{trainer}").build_network_architecture
        return build(PlansManager(phantoms.plans("nnUNetPlans")), manager, 3, 2, False), manager


@pytest.mark.parametrize(
    ("spacing", "shape", "patch", "packing", "tile"),
    [
        ((1, 1), (960, 999), [96, 96], [2, 2], [960, 1008]),
        ((1, 1), (60, 70), [64, 72], [1, 1], [64, 72]),
        ((0.6, 0.6, 0.6), (198, 150, 150), [32, 32, 32], [1, 1, 1], [200, 152, 152]),
        ((1, 1, 1), (210, 210, 210), [32, 32, 32], [1, 1, 1], [144, 216, 216]),
        ((5, 2, 2), (15, 512, 512), [16, 48, 48], [1, 2, 2], [16, 512, 512]),
    ],
)
def test_the_rule_on_known_kinds_of_data(phantoms, spacing, shape, patch, packing, tile):
    configuration = lightened(phantoms, spacing, shape)
    assert configuration["patch_size"] == patch
    assert configuration["slender"] == {"packing": packing, "tile_size": tile}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from([0.4, 1, 1.5, 2, 7]), st.integers(1, 3000)), min_size=2, max_size=3),
    st.sampled_from([2, 100]),
)
def test_any_dataset_gets_a_small_network_that_takes_its_patch_and_its_tile(phantoms, axes, classes):
    configuration = lightened(phantoms, *zip(*axes, strict=True), classes)
    patch, tile = configuration["patch_size"], tile_of(configuration)
    assert 3 <= configuration["architecture"]["arch_kwargs"]["n_stages"] <= 4
    assert math.prod(patch) <= 2**17
    assert math.prod(tile) * max(4, classes) <= 2**26
    for size in (patch, tile):
        assert not np.mod(size, size_multiples(configuration)).any()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(128, 700), min_size=1, max_size=9))
def test_no_tile_costs_clearly_fewer_voxels_in_nnunets_predictor(phantoms, sizes):
    def cost(edge):
        return sum(
            edge * len(compute_steps_for_sliding_window([max(n, edge)], [edge], 0.5)[0]) for n in sizes
        )

    edge, _ = tile_of(lightened(phantoms, (1, 1), (0, 0), others=[(n, 256) for n in sizes]))
    assert cost(edge) <= 1.03 * min(map(cost, range(96, 800, 16)))


def test_shapes_are_transposed_and_resampled_as_the_plans_say():
    fingerprint = {"shapes_after_crop": [[100, 200, 30]], "spacings": [[1, 1, 4]]}
    assert resampled_shapes(fingerprint, [2, 0, 1], {"spacing": [2, 0.5, 1]}).tolist() == [[60, 200, 200]]
    assert resampled_shapes(fingerprint, [2, 0, 1], {"spacing": [0.5, 1]}).tolist() == [[200, 200]]


@pytest.mark.parametrize(
    ("trainer", "norm", "is_large"),
    [
        ("CMR", "Batch", True),
        ("Baseline", "Batch", True),
        ("UNet_CMRB", "Batch", True),
        ("CMR", "Instance", False),
        ("CMR_AAB", "Batch", False),
        ("BoT", "Batch", False),
        ("MedNeXt", "Batch", False),
        ("DeepLabV3", "Batch", False),
    ],
)
def test_only_networks_that_see_nothing_far_away_get_the_large_tile(phantoms, trainer, norm, is_large):
    configuration = lightened(phantoms, (1, 1), (400, 300))
    configuration["architecture"]["arch_kwargs"]["norm_op"] = f"torch.nn.{norm}Norm2d"
    network, manager = network_on_meta(phantoms, configuration, trainer)
    assert manager.patch_size == ([400, 304] if is_large else [96, 96])
    assert network.eval()(torch.empty(1, 3, *manager.patch_size, device="meta")).shape[1:] == (
        2,
        *manager.patch_size,
    )


def test_options_change_the_preset(phantoms):
    slender("plan 1 --name old --optimizer adamw --learning-rate 0.5 --minutes 9 --seed 4")
    slender("plan 1 --name light --base old --preset light --width 4 --patch-size 16 16 16")
    plans = phantoms.plans("light")
    stored = [plans["slender"][key] for key in ("optimizer", "learning_rate", "minutes", "epochs", "seed")]
    assert stored == ["muon", None, 9, 12, 4]
    volume = plans["configurations"]["3d_fullres"]
    assert volume["architecture"]["arch_kwargs"]["features_per_stage"] == [4, 8, 16]
    assert (volume["patch_size"], tile_of(volume)) == ([16] * 3, [32] * 3)

    slender("plan 1 --name once --preset light")
    slender("plan 1 --name twice --base once --preset light")
    assert phantoms.plans("twice")["configurations"] == phantoms.plans("once")["configurations"]


def test_a_missing_fingerprint_names_the_command_that_makes_it(phantoms):
    (phantoms.preprocessed / PHANTOMS / "dataset_fingerprint.json").unlink()
    with pytest.raises(SystemExit, match="nnUNetv2_extract_fingerprint -d 1"):
        slender("plan 1 --name light --preset light")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"packing": [2, 2, 2]}, "needs 2 numbers"),
        ({"tile_size": [0, 64]}, "tile_size.0 cannot be 0"),
        ({"tile": [64, 64]}, "The settings are: packing, tile_size"),
        ({"packing": [3, 3]}, r"must be a multiple of \[24, 24\]"),
    ],
)
def test_edited_entries_are_checked(phantoms, entries, message):
    slender("plan 1 --name light --preset light")
    configurations = phantoms.plans("light")["configurations"]
    configurations["2d"]["slender"] = entries
    phantoms.edit("light", configurations=configurations)
    with pytest.raises(SystemExit, match=message):
        phantoms.call("nnUNetv2_train 1 2d 0 -p light -tr nnUNetTrainerCMR -device cpu")


def test_a_lowered_tile_is_no_change_of_the_model(phantoms):
    options = f"--preset light {TINY} --patch-size 16 16"
    slender(f"plan 1 --name tiny {options}")
    train = "nnUNetv2_train 1 2d {} -p tiny -tr nnUNetTrainerCMR -device cpu"
    phantoms.call(train.format(0))
    configurations = phantoms.plans("tiny")["configurations"]
    configurations["2d"]["slender"]["tile_size"] = [24, 24]
    phantoms.edit("tiny", configurations=configurations)
    assert "Mean Validation Dice" in phantoms.call(train.format("0 --val"))
    assert (
        get_trainer_from_args("1", "2d", 1, "nnUNetTrainerCMR", "tiny", device=torch.device("cpu")).fold == 1
    )
    slender(f"plan 1 --name tiny {options}")


def test_kept_cases_give_the_same_batches_and_stay_within_their_budget(phantoms, monkeypatch):
    def batches(free):
        monkeypatch.setattr(memory, "get_available_bytes", lambda _: free)
        # Small enough for crops that need no padding, which would copy them.
        trainer = phantoms.trainer(
            "--preset light --seed 0 --checkpointing off --patch-size 16 16", configuration="2d"
        )
        dataset = trainer.get_tr_and_val_datasets()[0]
        for case in dataset.identifiers:
            dataset.load_case(case)
        return dataset, list(itertools.islice(trainer.get_dataloaders()[0], 15))

    (none, expected), (every, cached) = batches(0), batches(2**30)
    assert (len(none.cached_cases), len(every.cached_cases)) == (0, 4)
    for ours, theirs in zip(cached, expected, strict=True):
        assert_close((ours["data"], ours["target"]), (theirs["data"], theirs["target"]), rtol=0, atol=0)
    some = CachedDataset(every.dataset, capacity_bytes=600_000)
    for case in some.identifiers:
        some.load_case(case)
    assert 0 < sum(data.nbytes + labels.nbytes for data, labels, *_ in some.cached_cases.values()) <= 600_000


def write_lines(folder, count):
    """Faint lines, one pixel wide, in noise."""
    rng = np.random.default_rng(0)
    for number in range(count):
        label = np.zeros((130, 150), np.uint8)
        label[rng.integers(130, size=4)] = label[:, rng.integers(150, size=4)] = 1
        image = (rng.normal(100, 12, label.shape) + 60 * label).astype(np.uint8)
        for kind, pixels in (("images", image), ("labels", label)):
            (folder / kind).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"{number}.png")


def test_a_packed_model_learns_lines_of_one_pixel_and_predicts_an_image_as_one_tile(workspace, monkeypatch):
    write_lines(workspace.directory, 6)
    workspace.call("slender convert pairs images labels --id 1 --test 5")
    workspace.call("nnUNetv2_plan_and_preprocess -d 1 -c 2d -np 1 -npfp 1", nnUNet_n_proc_DA="1")
    with pytest.raises(SystemExit, match="need multiples of 8 8"):
        slender("plan 1 --name light --preset light --patch-size 36 36")
    small = "--epochs 2 --iterations 40 --patch-size 32 32 --width 8 --batch-size 8 --seed 0"
    slender(f"plan 1 --name light --preset light {small}")
    tiles, predict = [], nnUNetPredictor._internal_maybe_mirror_and_predict
    monkeypatch.setattr(
        nnUNetPredictor,
        "_internal_maybe_mirror_and_predict",
        lambda predictor, x: tiles.append(x.shape[2:]) or predict(predictor, x),
    )

    options = "-tr nnUNetTrainerCMR -p light -device cpu"
    workspace.call(f"nnUNetv2_train 1 2d 0 {options}")
    images = "raw/Dataset001_Pairs/imagesTs"
    workspace.call(f"nnUNetv2_predict -d 1 -c 2d -f 0 {options} -i {images} -o masks -npp 0 -nps 0")
    assert tiles == [(136, 152)] * 2
    mask, label = (
        np.asarray(Image.open(workspace.directory / name / "5.png")) for name in ("masks", "labels")
    )
    assert 2 * (mask & label).sum() / (mask.sum() + label.sum()) > 0.9
    [stored] = workspace.results.glob("*/*/plans.json")
    assert read_json(stored)["configurations"]["2d"]["patch_size"] == [32, 32]
