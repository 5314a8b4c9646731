"""`slender convert`"""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunetv2_slender import directories
from nnunetv2_slender.cli.console import print_text, progress
from nnunetv2_slender.cli.options import add_spacing, fill, label_values
from nnunetv2_slender.datasets.catalogue import SETS
from nnunetv2_slender.errors import format_list

if TYPE_CHECKING:
    from nnunetv2_slender.datasets.writer import Conversion


def add_parser(commands: Any) -> None:
    summary = "make an nnU-Net dataset from images and labels"
    sources = commands.add_parser("convert", help=summary).add_subparsers(
        title="sources", metavar="SOURCE", required=True
    )
    pairs = sources.add_parser("pairs", help="any images with their labels")
    pairs.set_defaults(run=run_pairs)
    pairs.add_argument("images", type=Path, metavar="IMAGES", help="a folder, an archive, or one case")
    pairs.add_argument("masks", type=Path, metavar="LABELS", help="likewise, named as the images are")
    _add_identity(pairs, "Pairs")
    for word, kind in SETS.items():
        tests = sum(case.is_test for case in kind.cases)
        parser = sources.add_parser(word, help=f"{kind.name}, split {len(kind.cases) - tests}/{tests}")
        parser.set_defaults(run=run_published, kind=kind)
        parser.add_argument("sources", type=Path, nargs="+", metavar="SOURCE", help="its folders or archives")
        _add_identity(parser, kind.name)

    add = pairs.add_argument_group("labels").add_argument
    add(
        "--labels",
        type=label_values,
        metavar="NAME=VALUE,...",
        help="the classes, by their values in the files",
    )
    add("--threshold", type=float, metavar="T", help="for soft labels: values above T are foreground")
    add("--colours", "--colors", type=Path, metavar="CSV", help="the classes, in rows such as artery,#ff0000")
    add("--fov", type=Path, metavar="DIR", help="field-of-view masks, named as the images are")

    images = pairs.add_argument_group("images")
    images.add_argument("--channels", nargs="+", metavar="NAME", help="their names; CT gets CT normalisation")
    add_spacing(images, "--unit")
    images.add_argument(
        "--unit", choices=["mm", "um", "m", "px"], help="of the spacing (the files' own, or mm)"
    )

    splits = pairs.add_argument_group("folds and test cases")
    add = splits.add_mutually_exclusive_group().add_argument
    add("--group", type=_pattern, metavar="REGEX", help="cases whose names give the same match share a fold")
    add("--groups", type=Path, metavar="CSV", help="the same from a table with the columns case and group")
    add = splits.add_mutually_exclusive_group().add_argument
    add("--test", nargs="+", default=(), metavar="CASE", help="the cases to hold out, by their images' stems")
    add("--hold-out", type=float, metavar="SHARE", help="or a random share of them, such as 0.2")
    splits.add_argument("--seed", type=int, default=0, metavar="N", help="of that choice (%(default)s)")


def _add_identity(parser: Any, name: str) -> None:
    parser.add_argument("--id", type=int, required=True, metavar="N", help="a free dataset id, 1 to 999")
    parser.add_argument("--name", default=name, help="the dataset's name (%(default)s)")


def run_published(args: argparse.Namespace) -> None:
    from nnunetv2_slender.datasets.published import convert_published
    from nnunetv2_slender.datasets.writer import new_dataset_folder

    _report(convert_published(args.kind, args.sources, new_dataset_folder(args.id, args.name), progress))


def run_pairs(args: argparse.Namespace) -> None:
    from nnunetv2_slender.datasets.pairs import PairsOptions, convert_pairs
    from nnunetv2_slender.datasets.writer import new_dataset_folder

    folder = new_dataset_folder(args.id, args.name)
    _report(convert_pairs(args.images, args.masks, folder, fill(PairsOptions, args), progress))


def _report(conversion: Conversion) -> None:
    dataset = conversion.dataset
    folds = dataset.folds or "none, so train the fold named all"
    lines = [
        f"Wrote {dataset.directory}",
        f"Cases: {dataset.training_cases} for training, {dataset.test_cases} for testing",
        f"Each is {dataset.kind}",
        f"Folds: {folds} (from {dataset.groups} independent cases or groups)",
        f"Labels: {conversion.labels}",
        *[f"Note: These labels are empty: {format_list(dataset.empty, 8)}"] * bool(dataset.empty),
        *(f"Note: {note}" for note in conversion.notes),
        f"Next:\n  {directories.preprocess_command(dataset.directory)}",
        f"  slender check {directories.dataset_id(dataset.directory)}",
    ]
    print_text("\n".join(lines))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None
