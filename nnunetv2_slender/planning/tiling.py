"""The entries of a configuration that nnU-Net lacks: its packing, and the tiles that it predicts on."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.planning.settings import PLANS_KEY, explain

# Of a tile's logits, or of its first features.
_MOST_VALUES = 2**26
# nnU-Net's weights for blending tiles take as long to make as voxels times edge.
_LONGEST_EDGE = 2048


class Tiling(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    #: The block of voxels that become the channels of one.
    packing: list[PositiveInt]
    #: What prediction takes instead of the patch, if the network allows.
    tile_size: list[PositiveInt]


def tiling_of(configuration: Mapping[str, Any]) -> Tiling:
    patch = configuration["patch_size"]
    plain = {"packing": [1] * len(patch), "tile_size": [1] * len(patch)}
    stored = configuration.get(PLANS_KEY, {})
    try:
        tiling = Tiling.model_validate(plain | stored if isinstance(stored, dict) else stored)
    except ValidationError as error:
        raise SlenderError(explain(error, Tiling)) from error
    for name, numbers in tiling:
        if len(numbers) != len(patch):
            raise SlenderError(
                f"{name} cannot be {numbers}. It needs {len(patch)} numbers, as the patch has."
            )
    return tiling


def size_multiples(configuration: Mapping[str, Any]) -> list[int]:
    """What the size of any input must be a multiple of."""
    strides = configuration["architecture"]["arch_kwargs"]["strides"]
    return [math.prod(axis) for axis in zip(tiling_of(configuration).packing, *strides, strict=True)]


def tile_of(configuration: Mapping[str, Any]) -> list[int]:
    """The stored tile, made to fit the patch and the strides, which may have changed since."""
    sizes = map(max, tiling_of(configuration).tile_size, configuration["patch_size"], strict=True)
    return [n + -n % multiple for n, multiple in zip(sizes, size_multiples(configuration), strict=True)]


def without_tile(configuration: Mapping[str, Any]) -> dict[str, Any]:
    """For comparing configurations. A tile has no part in training."""
    return {**configuration, PLANS_KEY: tiling_of(configuration).packing}


def cheapest_tile(configuration: Mapping[str, Any], shapes: np.ndarray, classes: int) -> list[int]:
    """The tile with which images of these shapes cost the fewest voxels, as far as memory allows.

    nnU-Net's tiles overlap by half, and it pads an image that is smaller than one. So the best tile holds
    most images whole.
    """
    choices, costs = [], []
    axes = zip(shapes.T, configuration["patch_size"], size_multiples(configuration), strict=True)
    for sizes, least, multiple in axes:
        tried = np.r_[
            np.geomspace(least, sizes.max(), 64), np.percentile(sizes, range(0, 101, 2), method="higher")
        ]
        edges = np.unique(np.ceil(tried.round().clip(least, max(least, _LONGEST_EDGE)) / multiple)) * multiple
        counts = 1 + np.ceil(np.maximum(sizes[:, None] - edges, 0) / (edges / 2))
        choices.append(edges)
        costs.append(edges * counts.sum(axis=0))
    width = configuration["architecture"]["arch_kwargs"]["features_per_stage"][0]
    channels = max(classes, width / math.prod(tiling_of(configuration).packing))
    cost, voxels = (reduce(np.multiply.outer, each) for each in (costs, choices))
    best = np.unravel_index(np.where(voxels * channels <= _MOST_VALUES, cost, np.inf).argmin(), cost.shape)
    return [int(edges[index]) for edges, index in zip(choices, best, strict=True)]
