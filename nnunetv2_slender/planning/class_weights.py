"""How much each class counts in the loss."""

import math
from collections.abc import Mapping
from typing import Any

from nnunetv2_slender.classes import foreground_classes, structure
from nnunetv2_slender.errors import SlenderError, format_list

# Liu et al. 2025, Eq. 8.
KIDNEY_WEIGHTS = {"kidney": 0.20, "tumour": 0.24, "artery": 0.28, "vein": 0.28}


def resolve_class_weights(given: Any, labels: Mapping[str, Any]) -> dict[str, float]:
    """Weights by name that sum to 1, in the order of `foreground_classes`.

    With none given, they are the paper's for a dataset of exactly its four kidney classes, else equal.
    """
    names = list(foreground_classes(labels))
    if given is not None:
        try:
            weights = _checked(given, names)
        except SlenderError as error:
            raise SlenderError(
                f"Class weights: {error}. Give a number for each of the dataset's labels: "
                f"{format_list(names, most=len(names))}."
            ) from None
    elif sorted(map(structure, names)) == sorted(KIDNEY_WEIGHTS):
        weights = {name: KIDNEY_WEIGHTS[structure(name)] for name in names}
    else:
        weights = dict.fromkeys(names, 1.0)
    total = sum(weights.values())
    return {name: weights[name] / total for name in names}


def _checked(given: Any, names: list[str]) -> dict[str, float]:
    if not isinstance(given, dict):
        raise SlenderError(f"{given!r} does not map names to numbers")
    any_case = {name.casefold(): name for name in names}
    weights: dict[str, float] = {}
    for typed, value in given.items():
        name = typed if typed in names else any_case.get(typed.casefold())
        if name is None:
            raise SlenderError(f"{typed!r} is not a foreground label")
        if name in weights:
            raise SlenderError(f"{name!r} is given twice")
        try:
            weights[name] = float(value)
        except TypeError, ValueError:
            raise SlenderError(f"{value!r} for {name!r} is not a number") from None
        if not 0 <= weights[name] < math.inf:
            raise SlenderError(f"{name!r} has {value}, but a weight is finite and not negative")
    if missing := [name for name in names if name not in weights]:
        raise SlenderError(f"there is none for {format_list(map(repr, missing))}")
    if not 0 < sum(weights.values()) < math.inf:
        raise SlenderError(f"they sum to {sum(weights.values()):g}")
    return weights
