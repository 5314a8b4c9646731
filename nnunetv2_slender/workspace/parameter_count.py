"""Counting a checkpoint's parameters without importing torch, and without running code from the file."""

import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from nnunetv2_slender.workspace.checkpoints import SAFETENSORS

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")


def count_parameters(checkpoint_path: Path) -> int | None:
    """Return the network's parameter count, or None if the file is not a readable nnU-Net checkpoint."""
    read_shapes = _read_safetensors_shapes if checkpoint_path.suffix == SAFETENSORS else _read_pth_shapes
    try:
        return sum(math.prod(shape) for shape in read_shapes(checkpoint_path))
    except Exception:  # Unpickling raises arbitrary exception types.
        return None


def _read_safetensors_shapes(path: Path) -> list[Sequence[int]]:
    """nnU-Net stores each weight once. The names of all other tensors contain "/" or start with "__"."""
    with safe_open(path, "numpy") as file:
        return [
            file.get_slice(name).get_shape()
            for name in file.keys()  # noqa: SIM118 (not a dict)
            if "/" not in name and not name.startswith("__") and not name.endswith(_BUFFER_NAMES)
        ]


def _read_pth_shapes(path: Path) -> list[Sequence[int]]:
    with zipfile.ZipFile(path) as archive:
        [member] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(member) as file:
            weights = _StubUnpickler(file).load()["network_weights"]
    # A tensor is built from a storage, an offset and a shape. Most tensors appear under several keys.
    tensors = {tensor.arguments[:3] for key, tensor in weights.items() if not key.endswith(_BUFFER_NAMES)}
    return [shape for _, _, shape in tensors]


class _Stub:
    """Replaces every class and function that the pickle references, and only records its arguments."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any):
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Stub

    def persistent_load(self, storage: Any) -> Any:
        return storage[2]  # the key of its data in the archive
