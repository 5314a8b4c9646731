"""The pairs file: points on the model, and where one frame shows them."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.tables import number, read_rows

COLUMNS = ("x", "y", "z", "u", "v")
FEWEST_PAIRS, MOST_PAIRS = 4, 50
MAX_BYTES = 10**6
#: Points count as collinear if their spread across their line is under this share of that along it.
THINNEST = 0.05


@dataclass(frozen=True)
class Pairs:
    points: np.ndarray
    pixels: np.ndarray
    lines: list[int]
    frame: int = 0

    def name(self, index: int) -> str:
        return f"pair {index + 1} (line {self.lines[index]})"


def read_pairs(path: Path, frame: int | None = None) -> Pairs:
    """Under a header, columns may have any order, and others are ignored. Without one, they are COLUMNS.

    `frame` is for a file that states none.
    """
    if path.stat().st_size > MAX_BYTES:
        raise SlenderError(f"{path} is past the limit of {MAX_BYTES // 10**6} MB for a pairs file.")
    # A row with too few cells may be separated by spaces.
    rows = [(line, row if len(row) >= 5 else " ".join(row).split()) for line, row in read_rows(path)]
    titles = [list(map(_title, cells)) for _, cells in rows]
    start = next((i + 1 for i, row in enumerate(titles) if set(COLUMNS) <= set(row)), 0)
    header = titles[start - 1] if start else list(COLUMNS)
    wanted = [*COLUMNS, "frame"] if "frame" in header else COLUMNS
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise SlenderError(f"{path} has more than one column named {format_list(twice)}.")
    rows = rows[start:]
    if len(rows) > MOST_PAIRS:
        raise SlenderError(f"{path} has {len(rows)} pairs, past the limit of {MOST_PAIRS}.")

    table = np.full((len(rows), 6), float(frame or 0))
    for values, (line, cells) in zip(table, rows, strict=True):
        if len(cells) <= max(map(header.index, wanted)) or any(cells[len(header) :]):
            raise SlenderError(
                f"{path}, line {line} has {len(cells)} values, for the columns {format_list(header)}."
            )
        for i, name in enumerate(wanted):
            values[i] = number(cells[header.index(name)], f"{path}, line {line}, column {name}")
    stated, *others = set(table[:, 5]) or {frame or 0}
    if others or stated < 0 or stated % 1:
        raise SlenderError(f"In {path}, all pairs must be of one frame, counted from 0.")
    if frame not in (None, stated):
        raise SlenderError(f"{path} is of frame {stated:.0f}, not {frame}.")
    kept = np.sort(np.unique(table, axis=0, return_index=True)[1])  # A repeated row is no more evidence.
    return Pairs(table[kept, :3], table[kept, 3:5], [rows[i][0] for i in kept], int(stated))


def _title(cell: str) -> str:
    title = cell.partition("(")[0].strip().casefold()
    return "frame" if re.fullmatch(r"frame[\W_]*(number|num|no|nr|index|idx|id)?\.?", title) else title


def check_spread(points: np.ndarray, pixels: np.ndarray) -> None:
    """Refuse pairs that no solver could get one pose from. The picking page does likewise."""
    count = min(len(np.unique(each, axis=0)) for each in (points, pixels))
    if count < FEWEST_PAIRS:
        raise SlenderError(
            f"A pose needs {FEWEST_PAIRS} or more different pairs, and there are {count}. Eight are better."
        )
    for where, each in (("on the model", points), ("in the frame", pixels)):
        along, across, *_ = np.linalg.svd(each - each.mean(axis=0), compute_uv=False)
        if across < THINNEST * along:
            raise SlenderError(
                f"The points {where} are collinear, so the model could turn about their line. "
                "Add some to the side of it."
            )
