"""`slender check`"""

import argparse
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunetv2_slender import directories
from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_table, print_text, progress
from nnunetv2_slender.errors import SlenderError

if TYPE_CHECKING:
    from nnunetv2_slender.checking.raw import RawDataset
    from nnunetv2_slender.checking.resampling import RoundTrip
    from nnunetv2_slender.checking.step import Step
    from nnunetv2_slender.checking.survey import Planned, Survey


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="check the install, a dataset, or one step of a trainer",
        description="Alone, check the install. With a dataset, report how thin its classes are and what "
        "resampling does to them, and save a contact sheet. With -tr, time a real step of training instead.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("dataset", nargs="?", metavar="DATASET", help="its id or its full name")
    add("configuration", nargs="?", metavar="CONFIGURATION", help="(3d_fullres, or 2d for pictures)")
    add("-p", dest="plans", default="nnUNetPlans", metavar="PLANS", help="(%(default)s)")
    add("-tr", dest="trainers", action="append", metavar="TRAINER", help="a trainer to try; may be repeated")
    options.add_device(parser)
    add("--cases", type=int, default=12, metavar="N", help="how many cases to look at (%(default)s)")
    add("--sheet", type=options.output_file, metavar="PNG", help="the contact sheet (DATASET_check.png)")
    add("--overwrite", action="store_true", help="replace the file that --sheet names")


def run(args: argparse.Namespace) -> None:
    if args.trainers:
        _check_trainers(args)
    elif args.dataset:
        _check_dataset(args)
    else:
        _check_install()


def _check_install() -> None:
    from nnunetv2_slender.checking.install import findings

    found = list(findings())
    print_table(("Part", "Found"), [(finding.subject, finding.found) for finding in found])
    if problems := [finding.problem for finding in found if finding.problem]:
        raise SlenderError("\n".join(problems))
    print_text("All is in place.")


def _check_trainers(args: argparse.Namespace) -> None:
    from nnunetv2_slender.checking.scratch import phantoms_in
    from nnunetv2_slender.checking.step import Trial, try_step
    from nnunetv2_slender.comparison.cv.trainers import known_trainers, trainer_remark
    from nnunetv2_slender.planning.plans import choose_configuration, read_plans

    with tempfile.TemporaryDirectory() as scratch:
        if not args.dataset:
            print_text(
                "Without a dataset this is a step on small phantoms. Name yours for figures that count."
            )
        folder = (
            directories.preprocessed_dataset(args.dataset) if args.dataset else phantoms_in(Path(scratch))
        )
        plans = read_plans(folder, args.plans, "-p")
        name, configuration = choose_configuration(plans, args.configuration)
        if configuration.get("previous_stage"):
            raise SlenderError(
                f"{name} trains on its first stage's predictions. Try 3d_fullres, which is as large."
            )
        patch = " x ".join(map(str, configuration["patch_size"]))
        print_text(f"{folder.name}, {args.plans}, {name}: {configuration['batch_size']} patches of {patch}\n")
        rows, failures, known = [], [], known_trainers()
        for trainer in progress(args.trainers, "Taking a step"):
            try:
                rows.append(
                    (trainer, *_figures(try_step(Trial(folder, name, trainer, args.plans, args.device))))
                )
            except SlenderError as error:
                failures.append(
                    f"{trainer}: {error if trainer in known else trainer_remark(trainer, known, plans)}"
                )
    if rows:
        print_table(("Trainer", "Device", "Step", "Loading", "Peak memory", "One fold"), rows)
        print_text("A fold's time is that of its steps alone. Loading is one worker's time for a batch.")
    if failures:
        raise SlenderError("\n".join(failures))


def _figures(step: Step) -> list[str]:
    memory = f"{step.host_bytes / 1e9:.1f} GB"
    if step.gpu_bytes is not None:
        memory = f"{step.gpu_bytes / 1e9:.1f} GB on the GPU, {memory} on the host"
    memory += ", checkpointed" * step.is_checkpointed
    return [
        step.device,
        *map(_duration, (step.seconds, step.loading_seconds)),
        memory,
        _duration(step.fold_seconds),
    ]


def _duration(seconds: float) -> str:
    units = {"days": 86400, "h": 3600, "min": 60}
    name = next((name for name, length in units.items() if seconds >= 2 * length), "s")
    return f"{seconds / units.get(name, 1):.3g} {name}"


