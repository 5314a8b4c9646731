"""No step waits for the device. Meta tensors have no values, so reading one raises an error."""

import importlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workspace import requires_nnunet_2_9

pytestmark = requires_nnunet_2_9  # 2.8.1 itself reads the loss in every step.

SMALL = "--epochs 2 --width 8 --batch-size 2 --patch-size 16 16"
aten = torch.ops.aten


class MissingMetaKernels(TorchDispatchMode):
    """Skips the in-place operators that run on a GPU without synchronizing, but have no meta kernel."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten._fused_sgd_, aten._amp_foreach_non_finite_check_and_unscale_):
            return None
        if operator.overloadpacket is aten._amp_update_scale_:
            return args[0]
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def start_meta_trainer(phantoms, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    optimizer_module = importlib.import_module("torch.optim.optimizer")
    monkeypatch.setattr(optimizer_module, "_get_fused_kernels_supported_devices", lambda: ["meta"])

    def start(name, options):
        trainer = phantoms.trainer(f"{SMALL} {options}", f"nnUNetTrainer{name}", "2d", device="meta")
        trainer.on_train_start()
        trainer.on_train_epoch_start()
        return trainer

    with MissingMetaKernels():
        yield start


@pytest.mark.parametrize("has_grad_scaler", [False, True], ids=["float32", "gradient scaler"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CMR", ""),
        ("CMR", "--optimizer muon --norm batch --warmup 0.5 --skeleton-weight 1"),
        ("BoT", "--checkpointing on"),
        ("Baseline", ""),
    ],
)
def test_training_step_reads_no_device_value(start_meta_trainer, name, options, has_grad_scaler):
    trainer = start_meta_trainer(name, f"--iterations 2 {options}")
    if has_grad_scaler:
        trainer.grad_scaler = torch.amp.GradScaler("meta")
    outputs = [trainer.train_step(next(trainer.dataloader_train)) for _ in trainer.schedule.iterate_steps()]
    assert len(outputs) == 2
    assert all(value.is_meta for output in outputs for value in output.values())
    with pytest.raises(RuntimeError, match="meta"):  # The end of the epoch reads the values.
        trainer.on_train_epoch_end(outputs)


def test_time_budget_reads_no_device_value(start_meta_trainer):
    trainer = start_meta_trainer("CMR", "--minutes 100 --warmup 0.5")
    for _ in zip(range(3), trainer.schedule.iterate_steps(), strict=False):
        assert trainer.train_step(next(trainer.dataloader_train))["loss"].is_meta
    assert trainer.optimizer.param_groups[0]["lr"] > 0


def test_validation_step_reads_no_device_value(phantoms, start_meta_trainer):
    """With regions, because nnU-Net's confusion matrix for labels has no meta kernel."""
    labels = {"background": 0, "all": [1, 2, 3, 4], "artery": 3}
    phantoms.edit("dataset", labels=labels, regions_class_order=[2, 3])
    trainer = start_meta_trainer("CMR", "")
    trainer.on_validation_epoch_start()
    with torch.no_grad():
        assert trainer.validation_step(next(trainer.dataloader_val))["loss"].is_meta


def test_reading_a_loss_term_is_detected(start_meta_trainer):
    trainer = start_meta_trainer("CMR", "")
    trainer.loss.register_forward_hook(lambda loss, *_: loss.terms["dice"].item())
    with pytest.raises(RuntimeError, match="meta"):
        trainer.train_step(next(trainer.dataloader_train))
