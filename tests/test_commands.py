"""Training and prediction through nnU-Net's own commands. test_install.py has the plain cases."""

import math
import os
import re
from functools import partial

import pytest
import torch
from PIL import Image
from workspace import IS_NNUNET_2_8, PHANTOMS, TINY, slender

from nnunetv2_slender.demo import pipeline

pytestmark = pytest.mark.slow

# Each worker takes longer to import PyTorch than a test's training takes. 2.8.1's planner fails on 0.
NO_WORKERS = {} if IS_NNUNET_2_8 else {"nnUNet_n_proc_DA": "0"}


def test_regions_and_the_ignore_label_in_2d_with_workers(phantoms):
    # The tumour's id, 4, serves as the ignore label.
    labels = {"background": 0, "all": [1, 2, 3], "vessels": [1, 3], "artery": 3, "ignore": 4}
    phantoms.edit("dataset", labels=labels, regions_class_order=[2, 1, 3])
    (phantoms.raw / PHANTOMS / "dataset.json").write_bytes(
        (phantoms.preprocessed / PHANTOMS / "dataset.json").read_bytes()
    )
    phantoms.call("nnUNetv2_preprocess -d 1 -c 2d -np 1")
    loss = "--class-weights all=1,vessels=1,artery=2 --skeleton-weight 2"
    slender(f"plan 1 --name tiny {TINY} {loss} --checkpointing on --seed 1")

    output = phantoms.run(
        "nnUNetv2_train 1 2d 0 -tr nnUNetTrainerCMR -p tiny -device cpu", nnUNet_n_proc_DA="2"
    )
    assert "Class weights: all 0.25, vessels 0.25, artery 0.5" in output
    epochs = re.findall(
        r"Loss terms: dice (\S+), ce (\S+), contour (\S+), skeleton (\S+), beta (\S+)", output
    )
    totals = re.findall(r"train_loss (\S+)", output)
    assert [beta for *_, beta in epochs] == ["0.0020", "0.1500"]
    for terms, total in zip(epochs, totals, strict=True):
        dice, ce, contour, skeleton, beta = map(float, terms)
        assert math.isclose(float(total), dice + 0.8 * ce + beta * contour + 2 * skeleton, abs_tol=1e-3)
    assert phantoms.predict("nnUNetTrainerCMR", "2d").shape == (32, 32, 32)


@pytest.mark.parametrize(
    ("settings", "device", "message"),
    [
        ({"class_weights": {"liver": 1}}, "cpu", "labels: vein, kidney, artery, tumour"),
        pytest.param(
            {},
            "cuda",
            "Add -device cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_a_refusal_comes_before_training_and_without_a_traceback(phantoms, settings, device, message):
    phantoms.edit("nnUNetPlans", slender=settings)
    output = phantoms.run(f"nnUNetv2_train 1 2d 0 -tr nnUNetTrainerCMR -device {device}", status=1)
    assert message in output
    assert "Traceback" not in output
    assert not phantoms.results.exists()


def test_the_demo_runs_through_and_leaves_the_users_folders_alone(workspace, monkeypatch, capsys):
    """On smaller phantoms, and with its trainings cut short."""
    monkeypatch.setattr(pipeline, "_SETTINGS", f"{pipeline._SETTINGS} --epochs 2 --iterations 2")
    monkeypatch.setattr(pipeline, "kidney_phantom", partial(pipeline.kidney_phantom, size=32))
    get_environment = pipeline.Demo._environment
    monkeypatch.setattr(pipeline.Demo, "_environment", lambda demo: get_environment(demo) | NO_WORKERS)
    slender("demo --dir {}", folder := workspace.directory / "my demo")
    assert "nnUNetTrainerBaseline test: finished" in capsys.readouterr().out
    assert "Dice against nnUNetTrainerBaseline" in (folder / "report.html").read_text(encoding="utf-8")
    with Image.open(folder / "demo.png") as picture:
        assert picture.width > 500
    assert list(workspace.directory.iterdir()) == [folder]


@pytest.mark.skipif(not os.environ.get("SLENDER_WHOLE_DEMO"), reason="SLENDER_WHOLE_DEMO is not set")
def test_the_whole_demo_learns_all_four_classes(workspace):
    output = workspace.run("slender demo --dir 'my demo'")
    scores = dict(
        re.findall(r"^(\w+) +nnUNetTrainerCMR\D+(\d\.\d+)", output.partition("Pooled")[0], re.MULTILINE)
    )
    assert "nnUNetTrainerBaseline fold 0: epoch 2 of" in output
    assert scores.keys() == {"vein", "kidney", "artery", "tumour"}
    assert min(map(float, scores.values())) > 0.7, scores
    report = (workspace.directory / "my demo" / "report.html").read_text(encoding="utf-8")
    assert report.count("The errors of nnUNetTrainer") == 2 * 2 * 4


def test_the_demo_refuses_a_folder_that_holds_other_work(tmp_path):
    (tmp_path / "nnUNet_raw" / "Dataset007_Mine").mkdir(parents=True)
    with pytest.raises(SystemExit, match="Choose another --dir"):
        slender("demo --dir {}", tmp_path)
