import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from workspace import PHANTOMS, slender

from nnunetv2_slender.classes import foreground_classes
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.planning.class_weights import resolve_class_weights
from nnunetv2_slender.planning.settings import validate_settings
from nnunetv2_slender.planning.topology import Shape, reshape

LABELS = "labels: vein, kidney, artery, tumour"


def network_of(configuration):
    return configuration["architecture"]["arch_kwargs"]


def test_settings_are_stored_and_the_preprocessed_data_is_reused(phantoms, capsys):
    slender(f"plan {PHANTOMS} --name mine --epochs 7 --class-weights 'Artery=2, vein=2,kidney=1,tumour=0'")
    plans, base = phantoms.plans("mine"), phantoms.plans("nnUNetPlans")
    assert plans["plans_name"] == "mine"
    assert plans["configurations"] == base["configurations"]
    assert plans["slender"]["epochs"] == 7
    output = capsys.readouterr().out
    assert "Class weights: vein 0.4, kidney 0.2, artery 0.4, tumour 0" in output
    assert "nnUNetv2_train 1 3d_fullres 0 -tr nnUNetTrainerCMR -p mine" in output


def test_plans_build_on_other_plans(phantoms):
    slender("plan 1 --name first --epochs 7 --width 8 --depth 3")
    slender("plan 1 --name second --base first --seed 3 --depth 4")
    plans = phantoms.plans("second")
    assert (plans["slender"]["epochs"], plans["slender"]["seed"]) == (7, 3)
    assert network_of(plans["configurations"]["2d"])["features_per_stage"] == [8, 16, 32, 64]


def test_a_patch_size_changes_the_configurations_of_its_dimensions_and_their_depth(phantoms):
    base = phantoms.plans("nnUNetPlans")["configurations"]
    phantoms.edit("nnUNetPlans", configurations=base | {"cascade": {"inherits_from": "3d_fullres"}})
    slender("plan 1 --name kipa --patch-size 160 128 112")
    configurations = phantoms.plans("kipa")["configurations"]
    assert configurations["2d"] == base["2d"]
    assert configurations["cascade"] == configurations["3d_fullres"]
    # What nnU-Net itself plans for KiPA22.
    network = network_of(configurations["3d_fullres"])
    assert network["features_per_stage"] == [32, 64, 128, 256, 320, 320]
    assert network["strides"][-1] == [2, 2, 1]
    assert (len(network["n_conv_per_stage"]), len(network["n_conv_per_stage_decoder"])) == (6, 5)


def test_a_larger_patch_gets_a_smaller_batch(phantoms):
    slender("plan 1 --name many --batch-size 40")
    slender("plan 1 --name large --base many --patch-size 64 64")
    assert phantoms.plans("large")["configurations"]["2d"]["batch_size"] == 10


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    patch=st.tuples(st.integers(1, 70), st.integers(16, 300), st.integers(16, 300)),
    slice_spacing=st.sampled_from([1, 2.5, 8]),
    depth=st.sampled_from([None, 3]),
)
def test_a_patch_size_works_or_the_refusal_names_ones_that_do(phantoms, patch, slice_spacing, depth):
    def planned(size):
        configuration = phantoms.plans("nnUNetPlans")["configurations"]["3d_fullres"]
        configuration["spacing"] = [slice_spacing, 1, 1]
        reshape({"3d": configuration}, Shape(size, depth=depth))
        return configuration

    try:
        configurations = [planned(patch)]
    except SlenderError as error:
        choices = str(error).partition("Choose ")[2].rstrip(".").split(" or ")
        configurations = [planned([int(n) for n in choice.split()]) for choice in choices]
    for configuration in configurations:
        network = network_of(configuration)
        assert network["n_stages"] == len(network["strides"]) == len(network["kernel_sizes"]) >= 3
        for size, strides in zip(
            configuration["patch_size"], zip(*network["strides"], strict=True), strict=True
        ):
            assert size % math.prod(strides) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epochs 0", "epochs cannot be 0.*greater than or equal to 1"),
        ("--learning-rate nan", "learning_rate cannot be nan"),
        ("--seed -1", "seed cannot be -1"),
        ("--batch-size 0", "Choose 1 or more"),
        ("--width 9999", "Choose from 1 to"),
        ("--depth 2", "Choose 3 or more"),
        ("--depth 9", "Choose from 3 to 4"),
        ("--patch-size 100 100", "Choose 96 96 or 112 112"),
        ("--patch-size 120 120 120", "Choose 112 112 112 or 128 128 128"),
        ("--patch-size 8 8", "Choose 16 or more"),
        ("--patch-size 0 64", "positive"),
        ("--patch-size 99999 99999", "at most"),
        ("--patch-size 64", "Give 2 for 2d, 3 for 3d_fullres"),
        ("--class-weights liver=1", f"'liver' is not a foreground label.*{LABELS}"),
        ("--class-weights vein=1,artery=1", f"none for 'kidney', 'tumour'.*{LABELS}"),
        ("--class-weights vein=-1,kidney=1,artery=1,tumour=1", f"not negative.*{LABELS}"),
        ("--class-weights vein=nan,kidney=1,artery=1,tumour=1", f"finite.*{LABELS}"),
        ("--class-weights vein=0,kidney=0,artery=0,tumour=0", f"sum to 0.*{LABELS}"),
        ("--class-weights vein=much", f"not a number.*{LABELS}"),
        ("--class-weights vein=1,Vein=2", "given twice"),
        ("--name a__b", "letters and digits"),
        ("--name ../up", "letters and digits"),
        ("--name nnUNetPlans", "slender plan did not write it"),
        ("--name splits_final", "slender plan did not write it"),
        ("--base other", "Choose --base from: nnUNetPlans"),
    ],
)
def test_a_bad_setting_is_refused_with_the_valid_choices(phantoms, options, message):
    def files():
        return {path: path.read_bytes() for path in phantoms.preprocessed.glob("*/*.json")}

    before = files()
    with pytest.raises(SystemExit, match=message):
        slender(f"plan 1 --name bad {options}")
    assert files() == before


