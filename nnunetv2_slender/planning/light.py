"""The preset `light`: a small network and a short recipe, by rule from the dataset's fingerprint."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnunetv2_slender.planning import topology
from nnunetv2_slender.planning.settings import PLANS_KEY
from nnunetv2_slender.planning.tiling import cheapest_tile
from nnunetv2_slender.planning.topology import Configuration, Shape

SETTINGS = {"optimizer": "muon", "learning_rate": None, "warmup": 0.03, "epochs": 60, "iterations": 250}

# By the number of dimensions. Batch norm needs several patches a step, and so they are small.
_PATCH_VOXELS = {2: 96**2, 3: 32**3}
_BATCH = {2: 16, 3: 4}
# By that, and by whether voxels are packed.
_WIDTH = {(2, True): 24, (2, False): 16, (3, True): 16, (3, False): 8}
_WIDEST = 96
_DEPTH = 4
_SMALLEST_PACKED = 128


def lighten(
    configurations: dict[str, Configuration], shapes: Mapping[str, np.ndarray], classes: int, shape: Shape
) -> None:
    """Change configurations in place: by the rule, and then as `shape` asks. `shapes` are their cases'."""
    for name, configuration in configurations.items():
        _apply_the_rule(configuration, np.median(shapes[name], axis=0))
    topology.reshape(configurations, shape)
    for name, configuration in configurations.items():
        configuration["batch_size"] = shape.batch_size or max(
            configuration["batch_size"], min(_BATCH.values())
        )
        configuration[PLANS_KEY]["tile_size"] = cheapest_tile(configuration, shapes[name], classes)


def _apply_the_rule(configuration: Configuration, median: np.ndarray) -> None:
    dims = len(median)
    packing = _packing(configuration["spacing"], median)
    configuration[PLANS_KEY] = {"packing": packing}
    patch = topology.fitted_patch(configuration, _cube(configuration["spacing"], median), _DEPTH)
    topology.set_patch("light", configuration, patch, _DEPTH)
    topology.reshape({"light": configuration}, Shape(batch_size=_BATCH[dims], norm="batch"))

    network = configuration["architecture"]["arch_kwargs"]
    stages, width = range(network["n_stages"]), _WIDTH[dims, max(packing) > 1]
    # A second block is cheap only where there are few voxels.
    blocks = [1 + (stage > 1) for stage in stages]
    network |= {
        "features_per_stage": [min(width * 2**stage, _WIDEST) for stage in stages],
        "n_blocks_per_stage" if "n_blocks_per_stage" in network else "n_conv_per_stage": blocks,
        "n_conv_per_stage_decoder": [1] * (len(stages) - 1),
        "conv_bias": False,  # which the norm would take off again
    }
    configuration["batch_dice"] = True  # A small patch often lacks a class.


def resampled_shapes(
    fingerprint: Mapping[str, Any], transpose: list[int], configuration: Configuration
) -> np.ndarray:
    """``(cases, dimensions)``"""
    extents = np.multiply(fingerprint["shapes_after_crop"], fingerprint["spacings"])[:, transpose]
    spacing = configuration["spacing"]
    return np.maximum(np.round(extents[:, -len(spacing) :] / spacing), 1).astype(int)


def _packing(spacing: list[float], median: np.ndarray) -> list[int]:
    """nnU-Net's first pooling, if it is within a plane. Blocks of eight voxels blur the thinnest vessels."""
    is_fine = np.array(spacing) < 2 * min(spacing)
    pays = is_fine.sum() == 2 and median[is_fine].min() >= _SMALLEST_PACKED
    return [2 if fine and pays else 1 for fine in is_fine]


def _cube(spacing: list[float], median: np.ndarray) -> list[int]:
    """Equally long on every axis, but no longer than the images. What one axis lacks, the others get."""
    patch, voxels = np.ones(len(spacing)), _PATCH_VOXELS[len(spacing)]
    left = sorted(range(len(spacing)), key=lambda axis: median[axis] * spacing[axis])
    while left:
        length = (voxels / patch.prod() * math.prod(spacing[axis] for axis in left)) ** (1 / len(left))
        axis = left.pop(0)
        patch[axis] = np.clip(length / spacing[axis], 1, median[axis])
    return [round(n) for n in patch]
