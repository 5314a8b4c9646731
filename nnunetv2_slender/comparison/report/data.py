"""Scores for other programs, as JSON and CSV, at full precision."""

import csv
import io
import json
import math
from dataclasses import asdict
from typing import Any

from nnunetv2_slender.comparison.leaderboard import Leaderboard
from nnunetv2_slender.comparison.report import sentences
from nnunetv2_slender.comparison.standings import Entry


def json_text(content: Any) -> str:
    return json.dumps(_without_nan(content), indent=2, allow_nan=False, ensure_ascii=False) + "\n"


def as_json(board: Leaderboard) -> str:
    def run(entry: Entry) -> dict[str, Any]:
        comparison = board.against_reference.get(entry)
        return {
            **_identity(entry),
            "folds": [fold.name for fold in entry.run_predictions.folds],
            "partial": entry.run_predictions.is_partial,
            "remarks": entry.run_predictions.remarks,
            "score": entry.sample.mean,
            "interval": entry.interval,
            "against_reference": comparison and asdict(comparison),
            **_cost(entry),
            **entry.evaluation.as_json(),
        }

    return json_text(
        {
            "dataset": board.dataset.name,
            "split": "test" if board.question.test else "cross-validation",
            "metric": board.question.metric,
            "label": board.question.label,
            "unit": board.unit,
            "field_of_view": board.has_fov,
            "cases": board.cases,
            "groups": board.groups,
            "reference": board.reference.run_predictions.run.name,
            "verdict": " ".join(sentences.verdict(board)),
            "notes": sentences.cautions(board),
            "runs": [run(entry) for entry in board.entries],
        }
    )


def as_csv(board: Leaderboard) -> str:
    """A row for each run and class."""
    rows = []
    for entry in board.entries:
        evaluation, comparison = entry.evaluation, board.against_reference.get(entry)
        ranking = {"metric": board.question.metric, "score": entry.sample.mean}
        ranking |= zip(("score_low", "score_high"), entry.interval, strict=True)
        against = (
            (comparison.difference, *comparison.interval, comparison.corrected_p)
            if comparison
            else (None,) * 4
        )
        ranking |= zip(
            ("difference", "difference_low", "difference_high", "corrected_p"), against, strict=True
        )
        ranking["verdict"] = comparison.verdict if comparison else "reference"
        for name in board.classes:
            rows.append(
                _identity(entry)
                | {"label": name, "cases": len(board.cases), "missed": len(evaluation.missed(name))}
                | {"unit": board.unit, **evaluation.mean[name]}
                | {f"pooled_{key}": value for key, value in evaluation.pooled[name].items()}
                | ranking
                | _cost(entry)
                | {"remarks": "; ".join(entry.run_predictions.remarks)}
            )
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows(map(_inert, row.values()) for row in _without_nan(rows))
    return text.getvalue()


def _identity(entry: Entry) -> dict[str, Any]:
    run = entry.run_predictions.run
    return {
        "rank": entry.rank,
        "run": run.name,
        **dict(zip(("trainer", "plans", "configuration"), run.parts, strict=True)),
    }


def _cost(entry: Entry) -> dict[str, Any]:
    return {
        "parameters": entry.parameters,
        "epochs": entry.epochs,
        "seconds_per_fold": entry.seconds_per_fold,
    }


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def _without_nan(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _without_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_without_nan(value) for value in content]
    return None if isinstance(content, float) and math.isnan(content) else content
