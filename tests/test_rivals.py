"""The rivals compute what their libraries do."""

import sys

import pytest
import torch
from networks import build
from torch.testing import assert_close
from torchvision.models.segmentation import deeplabv3_resnet50

from nnunetv2_slender.architectures.rivals.monai import import_monai
from nnunetv2_slender.errors import SlenderError


def copy(sources, targets):
    for source, target in zip(sources, targets, strict=True):
        for own, other in zip(source.state_dict().values(), target.state_dict().values(), strict=True):
            other.copy_(own)


def test_mednext_is_monais_small_one():
    topology = ([3] * 6, [(1, 1), *[(2, 2)] * 5], (64, 32))
    ours, x = build("MedNeXt", topology, features_per_stage=32)
    monai = import_monai("networks.nets.mednext").create_mednext("S", 2, 2, 3, deep_supervision=True)
    levels = zip([monai.stem, *monai.down_blocks], [*monai.enc_stages, monai.bottleneck], strict=True)
    stages = zip(monai.up_blocks, monai.dec_stages, strict=True)
    copy([torch.nn.Sequential(*pair) for pair in (*levels, *stages)], [*ours.encoder, *ours.decoder.stages])
    for head, layer in zip([*monai.out_blocks, monai.out_0], ours.decoder.seg_layers, strict=True):
        layer.load_state_dict({"weight": head.conv_out.weight.transpose(0, 1), "bias": head.conv_out.bias})
    assert_close(ours(x), list(monai(x)), rtol=1e-4, atol=1e-4)


def test_deeplab_is_torchvisions():
    ours, x = build("DeepLabV3", ([3] * 3, [1, 2, 2], (32, 48)), deep_supervision=False)
    theirs = deeplabv3_resnet50(weights_backbone=None, num_classes=3)
    theirs.backbone.conv1 = torch.nn.Conv2d(2, 64, 7, 2, 3, bias=False)
    copy(
        [theirs.backbone, torch.nn.Sequential(*theirs.classifier)[:-1], theirs.classifier[-1]],
        [ours.encoder, *ours.decoder.stages, *ours.decoder.seg_layers],
    )
    assert_close(ours.eval()(x), theirs.eval()(x)["out"])


def test_without_monai_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "monai.networks.nets", None)
    with pytest.raises(SlenderError, match="pip install monai"):
        build("MedNeXt", "2d")
