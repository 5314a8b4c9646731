"""Giving each case its voxel size, from its own file or from the user, all in one unit."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from nnunetv2_slender.datasets.case_tables import CaseTable, words
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.units import MM_PER, length_unit
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.tables import number

_FINEST_IN_MM = 0.1  # Finer images are measured in um.
_TITLE_WORDS = ("spacing", "voxel", "pixel", "physical", "size", "step")


class Spacings:
    """`typed` is what follows --spacing: numbers for all cases, or a CSV file with a row for each."""

    def __init__(self, typed: Sequence[str] | None, unit: str | None, cases: Collection[str]):
        #: None until the first image that has a spacing settles it.
        self.unit = unit
        #: Whether a given spacing has differed from a volume's own.
        self.overrides_headers = False
        self.given: dict[str, list[float]] = {}
        if typed and len(typed) == 1:
            self._read_table(Path(typed[0]), cases)
        elif typed:
            lengths = [_length(text, "--spacing") for text in typed]
            self.given = dict.fromkeys(cases, lengths)

    def applied(self, case: str, path: Path, image: Image) -> Image:
        """A picture may stay without a spacing, and so in pixels."""
        given, geometry = self.given.get(case), image.geometry
        if self.unit == "px" and (geometry is None or geometry.is_in_mm):
            geometry, given = None, given or [1.0] * 3 * image.is_volume
        if not given and geometry is None:
            if image.is_volume:
                raise SlenderError(
                    f"{path} needs a voxel size. "
                    "Give --spacing Z Y X with its --unit, or --unit px if it is unknown."
                )
            return Image(image.pixels)
        if given and geometry and geometry.is_in_mm and not self.unit:
            raise SlenderError(f"--spacing replaces the lengths that {path} states, so give its --unit too.")
        is_fine = geometry and geometry.is_in_mm and min(geometry.spacing) < _FINEST_IN_MM
        self.unit = self.unit or ("um" if is_fine else "mm")
        image = Image(image.pixels, geometry and geometry.in_unit(self.unit))
        if not given:
            return image
        if len(given) != len(image.size):
            axes = "Z Y X" if image.is_volume else "Y X"
            raise SlenderError(f"{path} is {image.kind}, so its spacing is {axes}, not {len(given)} numbers.")
        if image.is_volume and image.geometry:
            self.overrides_headers |= not np.allclose(given[::-1], image.geometry.spacing, rtol=0.01, atol=0)
        return image.with_spacing(given)

    def _read_table(self, path: Path, cases: Collection[str]) -> None:
        if not path.is_file():
            raise SlenderError(f"--spacing takes Z Y X, Y X or a CSV file, and there is no file {path}.")
        table = CaseTable.read(path, cases, needed=("y", "x"))
        row_units = {
            case: _unit(*cell) for case, cell in (table.cells("unit") or table.cells("units")).items()
        }
        columns = {axis: column for axis in "zyx" if (column := table.column(axis)) is not None}
        units = {axis: _title_unit(path, table.header[column], axis) for axis, column in columns.items()}
        if any(units.values()) and not all(units.values()) and not row_units:
            raise SlenderError(f"{path} names a unit for only some axes. Name it for each.")
        self.given = {case: [] for case in cases}
        for axis, unit in units.items():
            for case, cell in table.cells(axis).items():
                self.given[case].append(_length(*cell) * self._factor(unit or row_units.get(case), cell[1]))

    def _factor(self, stated: str | None, where: str) -> float:
        """From a table's unit to the dataset's, which by default is the first that the table states."""
        self.unit = self.unit or {"nm": "um", "cm": "mm"}.get(stated or "", stated)
        if stated in (None, self.unit):
            return 1
        if "px" in (stated, self.unit):
            raise SlenderError(f"{where} is in {stated}, which cannot be converted to {self.unit}.")
        return MM_PER[str(stated)] / MM_PER[str(self.unit)]


def _title_unit(path: Path, title: str, axis: str) -> str | None:
    """A title must leave no doubt: size_z may be the image's shape, and pixels per um are the inverse."""
    rest = [word for word in words(title) if word not in (axis, "in")]
    unknown = [word for word in rest if word not in _TITLE_WORDS]
    unit = "px" if unknown == ["px"] else length_unit(" ".join(unknown))
    if (unknown and not unit) or rest == ["size"] or ("size" in rest and unit == "px"):
        raise SlenderError(f"{path}: the column {title!r} may be no spacing. Name it {axis}, or {axis} (um).")
    return unit


def _length(text: str, where: str) -> float:
    if (value := number(text, where)) <= 0:
        raise SlenderError(f"{where}: a spacing is positive, and cannot be {text}.")
    return value


def _unit(text: str, where: str) -> str:
    if unit := "px" if text.lower() in ("px", "pixel", "pixels") else length_unit(text):
        return unit
    raise SlenderError(f"{where}: {text!r} is none of the units {format_list([*MM_PER, 'px'])}.")
