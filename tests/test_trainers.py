"""The trainers' hooks, in this process. test_commands.py runs them whole."""

import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from networks import TRAINERS
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.lr_schedule.nnUNetTrainerCosAnneal import nnUNetTrainerCosAnneal
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from workspace import TINY, requires_nnunet_2_9, slender

from nnunetv2_slender.architectures import CMRUNet
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.trainers import SlenderTrainer, memory, nnUNetTrainerCMR

SMALL = f"{TINY} --patch-size 16 16 16"
CPU = torch.device("cpu")


def log_of(trainer):
    return Path(trainer.log_file).read_text()


def first_batches(trainer, count=1):
    return list(itertools.islice(trainer.get_dataloaders()[0], count))


def test_stock_plans_keep_nnunets_schedule(phantoms):
    ours, stock = (
        get_trainer_from_args("1", "3d_fullres", 0, name, device=CPU)
        for name in ("nnUNetTrainerCMR", "nnUNetTrainer")
    )
    for name in ("num_epochs", "num_iterations_per_epoch", "num_val_iterations_per_epoch", "initial_lr"):
        assert getattr(ours, name) == getattr(stock, name)
    ours.initialize()
    assert isinstance(ours.network, CMRUNet)
    assert ours.optimizer.defaults["momentum"] == 0.99
    assert "Class weights: vein 0.28, kidney 0.2, artery 0.28, tumour 0.24" in log_of(ours)
    assert ours.loss.class_weights.tolist() == pytest.approx([0.28, 0.2, 0.28, 0.24])
    assert ours.loss.alpha == 0.8


def test_settings_reach_the_trainer(phantoms):
    trainer = phantoms.trainer(f"{SMALL} --epochs 4 --iterations 20 --optimizer adamw --contour-weight 0.5")
    assert (trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch) == (20, 4)
    assert isinstance(trainer.optimizer, torch.optim.AdamW)
    trainer.on_train_epoch_start()
    assert trainer.optimizer.param_groups[0]["lr"] == 0.003
    trainer.current_epoch = 2
    trainer.on_train_epoch_start()
    assert trainer.loss.beta == 0.25


@pytest.mark.parametrize(
    ("name", "options", "optimizer", "rate", "decay"),
    [
        ("BoT", "", "AdamW", 0.001, 0.05),
        ("BoT", "--optimizer adamw --learning-rate 0.002", "AdamW", 0.002, 0.05),
        ("BoT", "--optimizer sgd", "SGD", 0.01, 3e-5),
        ("MedNeXt", "", "AdamW", 0.001, 3e-5),
        ("CMR_AAB", "", "SGD", 0.01, 3e-5),
    ],
)
def test_a_trainer_has_its_own_optimiser_unless_the_settings_name_one(
    phantoms, name, options, optimizer, rate, decay
):
    built = phantoms.trainer(f"{SMALL} {options}", f"nnUNetTrainer{name}").optimizer
    assert type(built).__name__ == optimizer
    assert (built.param_groups[0]["lr"], built.param_groups[0]["weight_decay"]) == (rate, decay)


def test_bot_warms_up_step_by_step_across_epochs(phantoms):
    trainer = phantoms.trainer(f"{TINY} --patch-size 16 16 --epochs 30", "nnUNetTrainerBoT", "2d")
    rates = []
    trainer.optimizer.register_step_pre_hook(lambda own, *_: rates.append(own.param_groups[1]["lr"]))
    [batch] = first_batches(trainer)
    for trainer.current_epoch in range(2):
        trainer.on_train_epoch_start()
        for _ in trainer.schedule.iterate_steps():
            trainer.train_step(batch)
    decayed = 0.001 * (29 / 30) ** 0.9
    assert rates == pytest.approx([0.001 / 3, 0.002 / 3, decayed, decayed])


