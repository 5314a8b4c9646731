"""`slender pick`"""

import argparse
from pathlib import Path
from typing import Any

from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_text
from nnunetv2_slender.cli.overlay import add_model_and_video, whole_number
from nnunetv2_slender.errors import SlenderError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "pick",
        help="make a page for clicking point pairs on a model and a video",
        description="Write a page that shows the model beside a frame of the video. Open it in a browser, "
        "click the same points on both, and save the pairs for slender overlay. It needs no network.",
    )
    parser.set_defaults(run=run)
    add_model_and_video(parser)
    add = parser.add_argument
    add(
        "-o",
        dest="target",
        type=options.output_file,
        default="pick.html",
        metavar="FILE",
        help="(%(default)s)",
    )
    add("--frame", type=whole_number, metavar="N", help="the frame to click on, counted from 0 (0)")
    add("--pairs", type=Path, metavar="FILE", help="earlier pairs, to check or change")
    add("--overwrite", action="store_true", help="replace the page if it exists")


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.guidance.meshes.files import read_model
    from nnunetv2_slender.guidance.meshes.resampling import for_drawing
    from nnunetv2_slender.guidance.outputs import check_free, staged
    from nnunetv2_slender.guidance.pairs import read_pairs
    from nnunetv2_slender.guidance.picking.page import as_html
    from nnunetv2_slender.guidance.video import Video

    if args.target.suffix.lower() not in (".html", ".htm"):
        raise SlenderError(
            f"-o names the page, not the pairs that it saves, so {args.target} must end in .html."
        )
    check_free([args.target], [], args.overwrite)
    earlier = read_pairs(args.pairs, args.frame) if args.pairs else None
    frame = earlier.frame if earlier else args.frame or 0
    picture = Video(args.video).frame(frame)
    page = as_html(for_drawing(read_model(args.meshes)), picture, frame, args.video.name, earlier)
    with staged(args.target) as [partial]:
        partial.write_bytes(page.encode(errors="replace"))
    print_text(f"Open this in a browser, click the pairs, and save them:\n{args.target.resolve().as_uri()}")
