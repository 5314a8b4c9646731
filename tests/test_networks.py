"""What holds for the network of every trainer."""

import io
import math

import pytest
import torch
from networks import TOPOLOGIES, TRAINERS, build
from torch.testing import assert_close

from nnunetv2_slender.errors import SlenderError

STOCK = ("Baseline", "Contour", "UNet_CMRB")


def combinations(trainers, topologies=TOPOLOGIES):
    pairs = [
        (t, topology) for t in trainers for topology in topologies if t != "DeepLabV3" or topology == "2d"
    ]
    return pytest.mark.parametrize(("trainer", "topology"), pairs)


def gradients(network, x):
    network.zero_grad()
    torch.manual_seed(0)
    sum((output.float() * torch.randn(output.shape)).mean() for output in network(x)).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}


@combinations(TRAINERS)
@pytest.mark.parametrize("residual", [False, True], ids=["plain", "ResEnc"])
def test_outputs_have_the_planned_sizes_and_deep_supervision_is_a_switch(trainer, topology, residual):
    network, x = build(trainer, topology, residual=residual)
    halved = [n // stride for n, stride in zip(x.shape[2:], TOPOLOGIES[topology][1][1], strict=True)]
    with torch.no_grad():
        for mode in (network.train, network.eval):
            outputs = mode()(x)
            assert [list(output.shape) for output in outputs] == [[2, 3, *x.shape[2:]], [2, 3, *halved]]
        network.decoder.deep_supervision = False
        assert torch.equal(network(x), outputs[0])
        assert network(x[:1].repeat_interleave(3, dim=-1)).shape == (1, 3, *x.shape[2:-1], 3 * x.shape[-1])


@pytest.mark.parametrize("trainer", ["CMR_AAB", "BoT", "MedNeXt", "DeepLabV3"])
def test_plans_deeper_than_a_rival_get_all_their_outputs(trainer):
    network, x = build(trainer, ([3] * 7, [(1, 1), *[(2, 2)] * 5, (2, 1)], (128, 64)))
    assert [output.shape[2:] for output in network(x)] == [(128 >> s, 64 >> s) for s in range(6)]


@combinations(TRAINERS)
def test_every_parameter_gets_a_gradient(trainer, topology):
    # A norm cancels the bias before it, whose gradient may therefore be exactly 0.
    found = gradients(*build(trainer, topology))
    assert [name for name, gradient in found.items() if gradient is None] == []
    assert [name for name, gradient in found.items() if not gradient.any() and "bias" not in name] == []


@combinations(TRAINERS)
def test_saved_weights_predict_the_same_in_a_new_network(trainer, topology):
    trained, x = build(trainer, topology)
    trained(x)  # moves batch norm's statistics
    file = io.BytesIO()
    torch.save(trained.state_dict(), file)
    file.seek(0)

    new, _ = build(trainer, topology, deep_supervision=False)
    with torch.inference_mode():
        expected = trained.eval()(x)[0]
        assert not torch.allclose(new.eval()(x), expected)
    new.load_state_dict(torch.load(file))
    with torch.inference_mode():
        assert torch.equal(new(x), expected)


@combinations(TRAINERS, ["2d"])
def test_only_what_pretraining_skips_depends_on_the_classes(trainer, topology):
    few, many = (build(trainer, topology, classes)[0].state_dict() for classes in (2, 5))
    assert few.keys() == many.keys()
    assert {key for key in few if few[key].shape != many[key].shape} == {
        k for k in few if ".seg_layers." in k
    }


@combinations(TRAINERS, ["2d", "3d"])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_half_precision_stays_finite_on_large_activations(trainer, topology, half):
    network, x = build(trainer, topology)
    with torch.autocast("cpu", half):
        outputs = network(1000 * x)
        assert all(output.dtype == half and output.isfinite().all() for output in outputs)
        if trainer != "DeepLabV3":  # Its backward pass takes a minute on a CPU without half precision.
            assert all(gradient.isfinite().all() for gradient in gradients(network, 1000 * x).values())


@combinations([trainer for trainer in TRAINERS if trainer not in STOCK], ["2d", "anisotropic"])
def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(trainer, topology):
    network, x = build(trainer, topology)
    expected, kept = gradients(network, x), network.compute_conv_feature_map_size([64] * (x.ndim - 2))
    network.gradient_checkpointing = True
    assert_close(gradients(network, x), expected)
    assert 0 < network.compute_conv_feature_map_size([64] * (x.ndim - 2)) < kept / 2


@pytest.mark.parametrize(
    ("trainer", "topology", "checkpointing"),
    [
        ("CMR", "3d", True),
        ("CMR_AAB", "anisotropic", False),
        ("CMR_NoGC", "2d", False),
        ("UNet_CMRB", "2d", False),
        ("BoT", "anisotropic", False),
        ("BoT_HFIB", "2d", True),
        ("MedNeXt", "anisotropic", True),
        ("DeepLabV3", "2d", False),
    ],
)
def test_it_compiles_as_one_graph(trainer, topology, checkpointing):
    torch.compiler.reset()
    network, x = build(trainer, topology)
    network.gradient_checkpointing = checkpointing
    network, x = network.double().train(trainer != "DeepLabV3"), x.double()  # which has dropout
    assert_close(torch.compile(network, backend="eager", fullgraph=True)(x), network(x))


def test_memory_is_estimated_with_the_synchronised_norms_of_several_gpus(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    network, x = build("BoT", "2d", norm_op="torch.nn.BatchNorm2d")
    network = torch.nn.SyncBatchNorm.convert_sync_batchnorm(network)
    assert network.compute_conv_feature_map_size(x.shape[2:]) > x.numel()
    assert all(module.training for module in network.modules())


@combinations(TRAINERS, ["2d"])
def test_nan_is_never_a_prediction(trainer, topology):
    network, x = build(trainer, topology, deep_supervision=False)
    x[0, 0, 0, 0] = math.nan
    with pytest.raises(SlenderError, match="The image may contain NaN"), torch.inference_mode():
        network.eval()(x)


def test_compiled_network_rejects_nan_without_a_graph_break():
    torch.compiler.reset()
    network, x = build("Baseline", "2d", deep_supervision=False)
    compiled = torch.compile(network.eval(), backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x), network(x), atol=1e-4, rtol=1e-4)
        x[0, 0, 0, 0] = math.nan
        with pytest.raises(SlenderError, match="gets no mask"):
            compiled(x)


@combinations([trainer for trainer in TRAINERS if trainer not in STOCK], ["2d"])
def test_a_wrong_size_names_one_that_works(trainer, topology):
    network, _ = build(trainer, topology)
    with pytest.raises(ValueError, match=r"Pad it to \(12, 8\)"):
        network(torch.zeros(1, 2, 9, 8))
