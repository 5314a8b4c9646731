"""Every way to use nnU-Net, through its own commands. test_install.py exports a model, and installs it."""

import re

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.special import softmax
from workspace import EXTENSION, PHANTOMS, TINY, read_json, slender, weights_of

pytestmark = pytest.mark.slow

PREDICT = f"nnUNetv2_predict -d 1 -p tiny -device cpu -npp 0 -nps 0 -i raw/{PHANTOMS}/imagesTs"


def mask(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def probabilities(path):
    return np.load(path)["probabilities"]


def test_the_cascade(phantoms):
    # nnU-Net plans a cascade only for large images, so this adds one as its planner would.
    configurations = phantoms.plans("nnUNetPlans")["configurations"]
    configurations["3d_lowres"] = configurations["3d_fullres"] | {
        "data_identifier": "nnUNetPlans_3d_lowres",
        "spacing": [8, 8, 8],
        "next_stage": "3d_cascade_fullres",
    }
    configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    phantoms.edit("nnUNetPlans", configurations=configurations)
    phantoms.call("nnUNetv2_preprocess -d 1 -c 3d_lowres -np 1")
    slender(f"plan 1 --name tiny {TINY} --patch-size 16 16 16")
    model = "-tr nnUNetTrainerCMR_AAB -p tiny -device cpu"

    with pytest.raises(SystemExit, match="Train every fold of 3d_lowres"):
        phantoms.call(f"nnUNetv2_train 1 3d_cascade_fullres 0 {model}")
    phantoms.call(f"nnUNetv2_train 1 3d_lowres all {model}")
    phantoms.call(f"nnUNetv2_train 1 3d_cascade_fullres 0 {model} --val_best")
    weights = weights_of(phantoms.model("CMR_AAB", "3d_cascade_fullres") / "fold_0")
    assert weights["encoder.stages.0.0.conv.weight"].shape[1] == 1 + 4

    phantoms.call(f"{PREDICT} -tr nnUNetTrainerCMR_AAB -c 3d_lowres -f all -o low")
    phantoms.call(
        f"{PREDICT} -tr nnUNetTrainerCMR_AAB -c 3d_cascade_fullres -f 0 -prev_stage_predictions low -o full"
    )
    expected = mask(phantoms.directory / "full" / "kidney_05.nii.gz")
    assert expected.shape == (32, 32, 32)

    phantoms.call(f"slender predict 1 3d_cascade_fullres -device cpu -i raw/{PHANTOMS}/imagesTs -o both")
    assert np.array_equal(mask(phantoms.directory / "both" / "kidney_05.nii.gz"), expected)


def test_resenc_plans_pretrained_weights_and_validating_again(phantoms):
    phantoms.call("nnUNetv2_plan_experiment -d 1 -pl nnUNetPlannerResEncM", nnUNet_n_proc_DA="1")
    slender(f"plan 1 --name tiny --base nnUNetResEncUNetMPlans {TINY} --learning-rate 1e-9")
    donor = phantoms.trainer(f"--base nnUNetResEncUNetMPlans {TINY}", "nnUNetTrainerUNet_CMRB")
    donor.save_checkpoint(str(phantoms.directory / f"donor{EXTENSION}"))
    train = "nnUNetv2_train 1 3d_fullres 0 -tr nnUNetTrainerUNet_CMRB -p tiny -device cpu"

    phantoms.call(f"{train} -pretrained_weights donor{EXTENSION}")
    fold = phantoms.model("UNet_CMRB", "3d_fullres") / "fold_0"
    trained, given = weights_of(fold), donor.network.state_dict()
    assert "encoder.stages.3.blocks.5.attention.map_attention.weight" in trained
    changed = {key for key in given if not torch.allclose(trained[key], given[key], atol=1e-6)}
    assert changed
    assert all(".seg_layers." in key for key in changed)

    [validated] = (fold / "validation").glob("*.nii.gz")
    before, summary = mask(validated), (fold / "validation" / "summary.json").read_text()
    validated.unlink()
    assert "Epoch" not in phantoms.call(f"{train} --val --npz")
    assert np.array_equal(mask(validated), before)
    assert (fold / "validation" / "summary.json").read_text() == summary
    assert np.array_equal(probabilities(str(validated).replace(".nii.gz", ".npz")).argmax(0), before)
    assert not (fold.parent / "earlier").exists()


def test_folds_ensembles_and_the_best_configuration(phantoms):
    slender(f"plan 1 --name tiny {TINY} --norm batch")
    for trainer in ("BoT", "MedNeXt"):
        for fold in (0, 1):
            phantoms.call(f"nnUNetv2_train 1 2d {fold} -tr nnUNetTrainer{trainer} -p tiny -device cpu --npz")

    def predict(trainer, folds):
        name = f"{trainer}_{folds.replace(' ', '')}"
        phantoms.call(f"{PREDICT} -tr nnUNetTrainer{trainer} -c 2d -f {folds} -o {name} --save_probabilities")
        return probabilities(phantoms.directory / name / "kidney_05.npz")

    # nnU-Net averages the folds' logits, in half precision.
    first, second, both = (predict("BoT", folds) for folds in ("0", "1", "0 1"))
    assert np.abs(first - second).max() > 0.02
    assert np.allclose(both, softmax((np.log(first) + np.log(second)) / 2, axis=0), atol=2e-3)

    rival = predict("MedNeXt", "0 1")
    phantoms.call("nnUNetv2_ensemble -i BoT_01 MedNeXt_01 -o ensemble -np 1 --save_npz")
    assert np.allclose(probabilities(phantoms.directory / "ensemble" / "kidney_05.npz"), (both + rival) / 2)

    output = phantoms.call(
        "nnUNetv2_find_best_configuration 1 -tr nnUNetTrainerBoT nnUNetTrainerMedNeXt -p tiny -c 2d -f 0 1"
    )
    scores = read_json(phantoms.results / PHANTOMS / "inference_information.json")["all_results"]
    assert len(scores) == 3
    assert re.search(r"nnUNetv2_predict .* -tr nnUNetTrainer(BoT|MedNeXt) .*-p tiny", output)


def test_deeplab_trains_in_2d_and_refuses_3d(phantoms):
    slender(f"plan 1 --name tiny {TINY} --epochs 1")
    options = "-tr nnUNetTrainerDeepLabV3 -p tiny -device cpu --disable_checkpointing"
    with pytest.raises(SystemExit, match="2D only"):
        phantoms.call(f"nnUNetv2_train 1 3d_fullres 0 {options}")
    assert "Mean Validation Dice" in phantoms.call(f"nnUNetv2_train 1 2d 0 {options}")
    assert not list(phantoms.results.rglob("checkpoint*"))
