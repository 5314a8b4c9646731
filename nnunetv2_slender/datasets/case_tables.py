"""Users' CSV files with a row for each case."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_slender.datasets.reading import stem
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.tables import read_rows

_NAMES_OF_THE_KEY = ("case", "filename", "file")  # or else it is the first column


@dataclass(frozen=True)
class CaseTable:
    path: Path
    header: Sequence[str]
    #: Each case's line number and cells.
    rows: dict[str, tuple[int, list[str]]]

    @classmethod
    def read(cls, path: Path, cases: Collection[str], needed: Sequence[str]) -> CaseTable:
        """Its header is the first row that has the `needed` columns. Rows of other cases are passed over."""
        rows = read_rows(path)
        start = next((i for i, (_, row) in enumerate(rows) if _is_header(row, needed)), None)
        if start is None:
            raise SlenderError(
                f"{path} needs a first row that names its columns, such as: case,{','.join(needed)}"
            )
        header = rows[start][1]
        body = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows[start + 1 :]]
        key = next((i for name in _NAMES_OF_THE_KEY for i in _columns(header, name)), 0)
        found: dict[str, tuple[int, list[str]]] = {}
        strangers = []
        for line, cells in body:
            if (case := _case(cells[key], cases)) is None:
                strangers.append(cells[key])
            elif len(cells) > len(header):
                raise SlenderError(
                    f"{path}, line {line}, has more cells than its header. Is a decimal comma unquoted?"
                )
            elif found.setdefault(case, (line, cells))[1] != cells:
                raise SlenderError(f"{path} has {case} on lines {found[case][0]} and {line}. Keep one.")
        if missing := [case for case in cases if case not in found]:
            others = f" Its other rows are for {format_list(strangers, 5)}." if strangers else ""
            raise SlenderError(f"{path} has no row for {format_list(missing, 5)}.{others}")
        return cls(path, header, found)

    def column(self, name: str) -> int | None:
        found = _columns(self.header, name)
        if len(found) > 1:
            raise SlenderError(
                f"{self.path} has several columns for {name}: {format_list(self.header[i] for i in found)}."
            )
        return found[0] if found else None

    def cells(self, name: str) -> dict[str, tuple[str, str]]:
        """Each case's text in a column, with its place for messages. Empty if there is no such column."""
        if (column := self.column(name)) is None:
            return {}
        return {
            case: (cells[column], f"{self.path}, line {line}, column {name}")
            for case, (line, cells) in self.rows.items()
        }


def words(title: str) -> list[str]:
    """As in "Spacing Z (um)", "spacingZ" or "z_um"."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower())


def _columns(header: Sequence[str], name: str) -> list[int]:
    """Those of exactly that name, or else those that have it as a word."""
    exact = [i for i, title in enumerate(header) if words(title) == [name]]
    return exact or [i for i, title in enumerate(header) if name in words(title)]


def _is_header(row: Sequence[str], needed: Sequence[str]) -> bool:
    return len(row) > 1 and all(_columns(row, name) for name in needed)


def _case(cell: str, cases: Collection[str]) -> str | None:
    """By its name, or its file's."""
    cell = unicodedata.normalize("NFC", cell)
    return next((name for name in (cell, stem(Path(cell.replace("\\", "/")))) if name in cases), None)
