import math
import re

import pytest
import references
import torch
from files import voxels
from networks import TRAINERS, build
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from workspace import FINAL, PHANTOMS, SCRIPTS, TINY, edit_checkpoint, requires_nnunet_2_9, slender

from nnunetv2_slender.architectures import CMRBlock, WindowAttention
from nnunetv2_slender.losses import contour_loss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_block_equals_the_equations():
    block = CMRBlock(torch.nn.Conv3d, 8, 16, stride=2).double()
    x = torch.randn(2, 8, 8, 10, 12, dtype=torch.double)
    expected = references.block(x, block.state_dict(), (3, 3, 3), (2, 2, 2))
    assert_close(block.cuda()(x.cuda()).cpu(), expected)


@pytest.mark.parametrize("size", [(160, 128, 112), (162, 128, 111)], ids=["whole", "padded"])
def test_more_than_65535_windows_on_the_fused_kernels(size):
    attention = WindowAttention(torch.nn.Conv3d, 8, (4, 4, 4))
    x = torch.randn(2, 8, *size)
    corner = (slice(1, 2), slice(None), slice(156, None), slice(124, None), slice(108, None))
    expected = references.self_attention(x[corner], attention.state_dict(), (4, 4, 4))
    x = x.cuda().requires_grad_()
    with torch.autocast("cuda"), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        y = attention.cuda()(x)
    y.float().sum().backward()
    assert_close(y[corner].float().cpu(), expected, rtol=0.01, atol=0.01)
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("trainer", TRAINERS)
def test_half_precision_stays_finite_on_large_activations(trainer):
    network, x = build(trainer, "2d" if trainer == "DeepLabV3" else "3d")
    with torch.autocast("cuda"):
        outputs = network.cuda()(1000 * x.cuda())
    sum(output.float().mean() for output in outputs).backward()
    assert all(output.isfinite().all() for output in outputs)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("size", [(9, 8), (5, 6, 7)])
