"""nnU-Net's streaming prediction, and its trainer mixins."""

import math

import numpy as np
import pytest
from files import voxels
from nnunetv2.inference import predict_from_raw_data
from workspace import FINAL, PHANTOMS, TINY, edit_checkpoint, requires_nnunet_2_9, slender

pytestmark = [pytest.mark.slow, requires_nnunet_2_9]

LIGHT = f"--preset light {TINY} --patch-size 16 16 16"
TRAINERS = """
from nnunetv2.training.nnUNetTrainer.variants.validation.nnUNetTrainer_streamingValidation import (
    StreamingValidationMixin,
)
from nnunetv2_slender import trainers

class nnUNetTrainerCMR_SV(StreamingValidationMixin, trainers.nnUNetTrainerCMR): pass
class nnUNetTrainerBaseline_SV(StreamingValidationMixin, trainers.nnUNetTrainerBaseline): pass
"""


def plan_packed_model(phantoms):
    """The output layer has more outputs than inputs, so a stock U-Net would get the feature ring."""
    slender(f"plan 1 --name tiny {LIGHT} --seed 0")
    configurations = phantoms.plans("tiny")["configurations"]
    configurations["3d_fullres"]["slender"]["packing"] = [1, 2, 2]
    phantoms.edit("tiny", configurations=configurations)


def assert_masks_agree(actual, expected):
    """Both predictors accumulate in float16, in different orders."""
    assert len(np.unique(expected)) > 1
    assert (actual == expected).mean() > 0.995


@pytest.mark.parametrize("name", ["CMR", "Baseline"])
def test_streaming_validation_and_prediction_of_packed_model_equal_standard_prediction(
    phantoms, monkeypatch, name
):
    plan_packed_model(phantoms)
    for variable, value in phantoms.add_trainers(TRAINERS).items():
        monkeypatch.setenv(variable, value)
    options = f"-tr nnUNetTrainer{name}_SV -p tiny -device cpu"
    tile_sizes, predictor = set(), predict_from_raw_data.nnUNetPredictor
    initialize = predictor.manual_initialization

    def record_tile_size(self, network, plans, configuration, *arguments):
        tile_sizes.add(tuple(configuration.patch_size))
        initialize(self, network, plans, configuration, *arguments)

    monkeypatch.setattr(predictor, "manual_initialization", record_tile_size)
    assert "STREAMING VALIDATION" in phantoms.call(f"nnUNetv2_train 1 3d_fullres 0 {options}")
    assert tile_sizes == {(32, 32, 32)}

    [validated] = phantoms.results.glob("*/*/fold_0/validation/*.nii.gz")
    options += f" -d 1 -c 3d_fullres -f 0 -i raw/{PHANTOMS}/imagesTr"
    phantoms.call(f"nnUNetv2_predict {options} -o standard -npp 0 -nps 0")
    phantoms.call(f"nnUNetv2_predict_streaming {options} -o streaming -npp 1 -nps 1")
    expected = voxels(phantoms.directory / "standard" / validated.name)
    assert_masks_agree(voxels(validated), expected)
    assert_masks_agree(voxels(phantoms.directory / "streaming" / validated.name), expected)


def test_streaming_prediction_in_2d_ensembles_folds_and_rejects_nan(phantoms):
    for fold in (0, 1):
        model = phantoms.untrained(f"{TINY} --seed 0", "nnUNetTrainerBoT", "2d", fold)
    options = f"-d 1 -c 2d -f 0 1 -tr nnUNetTrainerBoT -p test -device cpu -i raw/{PHANTOMS}/imagesTs"
    phantoms.call(f"nnUNetv2_predict {options} -o standard -npp 0 -nps 0")
    phantoms.call(f"nnUNetv2_predict_streaming {options} -o streaming -npp 1 -nps 1")
    assert_masks_agree(
        *(voxels(phantoms.directory / name / "kidney_05.nii.gz") for name in ("streaming", "standard"))
    )

    with edit_checkpoint(model / "fold_1" / FINAL) as checkpoint:
        next(iter(checkpoint["network_weights"].values())).fill_(math.nan)
    with pytest.raises(SystemExit, match="gets no mask"):
        phantoms.call(f"nnUNetv2_predict_streaming {options} -o nan -npp 1 -nps 1")
    assert not list(phantoms.directory.glob("nan/*.nii.gz"))
