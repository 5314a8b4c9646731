"""`slender overlay`"""

import argparse
import time
from pathlib import Path
from typing import Any

from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_text, progress
from nnunetv2_slender.errors import format_list


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "overlay",
        help="lay a model over a video, and follow it",
        description="Register a model to a video by point pairs, track it, and write the overlay and each "
        "frame's pose. Where tracking is lost, no model is drawn. For research, not for clinical use.",
    )
    parser.set_defaults(run=run)
    add_model_and_video(parser)
    add = parser.add_argument
    add("--camera", type=Path, required=True, metavar="FILE", help="OpenCV's calibration: YAML, XML or JSON")
    add(
        "--pairs",
        type=Path,
        required=True,
        metavar="FILE",
        help="four or more rows of x,y,z,u,v: see slender pick",
    )
    add("--frame", type=whole_number, metavar="N", help="the pairs' frame, if their file states none (0)")
    add("-o", dest="target", type=options.output_file, required=True, metavar="FILE", help="an .mp4 or .avi")
    add(
        "--poses",
        type=options.output_file,
        metavar="FILE",
        help="the table of poses (the video's name + _poses.csv)",
    )
    add(
        "--max-error",
        type=options.not_negative,
        metavar="D",
        help="the largest uncertainty at which the model is drawn, in its unit (a twentieth of its size)",
    )
    add("--overwrite", action="store_true", help="replace files that exist")


def add_model_and_video(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "meshes", type=Path, nargs="+", metavar="MESH", help="GLB, STL or PLY: see slender mesh"
    )
    parser.add_argument("video", type=Path, metavar="VIDEO")


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.guidance.outputs import check_free
    from nnunetv2_slender.guidance.overlay import Overlay
    from nnunetv2_slender.guidance.pairs import read_pairs
    from nnunetv2_slender.guidance.video import codec_of

    codec_of(args.target)
    poses = args.poses or args.target.with_name(f"{args.target.stem}_poses.csv")
    check_free([args.target, poses], [*args.meshes, args.video, args.camera, args.pairs], args.overwrite)
    overlay = Overlay(
        args.meshes, args.video, args.camera, read_pairs(args.pairs, args.frame), args.max_error
    )
    first, stated = overlay.first, overlay.video.stated_length
    print_text(
        f"Registered frame {overlay.start} by {first.points} pairs, which fit to {first.error:.1f} px. "
        f"That fixes the model to about {first.uncertainty:.2g} {overlay.model.unit}."
    )
    for note in overlay.notes:
        print_text(f"Note: {note}")

    start = time.perf_counter()
    summary = overlay.write(args.target, poses, progress(range(min(stated, 10**6)), "Tracking"))
    rate = summary.frames / (time.perf_counter() - start)
    print_text(f"Tracked {summary.tracked} of {summary.frames} frames, at {rate:.0f} a second.")
    if summary.losses:
        stretches = (" to ".join(map(str, sorted(set(ends)))) for ends in summary.losses)
        print_text(f"Tracking was lost, and no model is drawn, in frames {format_list(stretches, 10)}.")
    if summary.frames < stated:
        print_text(f"Note: {args.video} states {stated} frames, so it may be damaged or cut short.")
    print_text(f"Wrote {args.target} and {poses}")
