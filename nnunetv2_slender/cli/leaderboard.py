"""`slender leaderboard`, which also ends `slender cv`."""

import argparse
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_figures, print_text, progress
from nnunetv2_slender.comparison.scoring.measures import MEASURES

if TYPE_CHECKING:
    from nnunetv2_slender.comparison.leaderboard import Leaderboard
    from nnunetv2_slender.comparison.runs import Dataset, Run

_FORMATS = {
    "html": "a report with charts and pictures, in one file",
    "markdown": "the tables",
    "latex": "the tables, for a paper",
    "csv": "a row for each run and class",
    "json": "every figure of every case",
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "leaderboard",
        help="rank all trained models of a dataset",
        description="Rank a dataset's runs on the same cases, and test which differences are real.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="its id or its full name")
    add("--test", action="store_true", help="rank the test predictions instead of the cross-validation")
    add = parser.add_argument_group("which runs (all); each may be repeated").add_argument
    add("-tr", dest="trainers", action="append", metavar="TRAINER")
    add("-p", dest="plans", action="append", metavar="PLANS")
    add("-c", dest="configurations", action="append", metavar="CONFIGURATION")
    add_ranking_options(parser)


def add_ranking_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("ranking")
    add = group.add_argument
    add(
        "--metric",
        choices=MEASURES,
        default="dice",
        metavar="METRIC",
        help="one of %(choices)s (%(default)s)",
    )
    add("--label", metavar="NAME", help="rank by this class alone (the mean of all)")
    add("--reference", metavar="RUN", help="what the others are tested against (the baseline, or the leader)")
    options.add_tolerance(group)
    group = parser.add_argument_group("files to write")
    for name, content in _FORMATS.items():
        group.add_argument(f"--{name}", type=options.output_file, metavar="FILE", help=content)


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.comparison.runs import Dataset

    dataset = Dataset.find(args.dataset)
    export(show(dataset, dataset.runs(args.trainers, args.plans, args.configurations), args, args.test), args)


def show(
    dataset: Dataset,
    runs: list[Run],
    args: argparse.Namespace,
    test: bool,
    by_class: bool = True,
    preferred: Collection[Run] = (),
) -> Leaderboard:
    from nnunetv2_slender.comparison.leaderboard import Question, make_leaderboard
    from nnunetv2_slender.comparison.report import sentences, tables

    board = make_leaderboard(dataset, runs, options.fill(Question, args, test=test), progress, preferred)
    print_text(sentences.heading(board), style="bold")
    print_text(f"{sentences.scope(board)}\n")
    details = tables.class_tables(board, board.classes) if by_class else []
    # The ranking comes last, where it stays on the screen.
    for table in (*details, tables.ranking_table(board), *tables.comparison_tables(board)):
        print_figures(table)
    for note in sentences.cautions(board):
        print_text(f"Note: {note}")
    print_text(" ".join(sentences.verdict(board)), style="bold")
    return board


def export(board: Leaderboard, args: argparse.Namespace) -> None:
    from nnunetv2_slender.comparison.report import data, text

    writers = {"markdown": text.as_markdown, "latex": text.as_latex, "csv": data.as_csv, "json": data.as_json}
    if args.html:  # Only this needs matplotlib, which is slow to import.
        from nnunetv2_slender.comparison.report.page import as_html

        writers["html"] = as_html
    for name, write in writers.items():
        if path := getattr(args, name):
            options.write_output(path, write(board))
