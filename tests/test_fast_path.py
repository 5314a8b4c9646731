"""The fast path changes no result. test_kernels.py tries its parts, and test_cmr.py the equations."""

import copy
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import TOPOLOGIES, TRAINERS, build, randomised
from PIL import Image
from torch import nn
from torch.nn import functional

from nnunetv2_slender.architectures.fast import allocator, machine, winograd
from nnunetv2_slender.metrics import dice

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

every_network = pytest.mark.parametrize(
    ("trainer", "topology"),
    [(t, topology) for t in TRAINERS for topology in TOPOLOGIES if t != "DeepLabV3" or topology == "2d"],
)


def outputs_and_gradient(network, x):
    outputs = network(x)
    torch.manual_seed(0)
    gradients = torch.autograd.grad(outputs, network.parameters(), [torch.randn(o.shape) for o in outputs])
    return torch.cat([output.flatten() for output in outputs]), torch.cat([g.flatten() for g in gradients])


def relative_errors(network, x, monkeypatch, training=False):
    """Of the outputs and of the gradient, against PyTorch's own layers in float32."""
    fast = outputs_and_gradient(network.train(training), x)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    plain = outputs_and_gradient(network, x)
    assert fast[0].dtype == torch.float32
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(fast, plain, strict=True)]


@every_network
def test_outputs_and_gradients_are_those_of_pytorchs_own_layers(trainer, topology, monkeypatch):
    of_outputs, of_gradient = relative_errors(*build(trainer, topology), monkeypatch)
    assert of_outputs < 1e-4
    assert of_gradient < 1e-2  # Rounding may tip a voxel over a ReLU's or a pooling's edge.


@pytest.mark.parametrize("trainer", ["Baseline", "UNet_CMRB", "CMR", "BoT_CFEB"])
@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("norm", ["Instance", "Batch"])
def test_one_sample_on_resenc_plans(trainer, topology, norm, monkeypatch):
    layer = f"torch.nn.{norm}Norm{2 if topology == '2d' else 3}d"
    network, x = build(trainer, topology, residual=True, norm_op=layer)
    assert max(relative_errors(randomised(network).float(), x[:1], monkeypatch, training=True)) < 1e-2


def test_an_empty_batch_and_another_default_device():
    network, x = build("CMR", "2d", deep_supervision=False, norm_op="torch.nn.BatchNorm2d")
    assert network.eval()(x[:0]).shape == (0, 3, 12, 20)
    network, _ = build("CMR", "2d", deep_supervision=False)
    expected = network(x)
    with torch.device("meta"):
        assert torch.equal(network(x), expected)


@pytest.mark.parametrize("trainer", ["CMR", "BoT_CFEB", "Baseline", "MedNeXt"])
@pytest.mark.parametrize("topology", ["2d", "3d"])
def test_bfloat16_stays_close(trainer, topology, monkeypatch):
    monkeypatch.setenv("SLENDER_CPU_PRECISION", "bfloat16")
    of_outputs, of_gradient = relative_errors(*build(trainer, topology), monkeypatch)
    assert 1e-4 < of_outputs < 0.1
    assert of_gradient < 0.7


@pytest.mark.slow
def test_a_trained_network_keeps_its_dice_on_real_images(data, monkeypatch):
    def tiles(name):
        image, label = (
            Image.open(data / "CHASE_DB1" / f"Image_{name}{end}") for end in (".jpg", "_1stHO.png")
        )
        green, label = (
            torch.tensor(np.array(a)[224:736, 224:736]).float() for a in (image.split()[1], label)
        )
        both = torch.stack(((green - green.mean()) / green.std(), label))
        return both.unfold(1, 64, 64).unfold(2, 64, 64).flatten(1, 2)[:, :, None]

    network, _ = build("CMR", "2d", classes=1, channels=1, deep_supervision=False, features_per_stage=8)
    training, (images, labels) = torch.cat([tiles("01L"), tiles("02L")], 1), tiles("01R")
    optimizer = torch.optim.AdamW(network.parameters(), 0.01)
    for _ in range(120):
        x, target = training[:, torch.randint(training.shape[1], (4,))]
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(network(x), target, pos_weight=torch.tensor(2)).backward()
        optimizer.step()

    @torch.no_grad()
    def score():
        return dice((network.eval()(images) > 0).numpy(), labels.bool().numpy())

    monkeypatch.setattr(winograd, "_NARROWEST", 1)  # as in a network of the usual width
    fast = score()
    monkeypatch.setenv("SLENDER_CPU_PRECISION", "bfloat16")
    halved = score()
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    plain = score()
    assert plain > 0.5
    assert [fast, halved] == pytest.approx([plain, plain], abs=0.001)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_chosen_where_the_cpu_has_it(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert not machine.uses_bfloat16()
    monkeypatch.delenv("SLENDER_CPU_PRECISION")
    assert machine.uses_bfloat16() == native


@every_network
@pytest.mark.parametrize("channels", [1, 2])
def test_no_layer_leaves_the_fast_layout(trainer, topology, channels):
    network, x = build(trainer, topology, channels=channels)
    left = []
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d) or "Norm" in type(module).__name__:
            module.register_forward_pre_hook(
                lambda _, x, name=name: left.extend([name] * (x[0].stride(1) > 1))
            )
    with torch.no_grad():
        assert all(output.is_contiguous() for output in network(x))
    # DeepLabV3's pooled branch has one voxel, and so no layout to hand on.
    assert [name for name in left if trainer != "DeepLabV3" or "encoder" in name] == []


def test_a_copy_runs_on_weights_of_its_own():
    network, x = build("CMR", "2d", deep_supervision=False)
    expected = network(x)
    copies = [copy.deepcopy(network), pickle.loads(pickle.dumps(network))]
    nn.init.zeros_(network.decoder.seg_layers[-1].weight)
    assert all(torch.equal(each(x), expected) for each in copies)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_only_after_a_first_pass_and_without_checkpointing():
    code = """
import psutil, torch
from nnunetv2_slender.architectures import CMRUNet, accelerate

network = accelerate(CMRUNet(1, 2, 4, torch.nn.Conv2d, 3, (1, 2), 1, 2, 1))
for network.gradient_checkpointing in (True, True, False, False):
    network(torch.zeros(1, 1, 8, 8))
    before = psutil.Process().memory_info().rss
    torch.ones(2**25)
    print(psutil.Process().memory_info().rss - before > 2**26)
"""
    kept = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert kept == ["False", "False", "False", "True"]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_cpu_training_asks_for_huge_pages_in_time(phantoms, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    code = """
import torch
from nnunetv2.run.run_training import get_trainer_from_args

get_trainer_from_args("1", "2d", 0, "nnUNetTrainerCMR", device=torch.device("cpu"))
print(torch.empty(2**24).data_ptr() % 4096)  # PyTorch then aligns to pages.
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=phantoms.environment()).split()[-1] == b"0"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/slurm/job_1/step_0", "slurm/job_1/memory.max"),
        ("4:memory:/docker/a", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_job_or_container_counts(tmp_path, membership, file):
    assert allocator.memory_limit(tmp_path) > 1000
    files = {"proc/self/cgroup": membership, f"sys/fs/cgroup/{file}": 1000, "sys/fs/cgroup/memory.max": "max"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert allocator.memory_limit(tmp_path) == 1000
