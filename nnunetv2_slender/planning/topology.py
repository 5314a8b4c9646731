"""Changing the patch, batch, width, depth and norm of nnU-Net's configurations, by nnU-Net's own rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.planning.tiling import tiling_of

type Configuration = dict[str, Any]

# Deep supervision gives the lowest output weight 0, so two stages would have nothing to train on.
MIN_STAGES = 3
MAX_PATCH_VOXELS = 2**30

_MIN_EDGE = 4  # of the deepest feature map
_SHORTEST_PATCH = _MIN_EDGE * 2 ** (MIN_STAGES - 1)
_MAX_WIDTH = {2: 512, 3: 320}


@dataclass(frozen=True)
class Shape:
    """What to change in the configurations. None leaves a value as planned."""

    patch_size: Sequence[int] | None = None
    batch_size: int | None = None
    width: int | None = None
    depth: int | None = None
    norm: Literal["instance", "batch"] | None = None


def reshape(configurations: dict[str, Configuration], shape: Shape) -> None:
    """Change configurations in place. They must be whole, with nothing left to inherit."""
    for name, value, least in (
        ("batch size", shape.batch_size, 1),
        ("width", shape.width, 1),
        ("depth", shape.depth, MIN_STAGES),
    ):
        if value is not None and value < least:
            raise SlenderError(f"The {name} cannot be {value}. Choose {least} or more.")

    asked = configurations
    if shape.patch_size is not None:
        asked = {n: c for n, c in configurations.items() if len(c["patch_size"]) == len(shape.patch_size)}
        if not asked:
            sizes = format_list(f"{len(c['patch_size'])} for {n}" for n, c in configurations.items())
            raise SlenderError(f"The patch size has {len(shape.patch_size)} numbers. Give {sizes}.")
        for name, configuration in asked.items():
            set_patch(name, configuration, shape.patch_size, shape.depth)

    if shape.depth is not None:
        for configuration in configurations.values():
            _set_depth(configuration, shape.depth)
        deepest = max(_architecture(configuration)["n_stages"] for configuration in asked.values())
        if deepest < shape.depth:
            raise SlenderError(
                f"The depth cannot be {shape.depth}: the patch has room for {deepest} stages. "
                f"Choose from {MIN_STAGES} to {deepest}, or a larger patch size."
            )
    for configuration in configurations.values():
        if shape.width is not None:
            _set_width(configuration, shape.width)
        if shape.batch_size is not None:
            configuration["batch_size"] = shape.batch_size
        if shape.norm is not None:
            layer = f"{shape.norm.title()}Norm{len(configuration['patch_size'])}d"
            _architecture(configuration)["norm_op"] = f"torch.nn.modules.{shape.norm}norm.{layer}"


def _architecture(configuration: Configuration) -> dict[str, Any]:
    return configuration["architecture"]["arch_kwargs"]


def set_patch(name: str, configuration: Configuration, patch: Sequence[int], depth: int | None) -> None:
    refusal = f"The patch size cannot be {_typed(patch)}"
    if min(patch) < 1 or math.prod(patch) > MAX_PATCH_VOXELS:
        raise SlenderError(
            f"{refusal}. Choose positive sizes, of at most {MAX_PATCH_VOXELS:,} voxels in all."
        )
    strides, kernels = _stages(configuration, patch, depth)
    if len(strides) < MIN_STAGES:
        raise SlenderError(
            f"{refusal}: {name} would have fewer than {MIN_STAGES} stages. "
            f"Choose {_SHORTEST_PATCH * max(strides[0])} or more on the finest axes."
        )
    if not _divides(strides, patch):
        multiples = _multiples(strides)

        def nearby(sign: int) -> str:
            # Rounding to half the multiples may do, when it takes a stage away.
            close, sure = (
                [n + sign * (-sign * n % max(1, m // part)) for n, m in zip(patch, multiples, strict=True)]
                for part in (2, 1)
            )
            return _typed(close if _divides(_stages(configuration, close, depth)[0], close) else sure)

        raise SlenderError(
            f"{refusal}: the {len(strides)} stages of {name} need multiples of {_typed(multiples)}. "
            f"Choose {nearby(-1)} or {nearby(+1)}."
        )

    # A larger patch takes the place of several planned ones, down to nnU-Net's least batch of two.
    batch = configuration["batch_size"]
    fitting = batch * math.prod(configuration["patch_size"]) // math.prod(patch)
    configuration["batch_size"] = min(batch, max(2, fitting))
    configuration["patch_size"] = list(patch)
    _set_stages(configuration, strides, kernels)


def fitted_patch(configuration: Configuration, patch: Sequence[int], depth: int) -> list[int]:
    """The patch, enlarged until it has room for enough stages, and their strides divide it."""
    patch = list(patch)
    while True:
        strides = _stages(configuration, patch, depth)[0]
        if len(strides) < MIN_STAGES:
            lengths = [n * spacing for n, spacing in zip(patch, configuration["spacing"], strict=True)]
            patch[lengths.index(min(lengths))] += 1
        elif _divides(strides, patch):
            return patch
        else:
            patch = [n + -n % multiple for n, multiple in zip(patch, _multiples(strides), strict=True)]


def _stages(configuration: Configuration, patch: Sequence[int], depth: int | None) -> tuple[Any, Any]:
    """The strides and kernels that nnU-Net would plan for a patch. The first stride is the packing."""
    packing = tiling_of(configuration).packing
    spacing = [each * factor for each, factor in zip(configuration["spacing"], packing, strict=True)]
    packed = [math.ceil(n / factor) for n, factor in zip(patch, packing, strict=True)]
    _, strides, kernels, _, _ = get_pool_and_conv_props(spacing, packed, _MIN_EDGE, math.inf)
    return [packing, *strides[1:depth]], kernels[:depth]


def _multiples(strides: Sequence[Any]) -> list[int]:
    return [math.prod(axis) for axis in zip(*strides, strict=True)]


def _divides(strides: Sequence[Any], patch: Sequence[int]) -> bool:
    return all(n % multiple == 0 for n, multiple in zip(patch, _multiples(strides), strict=True))


def _set_depth(configuration: Configuration, depth: int) -> None:
    """Use `depth` stages, or as many as the patch has room for."""
    network, patch = _architecture(configuration), configuration["patch_size"]
    strides, kernels = network["strides"][:depth], network["kernel_sizes"]
    planned_strides, planned_kernels = _stages(configuration, patch, depth)
    for count in range(len(strides) + 1, len(planned_strides) + 1):
        if _divides(planned_strides[:count], patch):
            strides, kernels = planned_strides[:count], planned_kernels
    _set_stages(configuration, strides, kernels)


def _set_stages(configuration: Configuration, strides: Sequence[Any], kernels: Sequence[Any]) -> None:
    network = _architecture(configuration)
    count = len(strides)
    network.update(
        n_stages=count, strides=[network["strides"][0], *strides[1:]], kernel_sizes=list(kernels[:count])
    )
    widths = list(network["features_per_stage"])
    while len(widths) < count:
        widths.append(max(widths[-1], min(2 * widths[-1], _MAX_WIDTH[len(strides[0])])))
    network["features_per_stage"] = widths[:count]
    for key in ("n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder"):
        if isinstance(blocks := network.get(key), list):
            network[key] = (blocks + blocks[-1:] * count)[: count - key.endswith("decoder")]


def _set_width(configuration: Configuration, width: int) -> None:
    network = _architecture(configuration)
    widest = max(_MAX_WIDTH[len(configuration["patch_size"])], *network["features_per_stage"])
    if width > widest:
        raise SlenderError(f"The width cannot be {width}. Choose from 1 to {widest}.")
    network["features_per_stage"] = [min(width * 2**stage, widest) for stage in range(network["n_stages"])]


def _typed(sizes: Sequence[int]) -> str:
    return " ".join(map(str, sizes))
