"""`slender postprocess`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunetv2_slender.cli.console import print_table, print_text, progress
from nnunetv2_slender.errors import SlenderError

if TYPE_CHECKING:
    from nnunetv2_slender.postprocessing.learning import Learnt


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "postprocess",
        help="drop specks and bridge gaps in predictions",
        description="Learn from a run's cross-validation whether to drop specks and bridge short gaps. "
        "A step is kept only if Dice and clDice do not fall. With -i and -o, apply that to predictions.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="its id or its full name")
    add("configuration", nargs="?", metavar="CONFIGURATION", help="such as 2d, if there are runs of several")
    add("-tr", dest="trainer", metavar="TRAINER", help="if there are runs of several")
    add("-p", dest="plans", metavar="PLANS", help="if there are runs of several")
    add(
        "-i", dest="source", type=Path, metavar="PREDICTIONS", help="a folder of the run's masks, or one file"
    )
    add("-o", dest="target", type=Path, metavar="DIR", help="a folder for the mended masks")


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.comparison.runs import Dataset
    from nnunetv2_slender.postprocessing import stored

    if (args.source is None) != (args.target is None):
        raise SlenderError("Give both -i and -o, or neither to only learn the steps.")
    dataset = Dataset.find(args.dataset)
    run = dataset.only_run(args.trainer, args.plans, args.configuration)

    masks = stored.masks_to_mend(dataset, run, args.source, args.target) if args.source else []
    postprocessing = stored.stored(run) if masks else None
    if postprocessing is None:
        postprocessing, learnt = stored.learn_and_store(dataset, run, progress)
        _print_figures(learnt)
    print_text(f"Learnt from {postprocessing.cases} validation case(s) of {run.name}.")
    for remark in postprocessing.remarks:
        print_text(f"Note: {remark}")
    for step in postprocessing.steps:
        print_text(f"{step.label}: {step}")
    if not postprocessing.steps:
        print_text(
            "No step lowers the Betti-0 error without lowering Dice or clDice, so masks stay as they are."
        )
    if masks:
        stored.apply(postprocessing, dataset, run, masks, args.target, progress)
        print_text(f"Wrote {len(masks)} mask(s) to {args.target}")
    else:
        print_text(
            f"Wrote {run.directory / stored.NAME}\n"
            "slender predict applies it. For masks that you have, add -i and -o."
        )


def _print_figures(learnt: Learnt) -> None:
    forms = {"dice": ".4f", "cldice": ".4f", "betti0_error": ".1f"}
    rows = [
        [
            label,
            *(
                f"{old[key]:{form}} to {learnt.after[label][key]:{form}}".replace("nan", "n/a")
                for key, form in forms.items()
            ),
        ]
        for label, old in learnt.before.items()
    ]
    print_table(("Class", "Dice", "clDice", "Betti-0 error"), rows)