def _check_dataset(args: argparse.Namespace) -> None:
    from nnunetv2_slender.checking.raw import RawDataset
    from nnunetv2_slender.checking.survey import Planned, Survey

    if args.cases < 1:
        raise SlenderError("--cases must be 1 or more.")
    if args.sheet and args.sheet.exists() and not args.overwrite:
        raise SlenderError(f"{args.sheet} exists. Choose another name, or add --overwrite.")
    raw = RawDataset.find(args.dataset)
    planned = Planned.of(raw, args.plans, args.configuration)
    survey = Survey.of(raw, planned, args.cases, progress)
    survey.sheet.save(sheet := args.sheet or Path(f"{raw.directory.name}_check.png"))
    print_text(f"{raw.directory.name} has {len(raw.cases)} training cases, each {survey.kind}.")
    print_text(
        f"These figures are of {len(survey.cases)}{', in a block around each class' * survey.is_cut}.\n"
    )
    _print_thinness(raw, survey)
    if planned and (survey.is_volume or planned.configuration["spacing"] != [1, 1]):
        _print_resampling(raw, planned, survey)
    else:
        print_text("nnU-Net does not resample pictures, so every label pixel is kept.\n")
    print_text(f"Look at the images with their labels in {sheet}")


def _print_thinness(raw: RawDataset, survey: Survey) -> None:
    from nnunetv2_slender.checking.thinness import thinness

    cell, unit = "voxels" if survey.is_volume else "px", raw.description.unit
    rows = []
    for name, own in thinness(survey.blocks, raw.labelling).items():
        length = f", {own.median_length:.3g} {unit}" * (survey.has_spacing and unit != "px")
        figures = (f"{own.median_voxels:.1f} {cell}{length}", f"{own.thin_share:.0%}")
        rows.append((name, own.cases, *(("", "") if math.isnan(own.thin_share) else figures)))
    print_table(("Class", "Cases", "Median width", f"Up to 2 {cell} wide"), rows)


def _print_resampling(raw: RawDataset, planned: Planned, survey: Survey) -> None:
    from nnunetv2_slender.checking.resampling import Resampling

    resampling = Resampling(planned.configuration, planned.plans["transpose_forward"], raw.labelling)
    base = planned.plans["plans_name"]
    spacing = " x ".join("original" if n is None else f"{n:.4g}" for n in resampling.spacing)
    trips = resampling.round_trips(survey.blocks)
    print_text(
        f"{planned.name} in {base} {'has' if planned.is_stored else 'will have'} the spacing {spacing}."
    )
    if not trips:
        print_text("That resamples none of these cases, so every label voxel is kept.\n")
        return
    _print_trips(trips)
    if not any(trip.hurts for trip in trips.values()) or None in resampling.spacing:
        return
    if planned.configuration.get("next_stage"):
        print_text("The cascade's first stage is coarse on purpose. Check 3d_fullres.\n")
        return
    spacings = planned.spacings if planned.has_same_reader else [block.spacing for block in survey.blocks]
    if (suggestion := resampling.suggest_spacing(survey.blocks, spacings)) is None:
        print_text(
            "No spacing that is affordable spares them. Train cases of very different spacing apart.\n"
        )
        return
    print_text(f"These plans spare them, with {suggestion.growth:.2g} times the voxels:")
    number, name = directories.dataset_id(raw.directory), f"{base}-fine".removeprefix("nnUNetPlans-")
    commands = [
        *[f"nnUNetv2_plan_and_preprocess -d {number} --no_pp"] * (not planned.is_stored),
        f"slender plan {number} --name {name}{f' --base {base}' * (name != 'fine')} "
        f"--spacing {' '.join(f'{n:g}' for n in suggestion.spacing)} --nearest-labels",
        directories.preprocess_plans_command(raw.directory, name, planned.name),
    ]
    print_text("".join(f"  {command}\n" for command in commands))
    if suggestion.trips:
        _print_trips(suggestion.trips)


def _print_trips(trips: Mapping[str, RoundTrip]) -> None:
    rows = [
        (
            name,
            trip.cases,
            f"{trip.dice:.3f}",
            f"{trip.cldice:.3f}",
            f"{trip.pieces} > {trip.pieces_there} > {trip.pieces_back}",
            "damaged" if trip.hurts else "kept",
        )
        for name, trip in trips.items()
    ]
    print_table(
        ("Class", "Cases resampled", "Round-trip Dice", "clDice", "Pieces: own > trained on > back", ""), rows
    )
