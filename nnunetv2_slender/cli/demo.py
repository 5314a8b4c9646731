"""`slender demo`"""

import argparse
import shlex
import time
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    summary = "compare the CMR U-Net with the baseline on generated kidneys, in a few minutes"
    parser = commands.add_parser("demo", help=summary, description=summary[0].upper() + summary[1:] + ".")
    parser.set_defaults(run=run)
    parser.add_argument("--dir", type=Path, default=Path("slender-demo"), help="where to write (%(default)s)")


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.demo.picture import save_picture
    from nnunetv2_slender.demo.pipeline import Demo

    start = time.monotonic()
    demo = Demo(args.dir)
    print(f"Generating kidney phantoms in {demo.dataset}", flush=True)
    demo.generate()
    *preparations, comparison = demo.commands()
    for command in (*preparations, comparison):
        print(f"$ {shlex.join(command)}", flush=True)
        demo.run(command, _echo if command is comparison else lambda _: None)
    image, label, prediction = demo.first_test_case()
    save_picture(image, label, prediction, demo.picture)
    print(f"\nTime: {(time.monotonic() - start) / 60:.1f} minutes\nPicture: {demo.picture}")
    print(f"Report: {demo.report.resolve().as_uri()}")


def _echo(line: str) -> None:
    print(line, end="", flush=True)
