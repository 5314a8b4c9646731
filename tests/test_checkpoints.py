"""No training is lost to a crash, a retraining or a change of settings."""

import math
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.run.run_training import get_trainer_from_args
from safetensors.torch import save as serialize_safetensors
from torch.testing import assert_close
from workspace import (
    BEST,
    FINAL,
    LATEST,
    PHANTOMS,
    TINY,
    read_json,
    requires_nnunet_2_9,
    slender,
    start_trainer,
    weights_of,
)

from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.trainers import SlenderTrainer, checkpoint_manager
from nnunetv2_slender.workspace import checkpoints
from nnunetv2_slender.workspace.nnunet_compat import load_checkpoint_file

SMALL = f"{TINY} --patch-size 16 16"
TRAINERS = """
import os, signal
from nnunetv2_slender.trainers import nnUNetTrainerBoT

class nnUNetTrainerInterrupted(nnUNetTrainerBoT):
    def on_epoch_start(self):
        super().on_epoch_start()
        self.logger.plot_progress_png = print
        if "KILL" in os.environ:
            self.save_every_seconds = 0
            if self.current_epoch == 2:
                os.fsync = truncate_and_kill
        if "USR1" in os.environ and self.current_epoch == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

def truncate_and_kill(descriptor):
    os.ftruncate(descriptor, 999)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def read_epoch_count(path):
    return load_checkpoint_file(str(path))["current_epoch"]


def find_saved_checkpoints(phantoms):
    return sorted(phantoms.results.rglob("checkpoint_*"))


@pytest.mark.workflow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("interruption", "status"),
    [("KILL", -signal.SIGKILL), pytest.param("USR1", 0, marks=requires_nnunet_2_9)],
)
def test_resume_after_signal_equals_uninterrupted_training(phantoms, interruption, status):
    variables = phantoms.add_trainers(TRAINERS)
    options = f"{SMALL} --epochs 4 --seed 0 --warmup 0.7"
    slender(f"plan 1 --name tiny {options}")
    train = "nnUNetv2_train 1 2d 0 -tr nnUNetTrainerInterrupted -p tiny -device cpu"
    fold = phantoms.model("Interrupted", "2d") / "fold_0"

    assert "Traceback" not in phantoms.run(train, status=status, **{interruption: "1"}, **variables)
    assert any(fold.glob(".checkpoint_latest.*.partial")) == (interruption == "KILL")
    assert read_epoch_count(fold / LATEST) == 2
    assert re.findall(r": Epoch (\d)", phantoms.call(f"{train} --c", **variables)) == ["2", "3"]
    assert {path.name for path in fold.glob("*checkpoint*")} == {BEST, FINAL}

    uninterrupted = phantoms.trainer(options, "nnUNetTrainerBoT", "2d")
    uninterrupted.run_training()
    assert_close(weights_of(fold), uninterrupted.network.state_dict())


def test_latest_checkpoint_is_saved_by_elapsed_time(phantoms, monkeypatch):
    epoch_times = []
    monkeypatch.setattr(checkpoint_manager, "monotonic", lambda: sum(epoch_times))
    trainer = phantoms.trainer(f"{SMALL} --epochs 8 --iterations 1", configuration="2d")
    saved, save_checkpoint = [], trainer.save_checkpoint

    def record_save(path):
        save_checkpoint(path)
        saved.append((Path(path).name, read_epoch_count(path)))

    trainer.save_checkpoint = record_save
    trainer.optimizer.register_step_post_hook(lambda *_: epoch_times.append(120))
    trainer.run_training()
    assert [epoch_count for name, epoch_count in saved if name == LATEST] == [3, 6]
    assert trainer.save_every == 50


def test_resume_skips_truncated_checkpoint(phantoms):
    trainer = phantoms.trainer(f"{SMALL} --epochs 1", configuration="2d")
    trainer.run_training()
    final = Path(trainer.output_folder, FINAL)
    final.write_bytes(final.read_bytes()[:-1])
    assert start_trainer(resume=True).current_epoch == 1
    assert {path.name for path in find_saved_checkpoints(phantoms)} == {BEST, "checkpoint_final.damaged"}


@pytest.mark.parametrize("extension", checkpoints.EXTENSIONS)
def test_complete_checkpoint_is_never_quarantined_whatever_its_extension(tmp_path, extension):
    weights = {"weight": torch.ones(3, dtype=torch.bfloat16)}
    final, latest, best = (tmp_path / f"{name}{extension}" for name in checkpoints.CHECKPOINT_NAMES)
    final.write_bytes(serialize_safetensors(weights))
    torch.save(weights, latest)
    torch.save(weights, best, _use_new_zipfile_serialization=False)
    assert checkpoints.quarantine_corrupt_checkpoints(tmp_path) == []
    assert checkpoints.list_checkpoints(tmp_path) == [final, latest, best]


@given(st.booleans(), st.floats(0, 1, exclude_max=True))
def test_truncation_at_any_length_is_detected(tmp_path_factory, is_safetensors, fraction):
    path, weights = tmp_path_factory.getbasetemp() / "truncated", {"weight": torch.arange(500.0)}
    if is_safetensors:
        path.write_bytes(serialize_safetensors(weights))
    else:
        torch.save(weights, path)
    assert not checkpoints.is_corrupt(path)
    os.truncate(path, min(path.stat().st_size - 1, int(fraction * path.stat().st_size)))
    assert checkpoints.is_corrupt(path)


def test_full_disk_keeps_previous_checkpoint(phantoms):
    resource = pytest.importorskip("resource")
    trainer = phantoms.trainer(SMALL, configuration="2d")
    latest = Path(trainer.output_folder, LATEST)
    trainer.save_checkpoint(str(latest))
    expected = latest.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match="Is the disk full"):
            trainer.save_checkpoint(str(latest))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in latest.parent.glob("*checkpoint*")] == [expected]


@pytest.mark.slow
def test_retraining_archives_a_model_that_can_predict(phantoms):
    phantoms.trainer(SMALL, configuration="2d").run_training()
    model = phantoms.results / PHANTOMS / "nnUNetTrainerCMR__test__2d"
    expected = {name: (model / "fold_0" / name).read_bytes() for name in (BEST, FINAL)}
    (model / "fold_0" / "validation").mkdir()
    (model / "fold_0" / "validation" / "old.nii.gz").touch()

    phantoms.edit_settings("test", epochs=1)
    output = phantoms.call("nnUNetv2_train 1 2d 0 -tr nnUNetTrainerCMR -p test -device cpu")
    archive = model / "earlier" / "fold_0.1"
    assert f"Its earlier weights are now in {archive}" in output
    assert {path.name: path.read_bytes() for path in archive.glob("fold_0/checkpoint*")} == expected
    assert read_json(archive / "plans.json")["slender"]["epochs"] == 2
    assert [path.parts[-4] for path in model.rglob("old.nii.gz")] == ["fold_0.1"]
    phantoms.call(
        f"nnUNetv2_predict_from_modelfolder -m {archive} -f 0 -device cpu -npp 1 -nps 1"
        f" -i raw/{PHANTOMS}/imagesTs -o old"
    )
    assert (phantoms.directory / "old" / "kidney_05.nii.gz").exists()

    # --c does not prefer the finished model to a newer training that was interrupted.
    start_trainer().on_train_start()
    assert start_trainer(resume=True).current_epoch == 0
    assert read_epoch_count(model / "earlier" / "fold_0.2" / "fold_0" / FINAL) == 1


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_extending_finished_training_restores_optimizer_state(phantoms, optimizer):
    finished = phantoms.trainer(f"{SMALL} --width 8 --epochs 1 --optimizer {optimizer}", configuration="2d")
    finished.run_training()
    phantoms.edit_settings("test", epochs=2)
    extended = start_trainer(resume=True)
    assert_close(extended.optimizer.state_dict()["state"], finished.optimizer.state_dict()["state"])


def test_extended_training_can_be_resumed(phantoms):
    phantoms.trainer(SMALL, configuration="2d").run_training()
    phantoms.edit_settings("test", epochs=6)
    extended = start_trainer(resume=True)
    extended.save_every, extended.on_train_end = 5, lambda: None
    extended._best_ema = math.inf  # so that --c finds no newer checkpoint_best
    extended.run_training()
    assert start_trainer(resume=True).current_epoch == 5
    [archived] = phantoms.results.rglob(FINAL)
    assert read_epoch_count(archived) == 2

    phantoms.edit_settings("test", epochs=3)
    with pytest.raises(SlenderError, match="differ in epochs from those that"):
        start_trainer(resume=True)
    phantoms.edit_settings("test", epochs=6, optimizer="adamw")
    with pytest.raises(SlenderError, match="differ in optimizer from those that"):
        start_trainer(resume=True)


def test_resuming_finished_training_leaves_its_checkpoint_unchanged(phantoms):
    trainer = phantoms.trainer(SMALL, configuration="2d")
    trainer.run_training()
    final = Path(trainer.output_folder, FINAL)
    expected = final.read_bytes()
    start_trainer(resume=True).run_training()
    assert final.read_bytes() == expected


def test_disable_checkpointing_is_rejected_on_trained_fold(phantoms):
    trained = phantoms.trainer(SMALL, configuration="2d")
    trained.save_every_seconds, trained.on_train_end = 0, lambda: None
    trained.run_training()
    expected = find_saved_checkpoints(phantoms)
    for resume in (True, False):
        trainer = start_trainer(resume=resume)
        trainer.disable_checkpointing = True
        with pytest.raises(SystemExit, match="has trained weights"):
            trainer.run_training()
    assert find_saved_checkpoints(phantoms) == expected


def test_fold_with_other_settings_or_labels_than_its_siblings_is_rejected(phantoms):
    phantoms.trainer(f"{SMALL} --epochs 1", configuration="2d").run_training()
    phantoms.edit_settings("test", epochs=5, checkpointing="on")
    with pytest.raises(SlenderError, match="differ in epochs from those of fold_0"):
        start_trainer(fold=1)
    assert start_trainer(fold=0).num_epochs == 5

    phantoms.edit_settings("test", epochs=1)
    assert start_trainer(fold=1).num_epochs == 1
    phantoms.edit("dataset", labels={"background": 0, "artery": 1, "kidney": 2, "vein": 3, "tumour": 4})
    with pytest.raises(SlenderError, match="differ in labels"):
        start_trainer(fold=1)


def test_only_one_of_two_concurrent_folds_with_different_settings_saves(phantoms):
    first = phantoms.trainer(SMALL, configuration="2d")
    first.on_train_start()
    phantoms.edit_settings("test", contour_weight=0)
    second = start_trainer(fold=1)
    second.on_train_start()
    with pytest.raises(SystemExit, match=r"Another fold has since started .* differ in contour_weight"):
        first.on_train_end()
    second.on_train_end()
    assert [path.parent.name for path in find_saved_checkpoints(phantoms)] == ["fold_1"]


def test_model_from_default_plans_stores_settings_and_format(phantoms):
    trainer = get_trainer_from_args("1", "2d", 0, "nnUNetTrainerCMR", device=torch.device("cpu"))
    trainer.on_train_start()
    stored = read_json(Path(trainer.output_folder_base, "plans.json"))["slender"]
    assert (stored["format"], stored["epochs"]) == (1, 1000)

    trainer.plans_manager.plans["slender"] = {"format": 2}
    with pytest.raises(SystemExit, match="format 2, which needs a newer"):
        SlenderTrainer.build_network_architecture(trainer.plans_manager, trainer.configuration_manager, 1, 5)
