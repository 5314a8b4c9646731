"""nnU-Net 2.8.1 with files that 2.9 wrote. Delete this file together with workspace/nnunet_compat.py."""

import os
import shutil

import numpy as np
import pytest
from files import voxels
from workspace import IS_NNUNET_2_8, PHANTOMS, TINY, start_trainer

pytestmark = [pytest.mark.workflow, pytest.mark.skipif(not IS_NNUNET_2_8, reason="needs nnU-Net 2.8.1")]


@pytest.mark.slow
def test_safetensors_fold_predicts_beside_pth_fold_but_is_not_resumed(phantoms):
    if not (nnunet_2_9_path := os.environ.get("SLENDER_NNUNET_2_9")):
        pytest.skip("SLENDER_NNUNET_2_9 is not set")
    for fold in (0, 1):
        model = phantoms.untrained(f"{TINY} --mirroring on --norm batch", configuration="2d", fold=fold)
    predict = f"slender predict 1 -i raw/{PHANTOMS}/imagesTs -device cpu -o"
    phantoms.call(f"{predict} expected")
    converter = "from nnunetv2.utilities.convert_checkpoints import convert_checkpoints_entry as run; run()"
    phantoms.run(f"python -c '{converter}' -i {model / 'fold_0'}", PYTHONPATH=nnunet_2_9_path)
    assert [path.suffix for path in model.glob("fold_0/checkpoint*")] == [".safetensors"]

    assert "folds 0, 1" in phantoms.call(f"{predict} actual")
    actual, expected = (
        voxels(phantoms.directory / name / "kidney_05.nii.gz") for name in ("actual", "expected")
    )
    assert len(np.unique(expected)) > 1
    assert np.array_equal(actual, expected)
    with pytest.raises(SystemExit, match=r"nnU-Net 2\.9 wrote the checkpoint"):
        start_trainer(resume=True)


def test_data_preprocessed_by_2_9_is_rejected(phantoms):
    for path in (phantoms.preprocessed / PHANTOMS / "nnUNetPlans_2d").glob("*.pkl"):
        shutil.move(path, path.with_name(f"{path.stem}_properties.json"))
    with pytest.raises(SystemExit, match=r"nnU-Net 2\.9 preprocessed .* pip install"):
        phantoms.trainer(TINY, configuration="2d")
