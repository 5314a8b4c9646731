"""The tables that every format shows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnunetv2_slender.comparison.leaderboard import Leaderboard
from nnunetv2_slender.comparison.scoring.evaluation import Evaluation
from nnunetv2_slender.comparison.scoring.measures import FROM_PROBABILITIES, MEASURES, Measure
from nnunetv2_slender.comparison.standings import Entry
from nnunetv2_slender.comparison.statistics import Interval

_CMR_PAPER = ("dice", "avd", "hd95")
_BOT_PAPER = ("dice", "auc_roc", "auc_pr", "accuracy", "sensitivity", "specificity", "precision")
_SHAPE = ("cldice", "betti0_error", "betti1_error", "betti2_error")
# These need probabilities or three dimensions.
_OPTIONAL = (*FROM_PROBABILITIES, "betti2_error")


@dataclass(frozen=True)
class Cell:
    text: str
    #: What it is sorted by, if it is a figure.
    value: float | None = None
    is_best: bool = False
    #: The run that it names.
    run: str | None = None


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    #: Titles above the header, each with the number of columns that it covers.
    spans: list[tuple[str, int]] = field(default_factory=list)

    @classmethod
    def of(cls, title: str, columns: dict[str, list[Cell]]) -> Table:
        return cls(title, list(columns), [list(row) for row in zip(*columns.values(), strict=True)])

    def is_numeric(self, column: int) -> bool:
        return any(row[column].value is not None for row in self.rows)


def evaluation_tables(evaluation: Evaluation) -> list[Table]:
    def table(title: str, keys: Sequence[str], pooled: bool = False, **extra: list[Cell]) -> Table:
        rows = list((evaluation.pooled if pooled else evaluation.mean).values())
        figures = _figures(rows, keys, evaluation.unit)
        return Table.of(title, {"Class": _texts(evaluation.classes), **figures, **extra})

    missed = [_count(len(evaluation.missed(name))) for name in evaluation.classes]
    return [
        table("Overlap and topology, mean over cases", ("dice", "iou", *_SHAPE), Missed=missed),
        table("Surfaces, mean over cases", ("hd95", "avd", "hd", "nsd")),
        table("Pixels, mean over cases", _BOT_PAPER),
        table("Pixels, pooled over cases", _BOT_PAPER, pooled=True),
    ]


def case_tables(evaluation: Evaluation) -> list[Table]:
    keys = (*_CMR_PAPER, *_SHAPE[:2], "auc_roc")
    return [
        Table.of(
            f"{_class_title(name)}, case by case",
            {"Case": _texts(evaluation.cases)}
            | _figures([case.figures[name] for case in evaluation.cases.values()], keys, evaluation.unit),
        )
        for name in evaluation.classes
    ]


def ranking_table(board: Leaderboard) -> Table:
    entries, measure = board.entries, board.measure
    columns = {
        "Rank": [_count(entry.rank) for entry in entries],
        "Run": [Cell(entry.name, run=entry.name) for entry in entries],
        measure.title(board.unit): _contest([entry.sample.mean for entry in entries], measure),
        "95% interval": [_interval(entry.interval, measure) for entry in entries],
        "Parameters": [_parameters(entry.parameters) for entry in entries],
        "Time a fold": [_duration(entry.seconds_per_fold) for entry in entries],
    }
    if len({entry.epochs for entry in entries} - {None}) > 1:
        columns["Epochs"] = [_count(entry.epochs) for entry in entries]
    if any(entry.run_predictions.remarks for entry in entries):
        columns["Remarks"] = _texts("; ".join(entry.run_predictions.remarks) for entry in entries)
    return Table.of("Ranking", columns)


def comparison_tables(board: Leaderboard) -> list[Table]:
    """One, unless there is only one run."""
    comparisons, measure = board.against_reference.values(), board.measure
    columns = {
        "Run": _names(list(board.against_reference)),
        "Difference": [Cell(measure.text(c.difference, signed=True), c.difference) for c in comparisons],
        "95% interval": [_interval(c.interval, measure, signed=True) for c in comparisons],
        "p (Holm)": [Cell(p_text(c.corrected_p), c.corrected_p) for c in comparisons],
        "Verdict": _texts(c.verdict for c in comparisons),
    }
    title = f"{measure.title(board.unit)} against {board.reference.name}"
    return [Table.of(title, columns)] if comparisons else []


def class_tables(board: Leaderboard, names: Sequence[str], everything: bool = False) -> list[Table]:
    """The classes' means as in the CMR paper's tables, and their pooled figures as in BoT-UNet's."""
    rows = [(name, entry.evaluation) for name in names for entry in board.entries]
    lead = {"Class": _texts(name for name, _ in rows)} if len(names) > 1 else {}
    lead["Run"] = _names(board.entries) * len(names)
    keys = (*_CMR_PAPER, "hd", "iou", "nsd", *_SHAPE) if everything else (*_CMR_PAPER, *_SHAPE[:2])
    means = _figures([each.mean[name] for name, each in rows], keys, board.unit, len(board.entries))
    if any(missed := [len(each.missed(name)) for name, each in rows]) or everything:
        means["Missed"] = [*map(_count, missed)]
    pooled = _figures([each.pooled[name] for name, each in rows], _BOT_PAPER, board.unit, len(board.entries))
    return [Table.of("Mean over cases", lead | means), Table.of("Pooled over pixels", lead | pooled)]


