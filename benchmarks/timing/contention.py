"""Steps per minute when several trainings share the CPU's cores."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from timing import header, row
from timing.commands import run, use_temporary_workspace, write_2d_images


def count_steps(directory: Path, fold: int) -> int:
    command = f"nnUNetv2_train 1 2d {fold} -tr nnUNetTrainerCMR -p light -device cpu --disable_checkpointing"
    return sum(map(int, re.findall(r"Steps: (\d+)", run(command, directory)[1])))


def main() -> None:
    header("Concurrent trainings", "Steps of each in two minutes", "All steps, relative to one training")
    with use_temporary_workspace() as directory:
        write_2d_images(directory, 10, 512)
        run("slender convert pairs images labels --id 1", directory)
        run("nnUNetv2_plan_and_preprocess -d 1 -c 2d -np 1 -npfp 1", directory)
        run("slender plan 1 --name light --preset light --minutes 2 --mirroring training", directory)
        totals = []
        for training_count in (1, 2, 3):
            with ThreadPoolExecutor(training_count) as pool:
                step_counts = list(pool.map(partial(count_steps, directory), range(training_count)))
            totals.append(sum(step_counts))
            row(training_count, ", ".join(map(str, step_counts)), f"{totals[-1] / totals[0]:.2f}x")
