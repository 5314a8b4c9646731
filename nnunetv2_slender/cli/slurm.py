"""The options of `slender cv --slurm`."""

import argparse
import dataclasses
import re
from typing import TYPE_CHECKING, Any

from nnunetv2_slender.errors import SlenderError

if TYPE_CHECKING:
    from nnunetv2_slender.comparison.cv.slurm import Allocation


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Slurm, for each job").add_argument
    add("--slurm", action="store_true", help="submit the jobs instead of running them here")
    add("--partition", metavar="NAME")
    add("--account", metavar="NAME")
    add("--gpus", type=_at_least(0), metavar="N", help="0 trains on the CPU (1)")
    add("--cpus", type=_at_least(1), metavar="N", help="(12)")
    add("--memory", type=_memory, metavar="SIZE", help="such as 32G or 500M (64G)")
    add(
        "--time",
        dest="minutes",
        type=_minutes,
        metavar="TIME",
        help="as for sbatch; then it is requeued (24:00:00)",
    )


def read_allocation(args: argparse.Namespace) -> Allocation | None:
    from nnunetv2_slender.comparison.cv.slurm import Allocation

    names = [field.name for field in dataclasses.fields(Allocation)]
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if not args.slurm:
        if given:
            option = next(iter(given)).replace("minutes", "time")
            raise SlenderError(f"--{option} is for --slurm. Here, CUDA_VISIBLE_DEVICES chooses the GPUs.")
        return None
    if args.device == "cpu":
        given.setdefault("gpus", 0)
    allocation = Allocation(**given)
    if args.device not in (None, allocation.resources.device):
        raise SlenderError(f"-device {args.device} does not go with --gpus {allocation.gpus}.")
    return allocation


def _at_least(least: int) -> Any:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return number


def _memory(text: str) -> str:
    if not (found := re.fullmatch(r"(\d+) ?([MGT])I?B?|0", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with its unit, such as 32G or 500M")
    return "".join(found.groups("")) or "0"


def _minutes(text: str) -> int:
    """sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text) or not text.strip("0:-"):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time such as 90 (minutes), 12:00:00 or 2-0 (days)"
        )
    days, _, rest = text.rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60)
