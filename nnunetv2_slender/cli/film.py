"""`slender film`"""

import argparse
from pathlib import Path
from typing import Any

from nnunetv2_slender.cli.console import print_text, progress
from nnunetv2_slender.cli.overlay import whole_number
from nnunetv2_slender.errors import SlenderError, format_list

MOST_FRAMES = 100_000


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "film",
        help="render a phantom video of a segmentation, to try slender overlay on",
        description="Render a laparoscopic video of a segmentation, with its calibration, eight point pairs "
        "and the true poses. An instrument passes by, and for a while a swab covers the view.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("segmentation", type=Path, metavar="SEGMENTATION", help="a label of a solid organ")
    add("-o", dest="target", type=Path, required=True, metavar="DIR", help="a folder for the four files")
    add("--frames", type=whole_number, default=300, metavar="N", help="at 25 a second (%(default)s)")
    add("--height", type=int, choices=[360, 720, 1080], default=720, help="of the frames (%(default)s)")
    add(
        "--seed",
        type=whole_number,
        default=0,
        metavar="N",
        help="of the path, texture and clicks (%(default)s)",
    )
    add("--overwrite", action="store_true", help="replace files that exist")


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.guidance.meshes.segmentation import read_segmentation
    from nnunetv2_slender.guidance.outputs import check_free
    from nnunetv2_slender.guidance.phantom.film import FILES, write_film
    from nnunetv2_slender.guidance.phantom.organ import Organ
    from nnunetv2_slender.guidance.phantom.scene import Scene

    if not 1 <= args.frames <= MOST_FRAMES:
        raise SlenderError(f"--frames must be from 1 to {MOST_FRAMES:,}.")
    if args.target.is_file():
        raise SlenderError(f"{args.target} is a file. Give -o a folder.")
    check_free([args.target / name for name in FILES], [args.segmentation], args.overwrite)
    organ = Organ(read_segmentation(args.segmentation))
    scene = Scene(organ, (args.height * 16 // 9, args.height), args.seed)
    write_film(scene, args.target, args.frames, args.seed, progress)
    print_text(f"Wrote {format_list(FILES)} to {args.target}")
