"""`slender evaluate`"""

import argparse
from pathlib import Path
from typing import Any

from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_figures, print_text, progress


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="score a folder of predictions",
        description="Score any program's masks: overlap, surface distances and topology, and AUCs where "
        "nnU-Net's probabilities lie beside them. Label names come from a dataset.json, if one is at hand.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("predictions", type=Path, metavar="PREDICTIONS", help="a folder, or one file")
    add("references", type=Path, metavar="REFERENCES", help="likewise, named as the predictions are")
    add("--fov", type=Path, metavar="DIR", help="field-of-view masks; only what is inside is scored")
    add("--json", type=options.output_file, metavar="FILE", help="also write every figure of every case")
    add("--cases", action="store_true", help="also print each case's main figures")
    add("--labels", type=options.label_values, metavar="NAME=VALUE,...", help="the classes, by their values")
    add(
        "--threshold",
        type=options.not_negative,
        metavar="T",
        help="for soft masks: values above T are foreground",
    )
    add("--spacing", type=float, nargs="+", metavar="N", help="Y X or Z Y X, instead of the files' own")
    add("--unit", choices=["mm", "um", "m"], help="of the spacing (the dataset's, or mm)")
    options.add_tolerance(parser)


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.comparison.report.data import json_text
    from nnunetv2_slender.comparison.report.tables import case_tables, evaluation_tables
    from nnunetv2_slender.comparison.scoring.folder import FolderOptions, evaluate_folder
    from nnunetv2_slender.errors import format_list

    chosen = options.fill(FolderOptions, args)
    evaluation = evaluate_folder(args.predictions, args.references, chosen, progress)
    count = len(evaluation.cases)
    print_text(
        f"Scored {count} case{'s' * (count != 1)}{' inside the field of view' * bool(args.fov)}. "
        f"Distances are in {evaluation.unit}, and surface Dice allows {evaluation.tolerance_text}.\n"
    )
    for table in [*(case_tables(evaluation) if args.cases else ()), *evaluation_tables(evaluation)]:
        print_figures(table)
    for name in evaluation.classes:
        if missed := evaluation.missed(name):
            print_text(f"Missed: only one of the two masks has {name} in {format_list(missed, 5)}.")
    for note in evaluation.notes:
        print_text(f"Note: {note}")
    if args.json:
        options.write_output(args.json, json_text(evaluation.as_json()))
