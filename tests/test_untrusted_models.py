"""Loading someone else's model runs none of their code."""

import json
import os

import pytest
import torch
from workspace import FINAL, PHANTOMS, TINY, read_json, start_trainer

from nnunetv2_slender.workspace.nnunet_compat import load_checkpoint_file

pytestmark = pytest.mark.workflow

COMMANDS = ["predict {} -o masks", "heatmap {} -o heat.png"]


class CreatesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def rewrite_as_pth(model, **changes):
    checkpoint = load_checkpoint_file(str(model / "fold_0" / FINAL))
    (model / "fold_0" / FINAL).unlink()
    torch.save(checkpoint | changes, model / "fold_0" / "checkpoint_final.pth")


def assert_commands_reject(phantoms, model, message):
    for command in COMMANDS:
        with pytest.raises(SystemExit, match=message):
            phantoms.call(f"slender {command.format(model)} -i raw/{PHANTOMS}/imagesTs -device cpu")


def test_pickled_function_call_in_checkpoint_is_rejected(phantoms):
    model, marker = phantoms.untrained(TINY, configuration="2d"), phantoms.directory / "marker"
    rewrite_as_pth(model, logging=CreatesDirectory(marker))
    assert_commands_reject(phantoms, model, r"(?s)Cannot load .*mkdir")
    with pytest.raises(SystemExit, match=r"(?s)Cannot load .*mkdir"):
        start_trainer(resume=True)
    assert not marker.exists()


@pytest.mark.parametrize("trainer", ["nnUNetTrainerCMR", "nnUNetTrainerBaseline", "nnUNetTrainer"])
def test_plans_that_name_a_function_or_an_untrusted_module_are_rejected(phantoms, monkeypatch, trainer):
    model, marker = phantoms.untrained(TINY, "nnUNetTrainerBaseline", "2d"), phantoms.directory / "marker"
    rewrite_as_pth(model, trainer_name=trainer)
    (phantoms.directory / "bundled_module.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    monkeypatch.syspath_prepend(phantoms.directory)
    plans = read_json(model / "plans.json")
    for name in ("os.mkdir", "bundled_module.Activation"):
        arguments = plans["configurations"]["2d"]["architecture"]["arch_kwargs"]
        arguments |= {"nonlin": name, "nonlin_kwargs": {"path": str(marker)}}
        (model / "plans.json").write_text(json.dumps(plans))
        assert_commands_reject(phantoms, model, f"The plans name '{name}'")
    assert not marker.exists()
