"""Deriving a named plans file from one that nnU-Net planned. At one spacing, both share their data."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nnunetv2_slender import directories
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.planning import light
from nnunetv2_slender.planning.class_weights import resolve_class_weights
from nnunetv2_slender.planning.settings import PLANS_KEY, Settings, stored_settings, validate_settings
from nnunetv2_slender.planning.spacing import respace
from nnunetv2_slender.planning.tiling import without_tile
from nnunetv2_slender.planning.topology import Configuration, Shape, reshape
from nnunetv2_slender.workspace import checkpoints


@dataclass(frozen=True)
class WrittenPlans:
    path: Path
    settings: Settings
    class_weights: dict[str, float]
    configurations: dict[str, Configuration]


def write_plans(
    dataset: str,
    name: str,
    changes: dict[str, Any],
    shape: Shape,
    base: str = "nnUNetPlans",
    preset: Literal["light"] | None = None,
    spacing: Sequence[float] | None = None,
    nearest_labels: bool = False,
) -> WrittenPlans:
    """Save the plans `base` as `name`, with a preset, and then with changed settings and a changed shape."""
    # nnU-Net joins the names of trainer, plans and configuration with "__", and splits them there again.
    if not re.fullmatch(r"[^\W_]+([_.-][^\W_]+)*", name):
        raise SlenderError(
            f"The plans cannot be named {name!r}. Use letters and digits, with single _ . or - between them."
        )
    folder = directories.preprocessed_dataset(dataset)
    plans = read_plans(folder, base, "--base")
    labels = _read_with(folder / "dataset.json", "labels")["labels"]
    if {"minutes", "iterations"} <= changes.keys():
        raise SlenderError("Give --minutes or --iterations. With minutes, an epoch takes the steps that fit.")
    inherited = plans.get(PLANS_KEY, {}) | (light.SETTINGS if preset else {})
    # A new kind of schedule takes the place of the base's.
    if "iterations" in changes:
        inherited.pop("minutes", None)
    elif "minutes" in changes or (preset and inherited.get("minutes")):
        inherited.pop("epochs", None)
    settings = validate_settings({"origin": base, **inherited, **changes}, labels)

    try:
        configurations = _resolved(plans["configurations"])
        if spacing or preset or shape.patch_size or shape.depth:
            _require_target_spacing(base, configurations)
        respace(configurations, plans, spacing, nearest_labels)
        if preset:
            fingerprint, transpose = read_fingerprint(folder), plans["transpose_forward"]
            if not has_same_reader(fingerprint, plans):
                raise SlenderError(
                    f"Plans {base!r} use the reader {plans['image_reader_writer']}, but the dataset "
                    f"fingerprint has the axes of {fingerprint['image_reader_writer']}. Choose another "
                    f"--base, or plan again:\n  {directories.preprocess_command(folder)}"
                )
            shapes = {n: light.resampled_shapes(fingerprint, transpose, c) for n, c in configurations.items()}
            light.lighten(configurations, shapes, len(labels), shape)
        else:
            reshape(configurations, shape)
    except (KeyError, TypeError, RecursionError) as error:
        raise SlenderError(
            f"The configurations in {folder / base}.json are not as nnU-Net writes them ({error!r}). "
            f"Plan them again:\n  nnUNetv2_plan_experiment -d {directories.dataset_id(folder)}"
        ) from error
    # Defaults are stored too, so that no later release can change them.
    plans |= {"plans_name": name, "configurations": configurations, PLANS_KEY: settings.model_dump()}

    path = folder / f"{name}.json"
    _refuse_to_lose_work(path, json.loads(json.dumps(plans)))
    directories.write_json(path, plans)
    return WrittenPlans(path, settings, resolve_class_weights(settings.class_weights, labels), configurations)


def read_plans(folder: Path, name: str, option: str) -> dict[str, Any]:
    """`option` is the one by which the user has named them."""
    not_plans = {"dataset", "dataset_fingerprint", "splits_final"}
    choices = sorted({path.stem for path in folder.glob("*.json")} - not_plans)
    if not choices:
        raise SlenderError(
            f"{folder.name} has no plans yet. Run:\n  {directories.preprocess_command(folder)}"
        )
    if name not in choices:
        raise SlenderError(
            f"{folder.name} has no plans {name!r}. Choose {option} from: {format_list(choices)}."
        )
    return _read_with(folder / f"{name}.json", "configurations")


def choose_configuration(plans: dict[str, Any], wanted: str | None) -> tuple[str, Configuration]:
    """With its name. By default it is 3d_fullres, or 2d where there is none."""
    configurations = _resolved(plans["configurations"])
    name = wanted or ("3d_fullres" if "3d_fullres" in configurations else "2d")
    if name not in configurations:
        raise SlenderError(
            f"The plans have no configuration {name!r}. Choose from: {format_list(configurations)}."
        )
    return name, configurations[name]


def read_fingerprint(folder: Path) -> dict[str, Any]:
    path = folder / "dataset_fingerprint.json"
    content = directories.read_json(path) if path.exists() else None
    if not isinstance(content, dict) or not (content.get("shapes_after_crop") and content.get("spacings")):
        raise SlenderError(
            f"The cases' shapes and spacings are needed from {path}. Run:\n"
            f"  nnUNetv2_extract_fingerprint -d {directories.dataset_id(folder)} --clean"
        )
    return content


def has_same_reader(fingerprint: dict[str, Any], plans: dict[str, Any]) -> bool:
    """Return False if the fingerprint names another reader, whose axis order may differ from the plans'."""
    return fingerprint.get("image_reader_writer") in (None, plans["image_reader_writer"])


def _require_target_spacing(plans_name: str, configurations: dict[str, Configuration]) -> None:
    for name, configuration in configurations.items():
        if None in configuration["spacing"]:
            raise SlenderError(
                f"Configuration {name!r} of plans {plans_name!r} has no target spacing, which --spacing, "
                "--patch-size, --depth and --preset require. Choose another --base."
            )


def _read_with(path: Path, key: str) -> dict[str, Any]:
    content = directories.read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get(key), dict) or not content[key]:
        raise SlenderError(f'{path} has no "{key}".')
    return content


def _resolved(configurations: dict[str, Configuration]) -> dict[str, Configuration]:
    """Each configuration with what it inherits filled in, so that a change reaches all alike."""

    def whole(name: str) -> Configuration:
        own = copy.deepcopy(configurations[name])
        parent = own.pop("inherits_from", None)
        return own if parent is None else whole(parent) | own

    return {name: whole(name) for name in configurations}


def _as_trained(plans: dict[str, Any]) -> dict[str, Any]:
    configurations = {name: without_tile(own) for name, own in _resolved(plans["configurations"]).items()}
    return plans | {PLANS_KEY: stored_settings(plans), "configurations": configurations}


def _refuse_to_lose_work(path: Path, plans: dict[str, Any]) -> None:
    if path.exists() and PLANS_KEY not in directories.read_json(path):
        raise SlenderError(f"{path} exists, and slender plan did not write it. Choose another name.")
    # All folds of a model share one copy of the plans, and the next training would overwrite it.
    new = _as_trained(plans)
    for results in directories.find_datasets(path.parent.name, (directories.RESULTS,)):
        for stored in sorted(results.glob(f"*__{path.stem}__*/plans.json")):
            if (
                checkpoints.list_trained_folds(stored.parent)
                and _as_trained(directories.read_json(stored)) != new
            ):
                raise SlenderError(
                    f"{stored.parent} was trained with other plans named {path.stem}. Choose another name."
                )