@pytest.mark.parametrize("name", TRAINERS)
def test_every_trainer_is_found_and_has_its_papers_loss_on_regions_with_an_ignore_label(phantoms, name):
    labels = {"background": 0, "all": [1, 2, 3], "artery": 3, "ignore": 4}
    phantoms.edit("dataset", labels=labels, regions_class_order=[2, 3])
    trainer = phantoms.trainer(f"{TINY} --patch-size 16 16", f"nnUNetTrainer{name}", "2d")
    trainer.current_epoch = 1
    trainer.on_train_epoch_start()
    data = torch.randn(2, 1, 16, 16)
    target = [torch.rand(2, 3, size, size) < 0.3 for size in (16, 8)]
    step = trainer.train_step({"data": data, "target": target})
    step = {key: float(value) for key, value in step.items()}
    if "CMR" in name or name == "Contour":
        beta = 0 if name == "CMR_NoCL" else 0.15
        assert step["loss"] == pytest.approx(
            step["dice"] + 0.8 * step["ce"] + beta * step["contour"], abs=1e-6
        )
    else:
        assert isinstance(trainer.loss.loss, DC_and_BCE_loss)


def test_compiled_training_has_no_graph_break_and_compiles_once_as_beta_changes(phantoms, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    monkeypatch.setattr(SlenderTrainer, "_do_i_compile", lambda _: True)  # nnU-Net does so only on CUDA.
    trainer = phantoms.trainer(f"{TINY} --patch-size 16 16 --epochs 3", configuration="2d")
    trainer.loss = torch.compile(trainer.loss)
    [batch] = first_batches(trainer)
    betas = []
    for trainer.current_epoch in range(3):
        trainer.on_train_epoch_start()
        step = trainer.train_step(batch)
        betas.append(float((step["loss"] - step["dice"] - 0.8 * step["ce"]) / step["contour"]))
    assert counter.frame_count == 2  # the network and the loss
    assert betas == pytest.approx([0.002, 0.0477, 0.2523], abs=1e-4)


def test_the_baseline_is_nnunets_network_and_loss_on_our_schedule(phantoms):
    options = f"{SMALL} --class-weights vein=1,kidney=1,artery=9,tumour=1"
    baseline, stock = (phantoms.trainer(options, name) for name in ("nnUNetTrainerBaseline", "nnUNetTrainer"))
    assert type(baseline.network) is PlainConvUNet
    assert baseline.num_epochs == 2
    stock.network.load_state_dict(baseline.network.state_dict())
    [batch] = first_batches(baseline)
    assert float(baseline.train_step(batch)["loss"]) == pytest.approx(
        float(stock.train_step(batch)["loss"]), abs=1e-5
    )
    assert_close(baseline.network.state_dict(), stock.network.state_dict(), atol=1e-4, rtol=0)


def test_the_neutral_loss_settings_give_the_stock_trainers_loss(phantoms):
    options = f"{SMALL} --class-weights vein=1,kidney=1,artery=1,tumour=1 --ce-weight 1 --contour-weight 0"
    ours, stock = (phantoms.trainer(options, name) for name in ("nnUNetTrainerCMR", "nnUNetTrainer"))
    ours.on_train_epoch_start()
    [batch] = first_batches(ours)
    outputs = ours.network(batch["data"])
    assert_close(ours.loss(outputs, batch["target"]), stock.loss(outputs, batch["target"]))


@pytest.mark.parametrize(
    ("mirroring", "in_training", "in_prediction"),
    [("on", True, (0, 1, 2)), ("training", True, None), ("off", False, None)],
)
def test_mirroring(phantoms, mirroring, in_training, in_prediction):
    trainer = phantoms.trainer(f"{SMALL} --mirroring {mirroring}")
    steps = trainer.get_dataloaders()[0].data_loader.transforms.transforms
    assert any(type(step).__name__ == "MirrorTransform" for step in steps) == in_training
    assert trainer.inference_allowed_mirroring_axes == in_prediction


def test_a_seed_fixes_weights_and_batches_whatever_the_workers(phantoms, monkeypatch):
    def start(seed, workers=0, fold=0, epoch=0):
        monkeypatch.setenv("nnUNet_n_proc_DA", str(workers))
        trainer = phantoms.trainer(f"{SMALL} --iterations 6 --seed {seed}", fold=fold)
        trainer.current_epoch = epoch
        batches = torch.stack([batch["data"] for batch in first_batches(trainer, 12)])
        return next(trainer.network.parameters()), batches

    weights, batches = start(seed=1)
    assert_close(start(seed=1, workers=2), (weights, batches), rtol=0, atol=0)
    assert torch.equal(start(seed=1, epoch=1)[1], batches[6:])
    assert len(batches.unique(dim=0)) == 12
    for other_weights, other_batches in (start(seed=2), start(seed=1, fold=1)):
        assert not torch.equal(other_weights, weights)
        assert not torch.equal(other_batches, batches)


@pytest.mark.parametrize(
    ("setting", "free", "expected"),
    [("auto", 10**9, False), ("auto", 10**5, True), ("on", 10**9, True), ("off", 10**5, False)],
)
def test_checkpointing_follows_the_free_memory(phantoms, monkeypatch, setting, free, expected):
    monkeypatch.setattr(memory, "get_available_bytes", lambda device: free)
    trainer = phantoms.trainer(f"{SMALL} --checkpointing {setting}")
    assert trainer.network.gradient_checkpointing == expected
    assert f"Gradient checkpointing is {'on' if expected else 'off'}" in log_of(trainer)


def test_a_step_that_runs_out_of_memory_is_taken_again_with_checkpointing(phantoms):
    def run_out(network, _):
        if not network.gradient_checkpointing:
            raise torch.cuda.OutOfMemoryError

    roomy, tight, fixed = (
        phantoms.trainer(f"{SMALL} --seed 0 {more}") for more in ("", "", "--checkpointing off")
    )
    [batch] = first_batches(roomy)
    tight.network.register_forward_pre_hook(run_out)
    assert tight.train_step(batch) == roomy.train_step(batch)
    assert_close(tight.network.state_dict(), roomy.network.state_dict())

    fixed.network.register_forward_pre_hook(run_out)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        fixed.train_step(batch)


def test_running_out_of_memory_after_unscaling_is_survived_too(phantoms):
    trainer = phantoms.trainer(SMALL)
    trainer.grad_scaler = torch.amp.GradScaler("cpu", init_scale=4)

    def run_out(*_):
        if not trainer.network.gradient_checkpointing:
            raise torch.cuda.OutOfMemoryError

    trainer.optimizer.register_step_pre_hook(run_out)
    trainer.train_step(*first_batches(trainer))
    assert trainer.optimizer.state
    assert trainer.grad_scaler.get_scale() == 4


def test_plans_are_refused_once_their_data_has_been_preprocessed_differently(phantoms):
    phantoms.trainer(SMALL)
    phantoms.edit("nnUNetPlans", transpose_forward=[2, 0, 1])
    with pytest.raises(SlenderError, match="nnUNetPlans, which now differs in transpose_forward"):
        get_trainer_from_args("1", "3d_fullres", 0, "nnUNetTrainerCMR", "test", device=CPU)


def test_resenc_plans_give_their_blocks_per_stage(phantoms):
    configurations = phantoms.plans("nnUNetPlans")["configurations"]
    network = configurations["3d_fullres"]["architecture"]["arch_kwargs"]
    del network["n_conv_per_stage"]
    network |= {"n_blocks_per_stage": [1, 3, 4, 6], "n_conv_per_stage_decoder": [1, 1, 1]}
    phantoms.edit("nnUNetPlans", configurations=configurations)
    encoder = phantoms.trainer(SMALL).network.encoder
    assert [len(stage) for stage in (*encoder.stages, encoder.bottleneck)] == [1, 3, 1, 3]


def test_subclass_that_replaces_train_step_trains(phantoms, monkeypatch):
    monkeypatch.setattr(SlenderTrainer, "train_step", nnUNetTrainer.train_step)
    trainer = phantoms.trainer(SMALL)
    trainer.run_training()
    assert log_of(trainer).count("Steps: 2") == 2
    assert "Loss terms: beta 0.1500" in log_of(trainer)

    trainer = phantoms.trainer(SMALL)
    next(trainer.network.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(SystemExit, match="gradients are not finite"):
        trainer.run_training()


@pytest.mark.parametrize("schedule", ["--iterations 3", "--minutes 0.05"])
def test_subclass_with_custom_loop_warms_up(phantoms, monkeypatch, schedule):
    monkeypatch.setattr(SlenderTrainer, "run_training", nnUNetTrainer.run_training)
    trainer = phantoms.trainer(
        f"--epochs 1 --width 4 --patch-size 16 16 16 --batch-size 2 {schedule} --warmup 0.9"
    )
    trainer.num_iterations_per_epoch, rates = 3, []
    trainer.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    trainer.run_training()
    assert rates[0] <= rates[1] < rates[2]


def build_subclass(phantoms, *bases, **attributes):
    plans = phantoms.plans("tiny") | {"continue_training": False}
    trainer = type("nnUNetTrainerMixed", bases, attributes)(plans, "2d", 0, phantoms.plans("dataset"), CPU)
    trainer.initialize()
    return trainer


def test_nnunets_scheduler_variant_applies_after_our_trainer(phantoms):
    slender(f"plan 1 --name tiny {TINY}")
    trainer = build_subclass(phantoms, nnUNetTrainerCMR, nnUNetTrainerCosAnneal)
    assert isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.CosineAnnealingLR)


@requires_nnunet_2_9
def test_growing_patches_need_a_divisor_that_includes_the_packing(phantoms):
    from nnunetv2.training.nnUNetTrainer.variants.patch_size.nnUNetTrainer_PGPS import PGPSEfficiencyMixin

    slender(f"plan 1 --name tiny --preset light {TINY} --patch-size 16 16")
    configurations = phantoms.plans("tiny")["configurations"]
    configurations["2d"]["slender"]["packing"] = [2, 2]
    phantoms.edit("tiny", configurations=configurations)
    with pytest.raises(SystemExit, match=r"Set patch_size_divisor = \(8, 8\)"):
        build_subclass(phantoms, PGPSEfficiencyMixin, nnUNetTrainerCMR)
    trainer = build_subclass(phantoms, PGPSEfficiencyMixin, nnUNetTrainerCMR, patch_size_divisor=(8, 8))
    trainer.run_training()
    assert "Patch size: (8, 8)" in log_of(trainer)
    assert "Training done" in log_of(trainer)


def test_subclass_without_compound_loss_gets_no_skeleton_target(phantoms, monkeypatch):
    monkeypatch.setattr(SlenderTrainer, "_build_loss", nnUNetTrainer._build_loss)
    trainer = phantoms.trainer(f"{SMALL} --skeleton-weight 1")
    trainer.run_training()
    assert len(first_batches(trainer)[0]["target"]) == len(trainer.loss.weight_factors)
    assert "Loss terms" not in log_of(trainer)


@pytest.mark.slow
def test_plans_may_name_our_networks_for_the_stock_trainer(phantoms):
    """nnU-Net imports them only from a registered plugin."""
    slender(f"plan 1 --name tiny {SMALL}")
    configurations = phantoms.plans("tiny")["configurations"]
    configurations["3d_fullres"]["architecture"]["network_class_name"] = (
        "nnunetv2_slender.architectures.CMRUNet"
    )
    phantoms.edit("tiny", configurations=configurations)
    (phantoms.directory / "build.py").write_text(
        "import torch; from nnunetv2.run.run_training import get_trainer_from_args as get\n"
        "trainer = get('1', '3d_fullres', 0, 'nnUNetTrainer', 'tiny', device=torch.device('cpu'))\n"
        "trainer.initialize(); print(type(trainer.network))"
    )
    assert "CMRUNet'>" in phantoms.run("python build.py")


def test_two_stage_plans_are_refused_rather_than_trained_on_nan(phantoms):
    configurations = phantoms.plans("nnUNetPlans")["configurations"]
    del configurations["2d"]["architecture"]["arch_kwargs"]["strides"][2:]
    phantoms.edit("nnUNetPlans", configurations=configurations)
    with pytest.raises(SlenderError, match="2d has 2 stages"):
        get_trainer_from_args("1", "2d", 0, "nnUNetTrainerBaseline", device=CPU)
