"""The `slender` command: argument parsing and printing only.

Each command imports its work when it runs, so that help and mistakes are answered at once.
"""

import argparse
import sys
from collections.abc import Sequence

from nnunetv2_slender import __version__
from nnunetv2_slender.cli import (
    check,
    convert,
    cv,
    demo,
    evaluate,
    film,
    heatmap,
    leaderboard,
    mesh,
    overlay,
    pick,
    plan,
    postprocess,
    predict,
)
from nnunetv2_slender.errors import SlenderError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="slender",
        description="Segment thin structures with nnU-Net.",
        epilog="Train with nnUNetv2_train ... -tr nnUNetTrainerCMR, or with slender cv.",
    )
    parser.add_argument("--version", action="version", version=f"nnunetv2_slender {__version__}")
    parser.set_defaults(run=lambda _: parser.print_help())
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    segmenting = demo, check, convert, plan, cv, leaderboard, postprocess, predict, evaluate, heatmap
    for command in (*segmenting, mesh, pick, overlay, film):
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (SlenderError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