def test_a_missing_dataset_or_variable_is_explained(phantoms, monkeypatch):
    with pytest.raises(SystemExit, match=f"Datasets there: {PHANTOMS}"):
        slender("plan 10 --name x")
    (phantoms.raw / "Dataset010_New").mkdir()
    with pytest.raises(SystemExit, match="nnUNetv2_plan_and_preprocess -d 10"):
        slender("plan 10 --name x")
    monkeypatch.delenv("nnUNet_preprocessed")
    with pytest.raises(SystemExit, match="export nnUNet_preprocessed="):
        slender("plan 1 --name x")


def test_plans_may_change_until_a_model_is_trained_with_them(phantoms):
    slender("plan 1 --name mine --epochs 1")
    slender("plan 1 --name mine --epochs 2 --patch-size 16 16")
    model = phantoms.results / PHANTOMS / "nnUNetTrainerCMR__mine__2d"
    (model / "fold_0").mkdir(parents=True)
    (model / "fold_0" / "checkpoint_best.pth").touch()
    (model / "plans.json").write_text(json.dumps(phantoms.plans("mine")))
    slender("plan 1 --name mine --epochs 2 --patch-size 16 16")
    with pytest.raises(SystemExit, match="was trained with other plans named mine"):
        slender("plan 1 --name mine --epochs 3")
    assert phantoms.plans("mine")["slender"]["epochs"] == 2


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"epoch": 5}, "no setting 'epoch'. The settings are: format, origin, epochs"),
        ({"mirroring": "sometimes"}, "'on', 'training' or 'off'"),
        ({"format": 2}, "needs a newer nnunetv2_slender"),
        ({"class_weights": [1]}, "labels: vessel"),
    ],
)
def test_edited_settings_are_checked_too(stored, message):
    with pytest.raises(SlenderError, match=message):
        validate_settings(stored, {"background": 0, "vessel": 1})


@pytest.mark.parametrize(
    ("names", "weights"),
    [
        (["vein", "kidney", "artery", "tumour"], [0.28, 0.2, 0.28, 0.24]),
        (["Parenchyma", "TUMOR", "Renal_Artery", "renal vein"], [0.2, 0.24, 0.28, 0.28]),
        (["kidney tumor", "renal parenchyma", "veins", "arteries"], [0.24, 0.2, 0.28, 0.28]),
        (["liver", "tumour", "artery", "vein"], [0.25] * 4),
        (["kidney", "tumour", "artery", "portal vein"], [0.25] * 4),
        (["kidney", "tumour", "artery", "vein", "cyst"], [0.2] * 5),
        (["kidney", "tumour"], [0.5] * 2),
    ],
)
def test_kidney_weights_apply_by_name_to_exactly_those_four(names, weights):
    labels = {name: i for i, name in enumerate(["background", *names, "ignore"])}
    shuffled = dict(sorted(labels.items()))
    resolved = resolve_class_weights(None, shuffled)
    assert list(resolved) == names
    assert list(resolved.values()) == pytest.approx(weights)


@pytest.mark.parametrize("value", [None, "n/a", float("nan"), float("inf")])
def test_a_label_that_is_no_number_is_named(value):
    with pytest.raises(SlenderError, match="the label 'vessel'"):
        foreground_classes({"background": 0, "vessel": value})


def test_regions_are_named_in_the_order_of_nnunets_outputs():
    labels = {"background": 0, "z": [2, 3], "a": [1, 2, 3], "m": 3, "ignore": 4}
    regions = LabelManager(labels, [1, 2, 3]).foreground_regions
    assert [labels[name] for name in foreground_classes(labels)] == [
        list(region) if isinstance(region, tuple) else region for region in regions
    ]
