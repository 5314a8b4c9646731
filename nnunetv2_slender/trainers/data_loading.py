"""Additions to nnU-Net's data loading: the worker count, an in-memory cache, and seeded batches."""

import math
import os
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch.utils.data import DataLoader, Dataset

from nnunetv2_slender.planning.settings import PLANS_KEY
from nnunetv2_slender.programs import get_max_thread_count, usable_cores
from nnunetv2_slender.trainers import memory

_WORKER_COUNT_VARIABLE = "nnUNet_n_proc_DA"
_MAX_SMALL_PATCH_VOXELS = 2**16
_MAX_CORES_WITHOUT_WORKERS = 4
_MAX_CACHE_BYTES = 2**32  # Other trainings may share the machine.


def has_small_patches(configuration: ConfigurationManager) -> bool:
    return math.prod(configuration.patch_size) <= _MAX_SMALL_PATCH_VOXELS


def choose_worker_count(configuration: ConfigurationManager, device: torch.device) -> int:
    """Return the number of data augmentation processes: nnU-Net's choice, limited to the usable cores."""
    worker_count = min(get_allowed_n_proc_DA(), usable_cores())
    if device.type != "cpu":  # torchrun and many GPU users set OMP_NUM_THREADS=1, and still need workers.
        return worker_count
    is_light_preset = PLANS_KEY in configuration.configuration and has_small_patches(configuration)
    if is_light_preset and get_max_thread_count() <= _MAX_CORES_WITHOUT_WORKERS:
        return 0  # A worker would preempt one of the step's threads for longer than loading takes.
    return worker_count if _WORKER_COUNT_VARIABLE in os.environ else min(worker_count, get_max_thread_count())


@contextmanager
def override_worker_count(worker_count: int) -> Iterator[None]:
    """Make nnU-Net build data loaders with `worker_count` processes."""
    previous_value = os.environ.get(_WORKER_COUNT_VARIABLE)
    os.environ[_WORKER_COUNT_VARIABLE] = str(worker_count)
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[_WORKER_COUNT_VARIABLE]
        else:
            os.environ[_WORKER_COUNT_VARIABLE] = previous_value


def limit_export_workers(trainer_class: type) -> None:
    """Limit the final validation's process pool, which has 8 workers by default, to the usable cores."""
    for base_class in trainer_class.__mro__:  # Each of nnU-Net's modules imports a copy of the count.
        module: Any = sys.modules.get(base_class.__module__)
        if hasattr(module, "default_num_processes"):
            module.default_num_processes = min(module.default_num_processes, usable_cores())
            os.environ["nnUNet_def_n_proc"] = str(module.default_num_processes)  # each worker's thread count


def get_cache_capacity(cache_count: int) -> int:
    """Return the capacity in bytes of each of `cache_count` caches."""
    return min(memory.get_available_bytes(torch.device("cpu")) // 4, _MAX_CACHE_BYTES) // cache_count


class CachedDataset:
    """Wraps an nnU-Net dataset, which reopens a case's files for each patch, and keeps cases in memory."""

    def __init__(self, dataset: Any, capacity_bytes: int):
        self.dataset = dataset
        self.cached_cases: dict[str, tuple[Any, ...]] = {}
        self._free_bytes = capacity_bytes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "dataset":  # Unpickling looks these up on an empty instance.
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def load_case(self, identifier: str) -> tuple[Any, ...]:
        if identifier in self.cached_cases:
            return self.cached_cases[identifier]
        case = self.dataset.load_case(identifier)
        arrays, metadata = case[:3], case[3:]  # image, segmentation, previous stage's segmentation or None
        byte_count = sum(array.nbytes for array in arrays if array is not None)
        if byte_count <= self._free_bytes:
            self._free_bytes -= byte_count + len(pickle.dumps(metadata))
            arrays = [None if array is None else array[:].view(_CopyOnIndexArray) for array in arrays]
            case = self.cached_cases[identifier] = (*arrays, *metadata)
        return case


class _CopyOnIndexArray(np.ndarray):
    """nnU-Net augments a crop in place, so a crop must not be a view of the cached array."""

    def __getitem__(self, key: Any) -> Any:
        return np.array(super().__getitem__(key))


def seed_generators(*entropy: int) -> None:
    """Seed the global random number generators of Python, NumPy and PyTorch's CPU backend."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def iterate_seeded_batches(
    loader: Any, entropy: tuple[int, ...], step_indices: range, worker_count: int, pin_memory: bool
) -> Iterator[dict[str, Any]]:
    """Yield the batches of an nnU-Net loader, each determined by `entropy` and its step index alone.

    nnU-Net's default workers are unseeded, and deliver batches in the order in which they finish.
    """
    yield from DataLoader(
        _SeededBatches(loader, entropy),
        batch_size=None,
        sampler=step_indices,
        num_workers=worker_count,
        pin_memory=pin_memory,
        collate_fn=dict,
    )


class _SeededBatches(Dataset[dict[str, Any]]):
    def __init__(self, loader: Any, entropy: tuple[int, ...]):
        self.loader = loader
        self.entropy = entropy
        for wrapper in loader.transforms.transforms:
            transform = getattr(wrapper, "transform", wrapper)
            # The blur would time two algorithms and select the faster, and they round differently.
            if hasattr(transform, "benchmark"):
                transform.benchmark = False

    def __getitem__(self, step_index: int) -> dict[str, Any]:
        with torch.random.fork_rng(devices=[]):
            seed_generators(*self.entropy, step_index)
            return self.loader.generate_train_batch()
