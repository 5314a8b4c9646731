"""Importing MONAI, whose release 1.6 asks for a decorator that PyTorch 2.16 has dropped."""

import importlib
from types import ModuleType
from unittest import mock

import torch


def import_monai(module: str) -> ModuleType:
    # Only its network DiNTS is decorated, and only for TorchScript.
    with mock.patch.object(torch.jit, "interface", lambda kind: kind, create=True):
        return importlib.import_module(f"monai.{module}")
