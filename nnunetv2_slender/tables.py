"""Reading CSV files as people type them and spreadsheets save them."""

import csv
import io
import math
import re
from pathlib import Path

from nnunetv2_slender.errors import SlenderError

MAX_BYTES = 2**26
# A colour is no comment, nor is a spreadsheet's error value, such as #N/A or #DIV/0!.
_COMMENT = re.compile(r"(?m)^[ \t]*#(?![0-9a-fA-F]{6}\b|N/?[ADV]\b|[^\s,;]+[!?][,;\t]).*")


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each row's line number and cells. Empty rows, empty last cells and # comments are left out."""
    if path.stat().st_size > MAX_BYTES:
        raise SlenderError(f"{path} is past the limit of {MAX_BYTES >> 20} MB for a table.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SlenderError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    text = _COMMENT.sub("", text)
    # A comma comes last, because the others' cells may hold decimal commas.
    lines = text.splitlines()
    delimiter = max("\t;,", key=lambda mark: sum(mark in line.strip() for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise SlenderError(f"{path} is not a CSV file: {error}.") from None
    return rows


def number(text: str, where: str) -> float:
    """With a decimal point or comma. `where` names the cell for the message."""
    try:
        if math.isfinite(value := float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))):
            return value
    except ValueError:
        pass
    raise SlenderError(f"{where}: {text!r} is not a number.")
