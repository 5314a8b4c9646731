"""Labels whose classes are colours, mapped by the user's table and never by a guess."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnunetv2_slender.datasets.labels import MAX_CLASSES, LabelCoding
from nnunetv2_slender.datasets.masks import read_colours
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.tables import read_rows

_SHOWN = 10
_MOST_STRAYS = 2**16  # that are counted, since a photograph has a million


def colour_coding(table: Path, paths: Iterable[Path]) -> LabelCoding:
    names = _read_table(table)
    found: set[int] = set()
    strays: Counter[int] = Counter()
    examples: dict[int, Path] = {}
    for path in paths:
        colours, counts = np.unique(read_colours(path).pixels, return_counts=True)
        for colour, count in zip(colours.tolist(), counts.tolist(), strict=True):
            if colour in names:
                found.add(colour)
            else:
                strays[colour] += count
                examples.setdefault(colour, path)
        if len(strays) > _MOST_STRAYS:
            break
    if strays:
        lines = [
            f"  #{c:06x}: {n:,} pixel(s), first in {examples[c].name}" for c, n in strays.most_common(_SHOWN)
        ]
        lines += [f"  and {len(strays) - _SHOWN:,} more"] * (len(strays) > _SHOWN)
        remedy = "Give each a row there: as a class, as background, or as ignore."
        raise SlenderError("\n".join([f"The labels have colours that {table} lacks:", *lines, remedy]))

    classes: dict[str, list[float]] = defaultdict(list)
    for colour, name in sorted(names.items(), key=lambda item: item[1] == "ignore"):  # last, for nnU-Net
        if name != "background":
            classes[name].append(colour)
    if not classes.keys() - {"ignore"} or len(classes) > MAX_CLASSES:
        raise SlenderError(f"{table} needs from 1 to {MAX_CLASSES} classes.")
    if absent := [name for name, colours in classes.items() if found.isdisjoint(colours)]:
        raise SlenderError(f"{table} names classes whose colour no label has: {format_list(absent)}.")
    return LabelCoding(dict(classes), is_coloured=True)


def _read_table(path: Path) -> dict[int, str]:
    """Each colour's name. Black is the background unless the table names another."""
    names: dict[int, str] = {}
    order = "rgb"
    for line, cells in read_rows(path):
        if (entry := _entry(cells)) is None:
            # Titles and the header come first, and have no numbers.
            if not names and (len(cells) == 1 or not re.search(r"[#\d]", "".join(cells))):
                order = (
                    "".join(c[0].lower() for c in cells if re.fullmatch("(?i)r|g|b|red|green|blue", c))
                    or order
                )
                continue
            raise SlenderError(f"{path}, line {line}, is not like artery,#ff0000 or artery,255,0,0.")
        if order != "rgb":
            raise SlenderError(f"{path} must have its columns in the order red, green, blue.")
        name, colour = entry
        name = name.lower() if name.lower() in ("background", "ignore") else name
        if names.setdefault(colour, name) != name:
            raise SlenderError(f"{path} gives #{colour:06x} to both {names[colour]} and {name}.")
    if "background" not in names.values() and names.setdefault(0, "background") != "background":
        raise SlenderError(f"{path} makes black the class {names[0]!r}. Name one colour background.")
    return names


def _entry(cells: list[str]) -> tuple[str, int] | None:
    """The name comes before the colour, or after it."""
    for name, *rest in (cells, [cells[-1], *cells[:-1]]):
        text = " ".join(rest)
        if name and (found := re.fullmatch(r"#([0-9a-fA-F]{6})", text)):
            return name, int(found[1], 16)
        found = re.fullmatch(r"\(?(\d{1,3})[ ,]+(\d{1,3})[ ,]+(\d{1,3})\)?", text)
        if name and found and max(levels := [*map(int, found.groups())]) < 256:
            return name, int.from_bytes(bytes(levels), "big")
    return None
