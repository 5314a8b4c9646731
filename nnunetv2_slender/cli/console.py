"""What the commands share for printing. Users' names stay text, and never become markup or control codes."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

    from nnunetv2_slender.comparison.report.tables import Table


def print_text(text: str, style: str | None = None) -> None:
    _console().print(_printable(text), style=style, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    _print_table(header, [[(str(cell), "") for cell in row] for row in rows], right=())


def print_figures(table: Table) -> None:
    print_text(table.title, style="underline")
    rows = [[(cell.text, "bold" * cell.is_best) for cell in row] for row in table.rows]
    _print_table(table.header, rows, right=[i for i in range(len(table.header)) if table.is_numeric(i)])


def _print_table(header: Sequence[str], rows: list[list[tuple[str, str]]], right: Collection[int]) -> None:
    """Cells are texts with their styles. No figure or name is ever cut or broken to fit."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    console = _console()
    cells = [[Text(_printable(text), style) for text, style in row] for row in rows]
    widths = [max(len(title), *(row[i].cell_len for row in cells)) + 2 for i, title in enumerate(header)]
    room = console.width if console.is_terminal else sum(widths)
    # Columns that do not fit go on below, after the names again.
    first_name = next((i for i in range(len(header)) if i not in right), 0)
    names = list(range(next((i for i in right if i > first_name), 1)))
    parts = [names.copy()]
    for column in range(len(names), len(header)):
        if parts[-1] != names and sum(widths[i] for i in (*parts[-1], column)) - 2 > room:
            parts.append(names.copy())
        parts[-1].append(column)
    console.width = sum(widths)
    for part in parts:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
        for i in part:
            table.add_column(header[i], justify="right" if i in right else "left")
        for row in cells:
            table.add_row(*(row[i] for i in part))
        console.print(table)
        console.print()


def progress(items: Collection[Any], title: str) -> Iterable[Any]:
    """Loop over the items with a progress bar, where there is a terminal to show it."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    console = Console(stderr=True)
    return track(list(items), escape(title), console=console, transient=True, disable=not console.is_terminal)


def _console() -> Console:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)