def per_case_table(board: Leaderboard, name: str) -> Table:
    scores = np.stack(
        [entry.evaluation.values(name, board.question.metric) for entry in board.entries], axis=1
    )
    rows = [
        [Cell(case), *_contest(row, board.measure)]
        for case, row in zip(board.cases, scores.tolist(), strict=True)
    ]
    return Table(
        f"{board.measure.title(board.unit)} of each case", ["Case", *(e.name for e in board.entries)], rows
    )


def side_by_side_table(board: Leaderboard, names: Sequence[str]) -> Table:
    """The CMR paper's layout: a few classes across."""
    blocks = [
        _figures(
            [entry.evaluation.mean[name] for entry in board.entries],
            _CMR_PAPER,
            board.unit,
            len(board.entries),
        )
        for name in names
    ]
    columns = [_names(board.entries), *(column for block in blocks for column in block.values())]
    return Table(
        "Mean over cases",
        ["Run", *(title for block in blocks for title in block)],
        [list(row) for row in zip(*columns, strict=True)],
        [("", 1), *((name, len(block)) for name, block in zip(names, blocks, strict=True))],
    )


def p_text(p: float) -> str:
    return "n/a" if math.isnan(p) else f"{p:.3f}" if p >= 0.001 else f"{p:.4f}"


def _figures(
    rows: list[dict[str, float]], keys: Sequence[str], unit: str, rivals: int = 1
) -> dict[str, list[Cell]]:
    """Columns by their titles, with the best marked in each block of `rivals` rows."""
    columns = {}
    for key in keys:
        measure, values = MEASURES[key], [row[key] for row in rows]
        if key in _OPTIONAL and all(map(math.isnan, values)):
            continue
        title = "F1" if key == "dice" and keys == _BOT_PAPER else measure.title(unit)
        starts = range(0, len(values), rivals)
        columns[title] = [cell for i in starts for cell in _contest(values[i : i + rivals], measure)]
    return columns


def _contest(values: list[float], measure: Measure) -> list[Cell]:
    present = [value for value in values if not math.isnan(value)]
    differ = len({measure.text(value) for value in present}) > 1
    best = measure.text(max(present, key=lambda value: measure.sign * value)) if differ else None
    return [Cell(measure.text(value), value, measure.text(value) == best) for value in values]


def _class_title(name: str) -> str:
    return f"Label {name}" if name.isdecimal() else name


def _names(entries: list[Entry]) -> list[Cell]:
    """With the gist of their remarks, so that no table shows a partial run as if it were whole."""
    gists = [
        ", ".join(dict.fromkeys(r.partition(":")[0] for r in e.run_predictions.remarks)) for e in entries
    ]
    return [
        Cell(f"{e.name} ({gist})" if gist else e.name, run=e.name)
        for e, gist in zip(entries, gists, strict=True)
    ]


def _texts(texts: Iterable[str]) -> list[Cell]:
    return [Cell(text) for text in texts]


def _count(number: int | None) -> Cell:
    return Cell("n/a", math.nan) if number is None else Cell(str(number), number)


def _interval(interval: Interval, measure: Measure, signed: bool = False) -> Cell:
    low, high = interval
    return Cell(
        "n/a" if math.isnan(low) else f"{measure.text(low, signed)} to {measure.text(high, signed)}", low
    )


def _parameters(count: int | None) -> Cell:
    if count is None:
        return _count(None)
    return Cell(f"{count / 1e6:.2f} M" if count >= 1e5 else f"{count:,}", count)


def _duration(seconds: float) -> Cell:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 60 else (1, "s")
    return Cell("n/a" if math.isnan(seconds) else f"{seconds / size:.1f} {unit}", seconds)
