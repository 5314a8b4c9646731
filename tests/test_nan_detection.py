"""A broken training or prediction never passes for a sound one."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector
from workspace import BEST, FINAL, PHANTOMS, TINY, edit_checkpoint, slender, weights_of

from nnunetv2_slender.trainers.training_warnings import has_just_stalled

SMALL = f"{TINY} --patch-size 16 16"
TRAINERS = """
from nnunetv2_slender.trainers import nnUNetTrainerCMR

class nnUNetTrainerDiverging(nnUNetTrainerCMR):
    def on_train_epoch_start(self):
        self.logger.plot_progress_png = print
        self.lr_scheduler.initial_lr = 1e30 if self.current_epoch else 0.01
        super().on_train_epoch_start()
"""


def start_epoch(phantoms, options=""):
    trainer = phantoms.trainer(f"{SMALL} {options}", configuration="2d")
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    return trainer


def draw_batches_with_nan(trainer):
    """The second of three batches has NaN in the case named "corrupt"."""
    batches = [next(trainer.dataloader_train) for _ in range(3)]
    batches[1]["keys"], batches[1]["data"][1, 0, 3, 3] = ["finite", "corrupt"], math.nan
    return batches


@pytest.mark.slow
def test_diverging_training_names_its_cause_and_keeps_its_good_checkpoint(phantoms):
    slender(f"plan 1 --name tiny {SMALL} --epochs 3 --iterations 5 --seed 0")
    train = "nnUNetv2_train 1 2d 0 -tr nnUNetTrainerDiverging -p tiny -device cpu"
    output = phantoms.run(train, status=1, nnUNet_n_proc_DA="1", **phantoms.add_trainers(TRAINERS))
    fold = phantoms.model("Diverging", "2d") / "fold_0"
    assert re.search(r"Training stopped in epoch 1\..* the output of encoder\.\S+ .* is not", output)
    assert f"The last good checkpoint is {fold / BEST}" in output
    assert "Traceback" not in output
    assert [path.name for path in fold.glob("checkpoint*")] == [BEST]
    assert all(tensor.isfinite().all() for tensor in weights_of(fold, "best").values())


@pytest.mark.parametrize("has_grad_scaler", [False, True], ids=["float32", "gradient scaler"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_nan_freezes_the_weights_and_its_case_is_named(phantoms, optimizer, has_grad_scaler):
    trainer = start_epoch(phantoms, f"--width 8 --optimizer {optimizer}")
    if has_grad_scaler:
        trainer.grad_scaler = torch.amp.GradScaler("cpu")
    snapshots = [parameters_to_vector(trainer.network.parameters())]
    for batch in draw_batches_with_nan(trainer):
        trainer.train_step(batch)
        snapshots.append(parameters_to_vector(trainer.network.parameters()))
    assert not torch.equal(snapshots[0], snapshots[1])
    assert torch.equal(snapshots[1], snapshots[3])
    with pytest.raises(SystemExit, match=r"A training step .* images of corrupt contain NaN"):
        trainer.on_train_epoch_end([])


def test_nan_in_validation_names_its_case(phantoms):
    trainer = start_epoch(phantoms)
    trainer.dataloader_val = iter(draw_batches_with_nan(trainer))
    trainer.on_train_start, trainer.num_val_iterations_per_epoch = lambda: None, 3
    with pytest.raises(SystemExit, match=r"A validation step .* images of corrupt contain NaN"):
        trainer.run_training()
    assert not list(phantoms.results.rglob("checkpoint*"))


def test_nan_with_an_unfused_optimizer_names_its_case(phantoms, monkeypatch):
    monkeypatch.setattr(
        "nnunetv2_slender.trainers.base.build_optimizer",
        lambda name, network, rate, decay: torch.optim.RMSprop(network.parameters(), rate),
    )
    trainer = start_epoch(phantoms, "--optimizer adamw")
    outputs = [trainer.train_step(batch) for batch in draw_batches_with_nan(trainer)]
    with pytest.raises(SystemExit, match="images of corrupt contain NaN"):
        trainer.on_train_epoch_end(outputs)


@pytest.mark.parametrize(
    ("scale", "message"), [(None, "in the loss or its gradient"), (2.0**-14, "NaN at any scale")]
)
def test_nan_in_gradients_alone_stops_training(phantoms, scale, message):
    trainer = phantoms.trainer(f"{SMALL} --iterations 3", configuration="2d")
    next(trainer.network.parameters()).register_hook(lambda gradient: gradient * math.nan)
    trainer.grad_scaler = scale and torch.amp.GradScaler("cpu", init_scale=scale)
    with pytest.raises(SystemExit, match=message):
        trainer.run_training()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_gradient_scaler_overflow_skips_only_that_step(phantoms, optimizer):
    def train(overflow_count):
        trainer = start_epoch(phantoms, f"--width 8 --seed 0 --optimizer {optimizer}")
        trainer.grad_scaler = torch.amp.GradScaler("cpu", init_scale=2.0**overflow_count)
        batch, factors = next(trainer.dataloader_train), [math.inf] * overflow_count + [1, 1]
        remaining = iter(factors)
        next(trainer.network.parameters()).register_hook(lambda gradient: gradient * next(remaining))
        for _ in factors:
            trainer.on_train_epoch_start()  # resets the learning rate
            trainer.train_step(batch)
        assert trainer.nan_detector.find_failure_cause(trainer.network) is None
        return parameters_to_vector(trainer.network.parameters())

    assert torch.equal(train(overflow_count=1), train(overflow_count=0))


def test_weights_with_nan_are_never_saved(phantoms):
    trainer = phantoms.trainer(SMALL, configuration="2d")
    trainer.network.decoder.seg_layers[0].bias.data[0] = math.nan
    with pytest.raises(SystemExit, match=r"NaN or infinite values: decoder\.seg_layers\.0\.bias"):
        trainer.on_train_end()
    assert not list(phantoms.results.rglob("checkpoint*"))


@pytest.mark.slow
def test_prediction_fails_on_nan_and_writes_no_mask(phantoms):
    model = phantoms.untrained(SMALL, "nnUNetTrainerBaseline", "2d")
    with edit_checkpoint(model / "fold_0" / FINAL) as checkpoint:
        checkpoint["network_weights"]["decoder.transpconvs.0.bias"][0] = math.nan
    output = phantoms.run(
        "nnUNetv2_predict -d 1 -c 2d -f 0 -tr nnUNetTrainerBaseline -p test -device cpu -npp 0 -nps 0"
        f" -i raw/{PHANTOMS}/imagesTs -o predictions",
        status=1,
    )
    assert re.search(r"gets no mask. .* weights contain NaN .*transpconvs\.0\.bias", output)
    assert "Traceback" not in output
    assert not list(phantoms.directory.glob("predictions/*.nii.gz"))


def test_class_that_is_never_learnt_gets_one_warning(phantoms):
    trainer = phantoms.trainer(f"{SMALL} --epochs 12 --iterations 1", configuration="2d")
    counts = {"tp_hard": np.array([1, 1, 0, 0]), "fp_hard": np.zeros(4), "fn_hard": np.array([1, 0, 1, 0])}
    trainer.validation_step = lambda _: {"loss": 0.0, **counts}
    with np.errstate(invalid="ignore"):
        trainer.run_training()
    log = Path(trainer.log_file).read_text()
    assert re.findall(r"WARNING: the Dice of '(\w+)' has been 0 for (\d+)", log) == [("artery", "5")]


@given(st.lists(st.sampled_from([0.0, 0.0, 0.5, math.nan]), max_size=30))
def test_stall_is_reported_once_if_there_is_a_run_of_zeros(dice):
    scores = [score for score in dice if not math.isnan(score)]
    has_run = any(score == 0 and len(list(run)) >= 3 for score, run in itertools.groupby(scores))
    assert sum(has_just_stalled(dice[: epoch + 1], 3) for epoch in range(len(dice))) == has_run
