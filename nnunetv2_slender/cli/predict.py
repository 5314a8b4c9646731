"""`slender predict`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_text, progress
from nnunetv2_slender.errors import SlenderError, format_list

if TYPE_CHECKING:
    from nnunetv2_slender.postprocessing.learning import Step
    from nnunetv2_slender.prediction.outputs import Outputs
    from nnunetv2_slender.prediction.trained import Trained


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "predict",
        help="segment a folder of images as they are",
        description="Segment images of any format that slender convert reads, with nnU-Net's predictor. "
        "It writes masks and overlays under the images' names.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "-i",
        dest="source",
        type=Path,
        required=True,
        metavar="IMAGES",
        help="a folder, an archive, or one case",
    )
    add("-o", dest="target", type=Path, required=True, metavar="DIR", help="a folder for the masks")
    options.add_model(parser)
    add(
        "--no-mirroring",
        action="store_true",
        help="one pass instead of 4 (2D) or 8 (3D), a little less exact",
    )
    add("--no-postprocessing", action="store_true", help="leave out what slender postprocess has learnt")
    add("--probabilities", action="store_true", help="also save them, for the AUCs of slender evaluate")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--continue", dest="go_on", action="store_true", help="skip the cases that have a mask")
    add("--overwrite", action="store_true", help="replace their masks")


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.datasets.archives import is_archive, unpacking

    if not is_archive(args.source):
        return _predict(args.source, args)
    with unpacking(args.target.absolute().parent) as unpacker:
        return _predict(unpacker.folder_of(args.source), args)


def _predict(source: Path, args: argparse.Namespace) -> None:
    from nnunetv2_slender.prediction.inputs import Inputs
    from nnunetv2_slender.prediction.outputs import Outputs
    from nnunetv2_slender.prediction.trained import Choice, Trained

    trained = Trained.find(options.fill(Choice, args))
    inputs = Inputs(trained, source, args.spacing)
    outputs = Outputs(args.target, inputs)
    if not (cases := _cases_to_do(outputs, args)):
        print_text(f"Every case has its mask in {args.target} already.")
        return
    if inputs.skipped:
        print_text(
            f"Skipping what is not an image we read: {format_list((p.name for p in inputs.skipped), 8)}"
        )
    print_text(
        f"Model: {trained.run.name}, fold{'s' * (len(trained.folds) > 1)} {format_list(trained.folds)}"
    )
    steps = [] if args.no_postprocessing else _steps(trained)

    from nnunetv2_slender.devices import chosen_device
    from nnunetv2_slender.prediction.folder import FolderPrediction
    from nnunetv2_slender.prediction.predictor import Predictor

    print_text(f"Device: {(device := chosen_device(args.device))}")
    predictor = Predictor(trained, device, not args.no_mirroring)
    prediction = FolderPrediction(predictor, outputs, steps, args.probabilities)
    failures = prediction.run(cases, progress)
    if done := len(cases) - len(failures):
        print_text(f"Wrote {done} mask(s) to {args.target}, and their overlays to {outputs.overlays}")
    if failures:
        lines = [f"{case}: {reason}" for case, reason in list(failures.items())[:10]]
        remedy = ["Mend them, and run this again with --continue."] * bool(done)
        raise SlenderError(
            "\n".join([f"{len(failures)} of {len(cases)} cases have no new mask.", *lines, *remedy])
        )


def _cases_to_do(outputs: Outputs, args: argparse.Namespace) -> list[str]:
    cases = outputs.inputs.cases
    taken = [] if args.overwrite else outputs.taken(cases)
    if taken and not args.go_on:
        raise SlenderError(
            f"{args.target} already holds masks of {format_list(taken, 5)}. "
            "Give -o a new folder, or add --continue or --overwrite."
        )
    return sorted(cases.keys() - taken)


def _steps(trained: Trained) -> list[Step]:
    from nnunetv2_slender.postprocessing import stored

    found = stored.stored(trained.run)
    if found is None:
        is_outdated = (trained.run.directory / stored.NAME).exists()
        why = "the model has been trained since it was learnt" if is_outdated else "none is stored"
        print_text(f"Postprocessing: {why}. slender postprocess learns it.")
        return []
    found.check_labels(trained.labelling)
    print_text(f"Postprocessing: {'; '.join(f'{s.label}: {s}' for s in found.steps) or 'no step helps'}")
    return found.steps
