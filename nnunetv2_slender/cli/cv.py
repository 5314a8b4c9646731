"""`slender cv`"""

import argparse
import shlex
import signal
import sys
import time
from typing import TYPE_CHECKING, Any

from nnunetv2_slender.cli import leaderboard, options, slurm
from nnunetv2_slender.errors import SlenderError

if TYPE_CHECKING:
    from nnunetv2_slender.comparison.cv.jobs import Job, Resources
    from nnunetv2_slender.comparison.cv.schedule import Schedule


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "cv",
        help="cross-validate several trainers, and rank them",
        description="Train every trainer on every fold, and end with the leaderboard. "
        "Give the same command again to go on after an interruption.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("dataset", metavar="DATASET", help="its id or its full name")
    add("configuration", metavar="CONFIGURATION", help="such as 2d or 3d_fullres")
    add(
        "-tr",
        dest="trainers",
        action="append",
        required=True,
        metavar="TRAINER",
        help="once for each trainer",
    )
    add("-p", dest="plans", default="nnUNetPlans", metavar="PLANS", help="(%(default)s)")
    add("-f", dest="folds", type=int, nargs="+", metavar="FOLD", help="only these folds (all)")
    add(
        "-device",
        choices=["cuda", "mps", "cpu"],
        help="with cuda, one job runs on each GPU (the best at hand)",
    )
    add("--test", action="store_true", help="also predict and rank the test images, with each fold ensemble")
    add(
        "--no-probabilities", dest="probabilities", action="store_false", help="saves disk, but gives no AUCs"
    )
    add("--dry-run", action="store_true", help="list the jobs, and change nothing")

    slurm.add_options(parser)
    leaderboard.add_ranking_options(parser)


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.comparison.cv.local import run_locally
    from nnunetv2_slender.comparison.cv.schedule import Request, make_schedule
    from nnunetv2_slender.comparison.cv.slurm import run_on_slurm
    from nnunetv2_slender.comparison.cv.tracker import Tracker

    allocation = slurm.read_allocation(args)
    schedule = make_schedule(options.fill(Request, args))
    _check_ranking(schedule, args)
    for remark in schedule.remarks:
        print(f"Note: {remark}", flush=True)
    jobs: list[Job] = []
    for job in schedule.jobs:
        if job.state() != "finished" or any(need in jobs for need in job.needs):
            jobs.append(job)
    if args.dry_run:
        _list(schedule, jobs, allocation.resources if allocation else _slots(args.device)[0])
        return

    print(f"Jobs: {len(jobs)} to run, {len(schedule.jobs) - len(jobs)} finished", flush=True)
    tracker = Tracker(jobs, lambda line: print(time.strftime("%H:%M:%S"), line, flush=True))
    if jobs:
        slots = [] if allocation else _slots(args.device)
        schedule.save_splits()
        # Like Ctrl-C, so that no training is left running unseen.
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        try:
            run_on_slurm(allocation, tracker) if allocation else run_locally(slots, tracker)
        finally:
            signal.signal(signal.SIGTERM, previous)

    problems = [
        f"{job.name} did not finish" + (f": {job.log}" if job.log.exists() else "") for job in tracker.failed
    ]
    try:
        if len(tracker.failed) < len(schedule.jobs):
            _rank(schedule, args, tracker.failed)
    except SlenderError as error:
        problems.append(str(error))
    if problems:
        raise SlenderError("\n".join(problems))


def _check_ranking(schedule: Schedule, args: argparse.Namespace) -> None:
    """Now, not when the jobs have run."""
    from nnunetv2_slender.comparison.leaderboard import Question, read_protocol
    from nnunetv2_slender.comparison.runs import find_run

    runs = list(dict.fromkeys([*(job.run for job in schedule.jobs), *schedule.dataset.runs()]))
    read_protocol(schedule.dataset, runs, options.fill(Question, args))
    if args.reference:
        find_run(runs, args.reference, {job.run for job in schedule.jobs})


def _rank(schedule: Schedule, args: argparse.Namespace, failed: list[Job]) -> None:
    from nnunetv2_slender.comparison.run_predictions import comparable_runs

    dataset, ours = schedule.dataset, {job.run for job in schedule.jobs}
    tested = any(job.needs and job not in failed for job in schedule.jobs)
    splits = [False, True] if tested and schedule.has_test_labels else [False]
    for test in splits:
        print()
        runs = comparable_runs(dataset, ours, test)
        board = leaderboard.show(dataset, runs, args, test, by_class=test == splits[-1], preferred=ours)
    if tested and not schedule.has_test_labels:
        print("Without labelsTs, the test predictions are not ranked. They are in each run's folder test.")
    leaderboard.export(board, args)


def _list(schedule: Schedule, unfinished: list[Job], resources: Resources) -> None:
    from nnunetv2_slender.comparison.cv.claims import holder

    for job in schedule.jobs:
        if job not in unfinished:
            print(f"# {job.name}: finished")
        elif running := holder(job):
            print(f"# {job.name}: running as {running}")
        else:
            print(f"# {job.name}: to {'resume' if job.state() == 'interrupted' else 'start'}")
            print(shlex.join(job.command(resources)))


def _slots(device: str | None) -> list[Resources]:
    from nnunetv2_slender.comparison.cv.local import local_slots

    if device == "cpu":  # spares importing torch
        return local_slots(device, gpus=0)
    from nnunetv2_slender.devices import best_device, cuda_gpus

    device = device or best_device()
    if device == "cuda" and not cuda_gpus():
        raise SlenderError("PyTorch finds no CUDA GPU. Give -device cpu, or --slurm on a login node.")
    return local_slots(device, cuda_gpus())
