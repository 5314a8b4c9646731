"""The HTML report: one file that needs no network."""

import base64
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from nnunetv2_slender import __version__
from nnunetv2_slender.comparison.leaderboard import Leaderboard
from nnunetv2_slender.comparison.report import charts, overlays, sentences, tables
from nnunetv2_slender.comparison.scoring.cases import read_case
from nnunetv2_slender.comparison.scoring.evaluation import mean
from nnunetv2_slender.comparison.scoring.measures import MEASURES
from nnunetv2_slender.comparison.standings import Entry

# These keep the file small enough to mail.
MOST_CLASSES_DRAWN = 8
MOST_RUNS_OVERLAID = 4


@dataclass(frozen=True)
class Example:
    """One case of one class, with each run's errors and figures."""

    kind: str
    case: str
    pictures: list[tuple[Entry, bytes, str]]


def as_html(board: Leaderboard) -> str:
    by_difficulty = sorted(
        board.classes, key=lambda name: np.nan_to_num(board.entries[0].evaluation.mean[name]["dice"], nan=2)
    )
    drawn = sorted(by_difficulty, key=lambda name: name != board.question.label)[:MOST_CLASSES_DRAWN]
    examples, is_volume = _examples(board, drawn)
    sections = [
        {
            "name": name,
            "tables": tables.class_tables(board, [name], everything=True),
            "spread": charts.spread(board, name) if examples[name] else None,
            "curves": charts.ranking_curves(board, name) if name in drawn else None,
            "examples": sorted(examples[name], key=lambda example: example.kind, reverse=True),
            "cases": tables.per_case_table(board, name) if name in drawn else None,
        }
        for name in board.classes
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html").render(
        board=board,
        sentences=sentences,
        summary_tables=[tables.ranking_table(board), *tables.comparison_tables(board)],
        colours={entry.name: charts.colour(board, entry) for entry in board.entries},
        learning=charts.learning_curves(board),
        sections=sections,
        drawn=len(drawn),
        error_colours=overlays.COLOURS,
        is_volume=is_volume,
        version=__version__,
    )


def _examples(board: Leaderboard, names: list[str]) -> tuple[dict[str, list[Example]], bool]:
    """Each class's worst and best case by the runs' mean Dice, and whether they are volumes."""
    wanted: dict[int, list[tuple[str, Example]]] = defaultdict(list)
    examples: dict[str, list[Example]] = defaultdict(list)
    for name in names:
        dice = [
            mean(row) for row in np.stack([e.evaluation.values(name, "dice") for e in board.entries], axis=1)
        ]
        order = sorted((i for i, value in enumerate(dice) if not math.isnan(value)), key=dice.__getitem__)
        for index, kind in ({order[-1]: "Best", order[0]: "Worst"} if order else {}).items():
            examples[name].append(example := Example(kind, board.cases[index], []))
            wanted[index].append((name, example))

    others = [entry for entry in board.entries if entry is not board.reference][: MOST_RUNS_OVERLAID - 1]
    is_volume = False
    for index, uses in wanted.items():  # Case by case, so that each file is read once.
        backdrop = None
        for entry in (entry for entry in board.entries if entry in (*others, board.reference)):
            case = read_case(entry.files[index], board.protocol)
            backdrop = backdrop or overlays.Backdrop.of(board, board.cases[index], case)
            is_volume |= len(backdrop.views) > 1
            for name, example in uses:
                picture = overlays.error_picture(case, *case.masks(board.protocol.labelling, name), backdrop)
                example.pictures.append((entry, picture, _caption(entry, example.case, name)))
    return examples, is_volume


def _caption(entry: Entry, case: str, name: str) -> str:
    figures: dict[str, Any] = entry.evaluation.cases[case].figures[name]
    text = ", ".join(
        f"{MEASURES[key].name} {MEASURES[key].text(figures[key])}" for key in ("dice", "cldice", "hd95")
    )
    return text if math.isnan(figures["hd95"]) else f"{text} {entry.evaluation.unit}"
