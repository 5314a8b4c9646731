"""Options that several commands share."""

import argparse
import dataclasses
import math
import os
from pathlib import Path
from typing import Any


def fill[Options](kind: type[Options], args: argparse.Namespace, **changes: Any) -> Options:
    """A dataclass, from the options that have its fields' names."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: getattr(args, field.name) for field in fields} | changes)


def assignments(text: str) -> dict[str, str]:
    """Parse ``NAME=VALUE,NAME=VALUE``."""
    values: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        name, _, value = (part.strip() for part in item.rpartition("="))
        if not name or not value:
            raise argparse.ArgumentTypeError(
                f"{item.strip()!r} is not NAME=NUMBER. Write, say, artery=1.5,vein=2"
            )
        if name in values:
            raise argparse.ArgumentTypeError(f"{name!r} is given twice")
        values[name] = value
    return values


def label_values(text: str) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in assignments(text).items()}
    except ValueError:
        raise argparse.ArgumentTypeError("each value must be a whole number, as in vein=1,artery=2") from None


def not_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 1.5")


def add_tolerance(parser: Any) -> None:
    parser.add_argument(
        "--tolerance",
        type=not_negative,
        metavar="D",
        help="of surface Dice (one voxel, on the coarsest axis)",
    )


def add_device(parser: Any) -> None:
    parser.add_argument(
        "-device", "--device", choices=["cuda", "mps", "cpu"], help="(the best that there is)"
    )


def add_spacing(parser: Any, unit: str) -> None:
    summary = f"Z Y X or Y X in {unit}, or a CSV file with the columns case, z, y and x (the files' own)"
    parser.add_argument("--spacing", nargs="+", metavar="N", help=summary)


def add_model(parser: Any) -> None:
    """What it takes to choose a trained model, and to give it an image."""
    add = parser.add_argument
    add("model", metavar="DATASET", help="its id or its full name, or a trained model's folder")
    add("configuration", nargs="?", metavar="CONFIGURATION", help="such as 2d, if there are runs of several")
    add("-tr", dest="trainer", metavar="TRAINER", help="if there are runs of several")
    add("-p", dest="plans", metavar="PLANS", help="if there are runs of several")
    add("-f", dest="folds", nargs="+", metavar="FOLD", help="(those that are trained)")
    add("-chk", dest="checkpoint", metavar="NAME", help="in either file format (default: checkpoint_final)")
    add_device(parser)
    add_spacing(parser, "the training cases' unit")


def output_file(text: str) -> Path:
    """Checked at the start, because the work before writing it may take days."""
    path = Path(text)
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder. Give a file's name")
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise argparse.ArgumentTypeError(f"cannot write to {nearest}")
    return path


def write_output(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="replace"))
    print(f"Wrote {path}")
