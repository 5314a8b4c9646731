"""`slender heatmap`"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_text
from nnunetv2_slender.errors import SlenderError, format_list

_MOST_CLASSES = 8


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "heatmap",
        help="draw what a model sees in one case",
        description="Draw each class's probability and Grad-CAM over the image, and for the CMR U-Net the "
        "weight that its attention gives each axis. All are of one fold.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "-i",
        dest="source",
        type=Path,
        required=True,
        metavar="IMAGE",
        help="one case, or a folder with --case",
    )
    add(
        "-o",
        dest="target",
        type=options.output_file,
        required=True,
        metavar="PNG",
        help="the picture to write",
    )
    options.add_model(parser)
    add("--case", metavar="NAME", help="which of a folder's cases")
    add("--label", nargs="+", metavar="NAME", help="the classes to draw (all)")
    add(
        "--layer",
        metavar="NAME",
        help="of Grad-CAM, such as encoder.stages.2 (the decoder's last stage but one)",
    )
    add(
        "--slice",
        type=int,
        metavar="Z",
        help="its index in the file, from 0 (default: the slice with the most voxels of each class)",
    )
    add("--overwrite", action="store_true", help="replace the picture if it exists")


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.prediction.inputs import Inputs
    from nnunetv2_slender.prediction.trained import Choice, Trained

    if args.target.suffix.lower() != ".png":
        raise SlenderError(f"{args.target} must end in .png.")
    if args.folds and len(args.folds) > 1:
        raise SlenderError("Heat maps are of one network. Give -f one fold.")
    trained = Trained.find(options.fill(Choice, args))
    trained = replace(trained, folds=trained.folds[:1])
    inputs, classes = Inputs(trained, args.source, args.spacing), trained.labelling.classes
    case = args.case or next(iter(inputs.cases))
    if case not in inputs.cases or (len(inputs.cases) > 1 and not args.case):
        raise SlenderError(f"Choose --case from: {format_list(inputs.cases)}.")
    if args.target.exists() and (not args.overwrite or any(map(args.target.samefile, inputs.cases[case]))):
        raise SlenderError(
            f"{args.target} exists. Choose another name, or add --overwrite unless it is the image."
        )
    names = list(dict.fromkeys(args.label or classes))
    if len(names) > _MOST_CLASSES or not set(names) <= classes.keys():
        raise SlenderError(f"Give --label up to {_MOST_CLASSES} of: {format_list(classes)}.")
    image = inputs.read(case)
    depth = image.size[0] if image.is_volume and min(image.size) > 1 else 1
    if not 0 <= (args.slice or 0) < depth:
        raise SlenderError(f"There is no slice {args.slice}. Choose from 0 to {depth - 1}.")

    from nnunetv2_slender.devices import chosen_device
    from nnunetv2_slender.drawing.heat import save_heat_maps
    from nnunetv2_slender.prediction.heatmaps import heat_maps
    from nnunetv2_slender.prediction.predictor import Predictor

    maps = heat_maps(Predictor(trained, chosen_device(args.device)), image, names, args.layer)
    save_heat_maps(maps, f"{case}: {trained.run.name}, fold {trained.folds[0]}", args.target, args.slice)
    print_text(f"Wrote {args.target}")
