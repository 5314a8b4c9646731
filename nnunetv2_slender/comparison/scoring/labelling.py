"""Which values in the files mean which class."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.classes import foreground_classes, label_ids
from nnunetv2_slender.datasets.images import Image, distinct_values
from nnunetv2_slender.datasets.labels import MAX_CLASSES, WHITES
from nnunetv2_slender.datasets.masks import LARGEST_USUAL_ID, read_mask, read_thresholded
from nnunetv2_slender.errors import SlenderError, format_list


@dataclass(frozen=True)
class Labelling:
    """Each class's or region's ids. Voxels where the reference has the id `ignore` are not scored."""

    classes: dict[str, list[int]]
    ignore: int | None = None
    threshold: float | None = None
    background: int = 0
    #: Whether other classes in a file count as background, rather than as a mistake.
    is_a_selection: bool = False

    @classmethod
    def named(cls, labels: Mapping[str, Any], threshold: float | None = None) -> Labelling:
        """From names with their ids, as in a dataset.json."""
        special = {n: label_ids(n, labels[n])[0] for n in ("background", "ignore") if labels.get(n)}
        classes = foreground_classes({name: ids for name, ids in labels.items() if name != "background"})
        labelling = cls(classes, special.get("ignore"), threshold, special.get("background", 0))
        if threshold is not None and (len(labelling.ids) > 1 or special):
            raise SlenderError(f"--threshold makes one class, but the labels are: {format_list(labels)}.")
        return labelling

    @classmethod
    def found_in(cls, predictions: Iterable[Path], references: Iterable[Path]) -> Labelling:
        """Each value is a class, named by its number. Masks of one class may use 1 or 255 as they like."""
        sides = [
            {path: _rounded(read_mask(path))[1] for path in paths} for paths in (predictions, references)
        ]
        files = sides[0] | sides[1]
        for path, own in files.items():
            if _is_soft(own):
                raise SlenderError(
                    f"{path} has soft edges, or holds probabilities. Give a threshold, such as --threshold "
                    f"{max(own) / 2:g}. If each value is a class, name them with --labels."
                )
        if all(len(own) <= 1 and own <= WHITES for own in files.values()):
            return cls({"1": [1]})
        predicted, true = (set().union(*side.values()) for side in sides)
        if predicted and true and not predicted & true:
            raise SlenderError(
                f"The predictions have the values {_numbers(predicted)}, but the references "
                f"{_numbers(true)}. Save both with the same values, name the classes with --labels, "
                "or give --threshold 0 to score all foreground as one class."
            )
        return cls({str(int(value)): [int(value)] for value in sorted(predicted | true)})

    @property
    def ids(self) -> set[int]:
        return {i for members in self.classes.values() for i in members}

    @property
    def has_regions(self) -> bool:
        return any(len(members) > 1 for members in self.classes.values())

    def read(self, path: Path) -> Image:
        """The file's pixels as ids, in the smallest type that holds them."""
        image = read_mask(path) if self.threshold is None else read_thresholded(path, self.threshold)
        known = self.ids | {self.background} | ({self.ignore} if self.ignore is not None else set())
        kind = np.result_type(*map(np.min_scalar_type, known))
        image, values = _rounded(image)
        if values <= known:
            return replace(image, pixels=image.pixels.astype(kind, copy=False))
        if len(self.ids) == len(values) == 1 and values | self.ids <= WHITES and not self.background:
            return replace(image, pixels=(image.pixels != 0) * kind.type(*self.ids))
        if self.is_a_selection and values & self.ids and not _is_soft(values):
            kept = np.where(np.isin(image.pixels, list(known)), image.pixels, self.background)
            return replace(image, pixels=kept.astype(kind))
        hint = " For soft edges, give --threshold." if len(values) > LARGEST_USUAL_ID else ""
        raise SlenderError(
            f"{path} has the values {_numbers(values - known)}, but the labels have {_numbers(known)}.{hint}"
        )

    def read_prediction(self, path: Path) -> Image:
        """Nothing predicts the ignore label, so with one class its value may be that class's white."""
        is_white = self.ignore in WHITES and len(self.ids) == 1
        return (replace(self, ignore=None) if is_white else self).read(path)

    def mask(self, ids: np.ndarray, name: str) -> np.ndarray:
        first, *others = self.classes[name]
        mask = ids == first
        for other in others:
            mask |= ids == other
        return mask


def read_description(path: Path) -> dict[str, Any]:
    """A dataset.json. Its labels, if it has any, map names to ids."""
    description = directories.read_json(path)
    if not isinstance(description, dict) or not isinstance(labels := description.get("labels"), dict):
        return {}  # another program's file of that name
    if str(labels.get("0")).casefold() == "background":  # the Decathlon's and nnU-Net v1's way round
        description["labels"] = {str(name): i for i, name in labels.items() if i != "0"}
    return description


def _rounded(image: Image) -> tuple[Image, set[float]]:
    """With its values besides 0. NIfTI's scaling, or interpolation, leaves ids such as 1.00002."""
    values = set(distinct_values(image.pixels).tolist()) - {0}
    if any(value != round(value) for value in values) and all(abs(v - round(v)) < 0.01 for v in values):
        return replace(image, pixels=np.rint(image.pixels)), {float(round(value)) for value in values} - {0}
    return image, values


def _is_soft(values: set[float]) -> bool:
    # Ids count up from 1, whereas grey levels spread over their whole range.
    spread = len(values) > LARGEST_USUAL_ID and max(values) in WHITES
    return spread or len(values) > MAX_CLASSES or any(value != int(value) for value in values)


def _numbers(values: Iterable[float]) -> str:
    return format_list((f"{value:g}" for value in sorted(values)), most=12)
