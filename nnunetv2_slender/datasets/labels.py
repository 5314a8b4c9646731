"""From the values in people's label files to nnU-Net's class ids, 0, 1, 2 and so on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunetv2_slender.datasets.images import Image, distinct_values
from nnunetv2_slender.datasets.masks import LARGEST_USUAL_ID, read_colours, read_mask, read_thresholded
from nnunetv2_slender.errors import SlenderError, format_list

MAX_CLASSES = 254
# What programs write for "true" in a mask.
WHITES = {1, 254, 255, 65280, 65535}


@dataclass(frozen=True)
class LabelCoding:
    """The foreground classes in order of their ids, each with the values that mean it in the files."""

    classes: dict[str, list[float]]
    threshold: float | None = None
    #: The values are colours, 0xRRGGBB.
    is_coloured: bool = False

    @property
    def labels(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(["background", *self.classes])}

    def describe(self) -> str:
        if self.threshold is not None:
            return f"values above {self.threshold:g} become 1 ({next(iter(self.classes))})"
        form = "#{:06x}" if self.is_coloured else "{:g}"
        return "; ".join(
            f"{' or '.join(map(form.format, values))} becomes {i} ({name})"
            for i, (name, values) in enumerate(self.classes.items(), 1)
        )

    def read(self, path: Path) -> Image:
        if self.threshold is not None:
            return read_thresholded(path, self.threshold)
        image = read_colours(path) if self.is_coloured else read_mask(path)
        ids = np.zeros(image.pixels.shape, np.uint8)
        for i, values in enumerate(self.classes.values(), 1):
            for value in values:
                ids[image.pixels == value] = i
        return Image(ids, image.geometry)


def find_coding(
    paths: Iterable[Path], names: Mapping[str, float] | None, threshold: float | None
) -> LabelCoding:
    """Decide, from all label files together, which value means which class."""
    background, named = _checked(names or {})
    only_name = next(iter(named), "foreground")
    if threshold is not None:
        if len(named) > 1 or background != 0:
            raise SlenderError("--threshold makes one class, so --labels can name only that one.")
        return LabelCoding({only_name: []}, threshold)

    stored = _values_by_file(paths, most=1 + max(LARGEST_USUAL_ID, len(named)))
    found = {path: own - {background} for path, own in stored.items()}
    values = sorted(set().union(*found.values()))
    one_per_file = all(len(own) <= 1 for own in found.values())
    if one_per_file and len(named) <= 1 and {*values, *named.values()} <= WHITES:
        return LabelCoding({only_name: values})
    if named:
        for path, own in found.items():
            if strays := own - set(named.values()):
                raise SlenderError(f"{path} has values that --labels does not name: {_numbers(strays)}.")
        if absent := set(named.values()) - set(values):
            raise SlenderError(f"--labels names values that no file has: {_numbers(absent)}.")
        return LabelCoding({name: [value] for name, value in named.items()})
    if len(values) == 1:
        return LabelCoding({only_name: values})
    if stored == found:
        raise SlenderError(
            f"The labels have the values {_numbers(values)}, and no {background:g} for the background. "
            "Name it and each class with --labels background=VALUE,NAME=VALUE,..."
        )
    if values == list(range(1, len(values) + 1)) and len(values) <= MAX_CLASSES:
        return LabelCoding({f"class_{value:g}": [value] for value in values})
    example = max(found, key=lambda path: len(found[path]))
    raise SlenderError(
        f"The labels, such as {example}, have the values {_numbers(values)}, not 1, 2, 3 and so on. "
        "Name each class with --labels NAME=VALUE,... or make one class of them with --threshold."
    )


def _checked(names: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """The background's value, and the classes by value, with nnU-Net's ignore label last as it demands."""
    named = {"background": 0, **names}
    if len(set(named.values())) < len(named):
        raise SlenderError("--labels gives two names to one value. The background is 0 unless you name it.")
    background = named.pop("background")
    if len(named) > MAX_CLASSES or list(named) == ["ignore"]:
        raise SlenderError(f"--labels needs from 1 to {MAX_CLASSES} classes.")
    return background, dict(sorted(named.items(), key=lambda item: (item[0] == "ignore", item[1])))


def _values_by_file(paths: Iterable[Path], most: int) -> dict[Path, set[float]]:
    found = {}
    first_seen: dict[int, tuple[list[int], Path]] = {}
    for path in paths:
        image = read_mask(path)
        values = distinct_values(image.pixels)
        if len(values) > most:
            raise SlenderError(
                f"{path} has {len(values)} values, so its edges seem to be soft. Give a threshold, such as "
                f"--threshold {values.max() / 2:g}. If each value is a class, name them with --labels."
            )
        found[path] = set(values.tolist())
        if image.palette is not None:
            for entry, colour in zip(values.tolist(), image.palette[values].tolist(), strict=True):
                first_colour, other = first_seen.setdefault(entry, (colour, path))
                if colour != first_colour:
                    raise SlenderError(
                        f"Palette entry {entry} has different colours in {other} and {path}, so it may not "
                        "mean the same class. If the colours are the classes, give --colours."
                    )
    return found


def _numbers(values: Iterable[float]) -> str:
    return format_list(f"{value:g}" for value in sorted(values))
