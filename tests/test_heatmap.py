"""`slender heatmap`, held to Grad-CAM written plainly on one tile."""

import json

import numpy as np
import pytest
import torch
from files import save, volume
from PIL import Image as Picture
from torch.nn import functional
from workspace import PHANTOMS, TINY, read_json

from nnunetv2_slender.datasets.images import Geometry, Image
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.prediction.heatmaps import heat_maps
from nnunetv2_slender.prediction.predictor import Predictor
from nnunetv2_slender.prediction.trained import Choice, Trained

pytestmark = pytest.mark.slow

NAMES = list(LABELS)[1:]
SCAN = kidney_phantom(7, size=32).image
IMAGES = f"raw/{PHANTOMS}/imagesTs"


def predictor_of(model, transpose=None):
    if transpose:
        plans = read_json(model / "plans.json")
        plans |= {"transpose_forward": transpose, "transpose_backward": np.argsort(transpose).tolist()}
        (model / "plans.json").write_text(json.dumps(plans))
    return Predictor(Trained.find(Choice(str(model))), "cpu")


@pytest.mark.parametrize("trainer", ["CMR", "Baseline", "BoT"])
def test_probabilities_and_grad_cam_equal_the_definitions(phantoms, trainer):
    predictor = predictor_of(phantoms.untrained(TINY, f"nnUNetTrainer{trainer}"))
    maps = heat_maps(predictor, SCAN, NAMES, None)
    assert bool(maps.attention) == (trainer == "CMR")

    network, kept = predictor.nnunet.network.requires_grad_(), []
    network.decoder.stages[-2].register_forward_hook(lambda *arguments: kept.append(arguments[-1]))
    [logits] = network(predictor.prepare(SCAN).data[None])
    predicted = [name for name in NAMES if (logits.argmax(0) == LABELS[name]).any()]
    assert any(maps.grad_cams[name].any() for name in predicted)
    for name in predicted:
        score = logits[LABELS[name]][logits.argmax(0) == LABELS[name]].sum()
        [gradient] = torch.autograd.grad(score, kept[-1], retain_graph=True)
        cam = (gradient.mean((2, 3, 4), keepdim=True) * kept[-1]).sum(1, keepdim=True).detach()
        cam = functional.interpolate(cam, SCAN.size, mode="trilinear")[0, 0].relu()
        assert np.allclose(maps.grad_cams[name], cam / (cam.max() or 1), atol=1e-3)
        inner = np.s_[4:-4, 4:-4, 4:-4]  # nnU-Net's weights for a tile's corners underflow.
        expected = logits.detach().softmax(0)[LABELS[name]]
        assert np.allclose(maps.probabilities[name][inner], expected[inner], atol=0.01)


@pytest.mark.parametrize(
    ("configuration", "favoured", "axes"), [("3d_fullres", "x", "zyx"), ("2d", "z", "zy")]
)
def test_the_attention_is_named_by_the_files_axes_and_lies_on_their_grid(
    phantoms, configuration, favoured, axes
):
    patch = "16 16 16" if configuration == "3d_fullres" else "16 16"
    model = phantoms.untrained(f"{TINY} --patch-size {patch}", configuration=configuration)
    predictor = predictor_of(model, transpose=[2, 0, 1])
    with torch.no_grad():
        predictor.nnunet.network.decoder.stages[-1].blocks[-1].attention.map_attention.bias[0] += 20
    pixels = SCAN.pixels[:18, :20, :12].copy()
    pixels[:, :3] = 0  # which nnU-Net cuts off
    maps = heat_maps(predictor, Image(pixels, Geometry((5, 4, 3))), ["vein"], "encoder.stages.1")
    assert "".join(maps.attention) == axes
    assert maps.grad_cams["vein"].shape == maps.probabilities["vein"].shape == pixels.shape[:3]
    assert np.isnan(maps.attention[favoured][:, :3]).all()
    assert maps.attention[favoured][:, 3:].min() > 0.99
    assert np.allclose(sum(maps.attention.values())[:, 3:], 1, atol=1e-4)


def test_the_command_draws_a_row_for_each_class_and_refuses_mistakes(phantoms):
    phantoms.untrained(TINY)
    save(phantoms.directory / "two/a.nii", scan := volume(SCAN.pixels[..., 0], spacing=(4, 4, 4)))
    save(phantoms.directory / "two/b.nii", scan)

    def height(options):
        phantoms.call(f"slender heatmap 1 -device cpu -i {IMAGES} -o heat.png {options}")
        with Picture.open(phantoms.directory / "heat.png") as picture:
            return picture.height

    assert height("") / height("-i two --case b --label artery --slice 3 --overwrite") == pytest.approx(
        5 / 2, rel=0.05
    )
    for options, message in {
        "": "exists",
        "-o a.png -i two": "Choose --case from: a, b",
        "-o a.png --label liver": "vein, kidney, artery, tumour",
        "-o a.png --slice 32": "from 0 to 31",
        "-o a.png --layer nothing": "from: encoder.stages.0",
        "-o a.png --layer decoder.seg_layers.0": "gives no features",
        "-o a.jpg": "must end in .png",
    }.items():
        with pytest.raises(SystemExit, match=message):
            height(options)
    assert not (phantoms.directory / "a.png").exists()
