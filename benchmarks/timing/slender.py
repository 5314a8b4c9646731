"""Each `slender` command on a usual dataset, and on ten times as many images."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from nnunetv2_slender import directories
from timing import header, row
from timing.commands import run, use_temporary_workspace, write_2d_images

COUNTS = (20, 200)
DATASET = "Dataset001_Pairs"


def write_run(folder: Path, trainer: str, shift: int) -> None:
    """As if five folds had been validated, with masks that are a little off and have false specks."""
    splits = directories.read_json(directories.root(directories.RAW) / DATASET / "splits_final.json")
    for fold, split in enumerate(splits):
        model = directories.root(directories.RESULTS) / DATASET / f"{trainer}__nnUNetPlans__2d"
        (validation := model / f"fold_{fold}" / "validation").mkdir(parents=True)
        directories.write_json(validation / "summary.json", {})
        for case in split["val"]:
            with Image.open(folder / "labels" / f"{case}.png") as label:
                mask = np.array(label.rotate(0, translate=(shift, 0)))
            mask[::170, ::170] = 1
            Image.fromarray(mask).save(validation / f"{case}.png")
        shutil.copytree(validation, folder / trainer, dirs_exist_ok=True)


def measure(count: int) -> dict[str, float]:
    times = {}
    with use_temporary_workspace() as folder:

        def timed(title: str, command: str) -> None:
            times[title], _ = run(f"slender {command}", folder)

        write_2d_images(folder, count, 1000)
        timed("`--help`", "--help")
        timed("`convert pairs`", "convert pairs images labels --id 1")
        run("nnUNetv2_plan_and_preprocess -d 1 -c 2d -np 2 -npfp 2", folder)
        timed("`plan`", "plan 1 --name quick --patch-size 128 128")
        timed("`cv --dry-run`", "cv 1 2d -tr nnUNetTrainerCMR -tr nnUNetTrainerBoT -p quick --dry-run")
        write_run(folder, "nnUNetTrainerCMR", 1)
        write_run(folder, "nnUNetTrainerBaseline", 2)
        timed("`evaluate`", "evaluate nnUNetTrainerCMR labels")
        timed("`leaderboard`, two runs", "leaderboard 1")
        timed("`leaderboard` again", "leaderboard 1")
        timed("`leaderboard --html`", "leaderboard 1 --html report.html")
        timed("`postprocess`, learning", "postprocess 1 2d -tr nnUNetTrainerCMR")
        timed("`postprocess -i`", "postprocess 1 2d -tr nnUNetTrainerCMR -i nnUNetTrainerCMR -o mended")
    return times


def main() -> None:
    header("`slender`", *(f"{count} images of 1000x1000" for count in COUNTS))
    columns = [measure(count) for count in COUNTS]
    for title in columns[0]:
        row(title, *(f"{column[title]:.1f} s" for column in columns))