def test_contour_loss_under_autocast_equals_numpy(size):
    probabilities, target = torch.rand(2, 5, *size).half(), torch.rand(2, 5, *size) < 0.3
    mask = torch.rand(2, 1, *size) < 0.8
    with torch.autocast("cuda"):
        actual = contour_loss(probabilities.cuda(), target.cuda(), mask=mask.cuda())
    assert actual.item() == pytest.approx(references.contour_loss(probabilities, target, mask=mask), rel=1e-5)


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_checkpointing_needs_no_more_memory_than_the_stock_trainer(phantoms, monkeypatch, compiled):
    monkeypatch.setenv("nnUNet_compile", compiled)

    def peak(name):
        trainer = phantoms.trainer("--patch-size 128 128 128 --checkpointing on", name, device="cuda")
        batch = next(trainer.get_dataloaders()[0])
        trainer.train_step(batch)
        # Not counting what the other trainer may still hold.
        weights = sum(parameter.nbytes for parameter in trainer.network.parameters())
        trainer.optimizer.zero_grad()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        trainer.train_step(batch)
        return torch.cuda.max_memory_allocated() - before + 2 * weights

    assert peak("nnUNetTrainerCMR") <= peak("nnUNetTrainer")


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("checkpointing", ["off", "on"])
@pytest.mark.parametrize("trainer", ["nnUNetTrainerCMR", "nnUNetTrainerBoT"])
def test_train_compiled_on_gpus_and_predict_on_the_cpu(phantoms, trainer, checkpointing, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    slender(f"plan 1 --name tiny {TINY} --checkpointing {checkpointing}")
    train = f"nnUNetv2_train 1 3d_fullres 0 -tr {trainer} -p tiny -num_gpus {gpus}"
    output = phantoms.run(train, nnUNet_compile="true", TORCH_LOGS="graph_breaks")
    assert "Using torch.compile" in output
    assert "Graph break" not in output
    assert phantoms.predict(trainer, "3d_fullres").shape == (32, 32, 32)


def test_the_preset_trains_compiled_and_goes_on_from_its_checkpoint(phantoms):
    slender(f"plan 1 --name tiny --preset light {TINY} --width 8 --patch-size 16 16 16")
    configurations = phantoms.plans("tiny")["configurations"]
    configurations["3d_fullres"]["slender"]["packing"] = [1, 2, 2]
    phantoms.edit("tiny", configurations=configurations)
    train = "nnUNetv2_train 1 3d_fullres 0 -tr nnUNetTrainerCMR -p tiny"
    phantoms.run(train, nnUNet_compile="true")
    phantoms.edit("tiny", slender=phantoms.plans("tiny")["slender"] | {"epochs": 3})
    assert "Epoch 2" in phantoms.run(f"{train} --c", nnUNet_compile="true")
    assert phantoms.predict("nnUNetTrainerCMR", "3d_fullres").shape == (32, 32, 32)


@requires_nnunet_2_9
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CMR", ""),
        ("CMR", "--optimizer muon --norm batch --skeleton-weight 1"),
        ("BoT", ""),
        ("Baseline", ""),
    ],
)
def test_training_step_does_not_synchronize(phantoms, monkeypatch, name, options):
    monkeypatch.setenv("nnUNet_compile", "false")
    trainer = phantoms.trainer(f"{TINY} --width 8 --seed 0 {options}", f"nnUNetTrainer{name}", device="cuda")
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    outputs = [trainer.train_step(next(trainer.dataloader_train))]  # creates the optimizer's state
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs += [trainer.train_step(next(trainer.dataloader_train)) for _ in range(2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(output["loss"].isfinite() for output in outputs)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_nan_freezes_the_weights_and_its_case_is_named(phantoms, monkeypatch, optimizer):
    monkeypatch.setenv("nnUNet_compile", "false")
    trainer = phantoms.trainer(f"{TINY} --width 8 --optimizer {optimizer}", device="cuda")
    trainer.grad_scaler = torch.amp.GradScaler(init_scale=1)  # so that no finite step is skipped
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    batches = [next(trainer.dataloader_train) for _ in range(3)]
    batches[1]["keys"], batches[1]["data"][1, 0, 0, 0, 0] = ["finite", "corrupt"], math.nan
    snapshots = [torch.nn.utils.parameters_to_vector(trainer.network.parameters())]
    for batch in batches:
        trainer.train_step(batch)
        snapshots.append(torch.nn.utils.parameters_to_vector(trainer.network.parameters()))
    assert not torch.equal(snapshots[0], snapshots[1])
    assert torch.equal(snapshots[1], snapshots[3])
    with pytest.raises(SystemExit, match="images of corrupt contain NaN"):
        trainer.on_train_epoch_end([])


@requires_nnunet_2_9
def test_torchrun_trains_on_a_time_budget(phantoms):
    slender(f"plan 1 --name tiny {TINY.replace('--iterations 2', '--minutes 0.3')} --seed 0")
    launcher = "python -m torch.distributed.run --nproc-per-node gpu --master-addr 127.0.0.1 --no-python"
    train = f"{SCRIPTS / 'nnUNetv2_train'} 1 2d 0 -tr nnUNetTrainerCMR -p tiny"
    output = phantoms.run(f"{launcher} {train}", nnUNet_compile="false")
    assert "Distributed launcher detected" in output
    assert int(re.findall(r"Steps: (\d+)", output)[-1]) > 1
    assert "Mean Validation Dice" in output


@requires_nnunet_2_9
@pytest.mark.parametrize("compiled", ["off", "on"])
def test_streaming_prediction_rejects_nan(phantoms, compiled):
    model = phantoms.untrained(TINY)
    predict = (
        f"nnUNetv2_predict_streaming -d 1 -c 3d_fullres -f 0 -tr nnUNetTrainerCMR -p test -npp 1 -nps 1"
        f" --compile {compiled} -i raw/{PHANTOMS}/imagesTs -o"
    )
    phantoms.run(f"{predict} finite")
    assert voxels(phantoms.directory / "finite" / "kidney_05.nii.gz").any()
    with edit_checkpoint(model / "fold_0" / FINAL) as checkpoint:
        checkpoint["network_weights"]["decoder.seg_layers.2.bias"][0] = math.nan
    assert "gets no mask" in phantoms.run(f"{predict} nan", status=1)
    assert not list(phantoms.directory.glob("nan/*.nii.gz"))


def test_check_predict_and_heatmap_find_the_gpu(phantoms):
    phantoms.untrained(TINY)
    assert "GB on the GPU" in phantoms.run("slender check 1 -p test -tr nnUNetTrainerCMR")
    images = f"raw/{PHANTOMS}/imagesTs"
    assert "Device: cuda" in phantoms.run(f"slender predict 1 -i {images} -o gpu")
    phantoms.run(f"slender predict 1 -i {images} -o cpu -device cpu")
    gpu, cpu = (voxels(phantoms.directory / device / "kidney_05.nii.gz") for device in ("gpu", "cpu"))
    assert (gpu == cpu).mean() > 0.98
    assert "Wrote" in phantoms.run(f"slender heatmap 1 -i {images} -o heat.png")
