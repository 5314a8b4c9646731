"""`slender plan`"""

import argparse
import dataclasses
from typing import Any

from nnunetv2_slender import directories
from nnunetv2_slender.cli.console import print_table
from nnunetv2_slender.cli.options import assignments


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="save training settings as a named plans file",
        description="Save settings as a plans file for nnUNetv2_train -p.",
    )
    parser.set_defaults(run=run)
    parser.add_argument("dataset", metavar="DATASET", help="its id or its full name")
    parser.add_argument("--name", required=True, metavar="PLANS", help="the name of the new plans")
    parser.add_argument(
        "--base", default="nnUNetPlans", metavar="PLANS", help="the plans to start from (%(default)s)"
    )
    parser.add_argument(
        "--preset", choices=["light"], help="a small network and a short recipe; other options change it"
    )

    add = parser.add_argument_group("schedule").add_argument
    add("--epochs", type=int, metavar="N", help="(1000)")
    add(
        "--iterations", type=int, metavar="N", help="training steps an epoch, with N/5 validation steps (250)"
    )
    add("--minutes", type=float, metavar="M", help="fit each fold's whole training into this time (none)")
    add("--optimizer", choices=["sgd", "adamw", "muon"], help="muon suits short runs (the trainer's own)")
    add("--learning-rate", type=float, metavar="RATE", help="at its highest (the trainer's own)")
    add("--warmup", type=float, metavar="SHARE", help="of all steps, in which it rises (the trainer's own)")
    add("--seed", type=int, metavar="N", help="fixes the first weights and every batch (none)")
    add(
        "--mirroring",
        choices=["on", "training", "off"],
        help="in training and prediction, in training only, or never (on)",
    )

    add = parser.add_argument_group("loss").add_argument
    add(
        "--class-weights",
        type=assignments,
        metavar="NAME=W,...",
        help="one for each foreground label (equal, or the paper's for kidneys)",
    )
    add("--ce-weight", type=float, metavar="ALPHA", help="the weight of cross-entropy (0.8)")
    add("--contour-weight", type=float, metavar="BETA", help="what the contour term's weight rises to (0.3)")
    add("--skeleton-weight", type=float, metavar="W", help="of the Skeleton Recall loss; its paper has 1 (0)")

    add = parser.add_argument_group("network and memory (as nnU-Net planned)").add_argument
    add(
        "--patch-size", type=int, nargs="+", metavar="N", help="Y X for 2D or Z Y X for 3D; the depth follows"
    )
    add("--batch-size", type=int, metavar="N", help="patches a step")
    add("--width", type=int, metavar="N", help="features in the first stage, doubled in each further one")
    add("--depth", type=int, metavar="N", help="the most stages to use, 3 or more")
    add("--norm", choices=["instance", "batch"], help="batch suits large batches of small patches")
    add("--checkpointing", choices=["auto", "on", "off"], help="of gradients: less memory, more time (auto)")

    add = parser.add_argument_group("resampling (these need the data to be preprocessed again)").add_argument
    add(
        "--spacing",
        type=float,
        nargs="+",
        metavar="N",
        help="Z Y X for 3D or Y X for 2D, in the dataset's unit and the axis order of nnU-Net's reader",
    )
    add(
        "--nearest-labels",
        action="store_true",
        help="resample labels by the nearest voxel, to keep thin ones whole",
    )


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.planning.plans import write_plans
    from nnunetv2_slender.planning.settings import Settings
    from nnunetv2_slender.planning.topology import Shape

    given = {name: value for name, value in vars(args).items() if value is not None}
    changes = {name: given[name] for name in Settings.model_fields if name in given}
    shape = Shape(**{field.name: given.get(field.name) for field in dataclasses.fields(Shape)})
    plans = write_plans(
        args.dataset, args.name, changes, shape, args.base, args.preset, args.spacing, args.nearest_labels
    )

    print(f"Wrote {plans.path}")
    rows = []
    for name, configuration in plans.configurations.items():
        widths = configuration["architecture"]["arch_kwargs"]["features_per_stage"]
        patch = " x ".join(map(str, configuration["patch_size"]))
        rows.append((name, patch, configuration["batch_size"], len(widths), f"{widths[0]} to {widths[-1]}"))
    print_table(("Configuration", "Patch", "Batch", "Stages", "Width"), rows)
    settings = plans.settings
    length = f"in {settings.minutes:g} minutes" if settings.minutes else f"of {settings.iterations} steps"
    print(f"Schedule: {settings.epochs} epochs {length}")
    print("Class weights:", ", ".join(f"{name} {weight:.3g}" for name, weight in plans.class_weights.items()))

    flat = "3d_fullres" not in plans.configurations or len(args.patch_size or args.spacing or ()) == 2
    dataset = plans.path.parent
    # slender convert, which records a unit, writes no splits for a single case or group.
    converted = "unit" in directories.read_json(dataset / "dataset.json")
    fold = "all" if converted and not (dataset / "splits_final.json").exists() else "0"
    name = "2d" if flat else "3d_fullres"
    print("Next:")
    if (
        name in plans.configurations
        and not (dataset / plans.configurations[name]["data_identifier"]).is_dir()
    ):
        print(f"  {directories.preprocess_plans_command(dataset, args.name, name)}")
    print(
        f"  nnUNetv2_train {directories.dataset_id(dataset)} {name} {fold} "
        f"-tr nnUNetTrainerCMR -p {args.name}"
    )
