"""Tables as Markdown and LaTeX. Users' names stay text in both."""

import re
from itertools import accumulate, pairwise

from nnunetv2_slender.comparison.leaderboard import Leaderboard
from nnunetv2_slender.comparison.report import sentences, tables
from nnunetv2_slender.comparison.report.tables import Cell, Table

_CLASSES_ACROSS = 4
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a row, these would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


def as_markdown(board: Leaderboard) -> str:
    blocks = [f"# {_markdown(sentences.heading(board))}"]
    blocks.append(_markdown(" ".join([sentences.scope(board), *sentences.verdict(board)])))
    ranking = [tables.ranking_table(board), *tables.comparison_tables(board)]
    for table in ranking + tables.class_tables(board, board.classes):
        rule = ["---:" if table.is_numeric(column) else "---" for column in range(len(table.header))]
        cells = [[f"**{c.text}**" if c.is_best else _markdown(c.text) for c in row] for row in table.rows]
        lines = (f"| {' | '.join(row)} |" for row in ([*map(_markdown, table.header)], rule, *cells))
        blocks += [f"## {_markdown(table.title)}", "\n".join(lines)]
    blocks.append("\n".join(f"- {_markdown(note)}" for note in sentences.cautions(board)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(board: Leaderboard) -> str:
    """Tables to \\input into a document that loads booktabs and adjustbox."""
    names = board.classes
    shown = [
        *tables.comparison_tables(board),
        *(
            tables.side_by_side_table(board, names[i : i + _CLASSES_ACROSS])
            for i in range(0, len(names), _CLASSES_ACROSS)
        ),
        tables.class_tables(board, names)[1],
    ]
    summary = [f"{sentences.heading(board)}.", sentences.scope(board), *sentences.verdict(board)]
    blocks = [_latex_table(tables.ranking_table(board), " ".join(summary + sentences.cautions(board)))]
    blocks += [_latex_table(table, f"{table.title}.") for table in shown]
    return "% Needs \\usepackage{adjustbox,booktabs}\n" + "\n".join(blocks)


def _latex_table(table: Table, caption: str) -> str:
    def cell(cell: Cell) -> str:
        text = _latex(cell.text) if cell.value is None else cell.text.replace("-", "$-$")
        return rf"\textbf{{{text}}}" if cell.is_best else text

    spans = [rf"\multicolumn{{{width}}}{{c}}{{{_latex(title)}}}" for title, width in table.spans]
    ends = list(accumulate(width for _, width in table.spans))
    rules = "".join(rf"\cmidrule(lr){{{before + 1}-{last}}}" for before, last in pairwise(ends))
    head = [" & ".join(spans) + rf" \\ {rules}"] * bool(spans) + [
        " & ".join(map(_latex, table.header)) + r" \\"
    ]
    alignment = "".join("r" if table.is_numeric(column) else "l" for column in range(len(table.header)))
    lines = [
        r"\begin{table}[!htbp]",
        r"\centering",
        rf"\caption{{{_latex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        *head,
        r"\midrule",
        *(" & ".join(map(cell, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _markdown(text: str) -> str:
    # An underscore between letters or digits is never emphasis.
    escaped = re.sub(r"[\\`*\[\]|#~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("<", "&lt;").replace(">", "&gt;")


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
