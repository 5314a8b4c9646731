"""Changing the spacing that a configuration resamples to. It then needs preprocessed data of its own."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnunetv2_slender.datasets.formats.limits import MAX_VOXELS
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.planning import topology
from nnunetv2_slender.planning.topology import Configuration

NEAREST_LABELS = {
    "resampling_fn_seg": "resample_data_or_seg_to_shape",
    "resampling_fn_seg_kwargs": {"is_seg": True, "order": 0, "order_z": 0, "force_separate_z": None},
}


def resolve_target_spacing(planned: Sequence[float | None], source: Sequence[float]) -> list[float]:
    """Return the spacing to which nnU-Net resamples a case of the transposed spacing `source`.

    The case keeps its spacing where `planned` is None, and between the slices of a 2D configuration.
    """
    padded = [*[None] * (len(source) - len(planned)), *planned]
    return [length if target is None else target for target, length in zip(padded, source, strict=True)]


def respace(
    configurations: dict[str, Configuration],
    plans: Mapping[str, Any],
    spacing: Sequence[float] | None,
    nearest_labels: bool,
) -> None:
    """In place. `spacing` has the reader's axis order, and changes the configurations of as many axes."""
    if spacing is None and not nearest_labels:
        return
    # The cascade's first stage is coarse on purpose.
    asked = {
        name: own
        for name, own in configurations.items()
        if not own.get("next_stage") and (spacing is None or len(spacing) == len(own["spacing"]))
    }
    if not asked:
        sizes = format_list(f"{len(own['spacing'])} for {name}" for name, own in configurations.items())
        raise SlenderError(f"The spacing has {len(spacing or ())} numbers. Give {sizes}.")
    for name, configuration in asked.items():
        if spacing is not None:
            axes = plans["transpose_forward"][-len(spacing) :]
            _set_spacing(name, configuration, [spacing[sorted(axes).index(axis)] for axis in axes])
        if nearest_labels:
            configuration |= NEAREST_LABELS
        configuration["data_identifier"] = _identifier(configuration, plans)


def _set_spacing(name: str, configuration: Configuration, spacing: list[float]) -> None:
    if not all(0 < length < math.inf for length in spacing):
        raise SlenderError(f"The spacing cannot be {format_list(spacing)}. Give positive numbers.")
    factors = np.divide(configuration["spacing"], spacing)
    size = factors * configuration["median_image_size_in_voxels"]
    if size.prod() > MAX_VOXELS or size.max() < 4 or size.min() < 0.5:
        voxels = " x ".join(f"{n:.0f}" for n in size)
        planned = format_list(f"{n:.4g}" for n in configuration["spacing"])
        raise SlenderError(
            f"At this spacing the median image has {voxels} voxels, and the limit is {MAX_VOXELS:,}. "
            f"Is its unit right? {name} has {planned}."
        )
    configuration |= {"spacing": spacing, "median_image_size_in_voxels": size.round(1).tolist()}
    if not np.allclose(factors, factors[0]):  # Strides and kernels follow the voxels' shape.
        depth = max(topology.MIN_STAGES, configuration["architecture"]["arch_kwargs"]["n_stages"])
        patch = topology.fitted_patch(configuration, configuration["patch_size"], depth)
        topology.set_patch(name, configuration, patch, depth)


def _identifier(configuration: Configuration, plans: Mapping[str, Any]) -> str:
    """Named after all that shapes the data, so that no plans can meet data that was made for others."""
    entries = {**plans, **configuration}
    words = ("spacing", "resampling_fn", "norm", "transpose_forward", "intensity", "preprocessor", "reader")
    decisive = {key: value for key, value in entries.items() if any(word in key for word in words)}
    digest = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:10]
    return f"slender_{len(configuration['spacing'])}d_{digest}"
