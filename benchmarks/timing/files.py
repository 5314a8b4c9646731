"""The commands that take users' own files: convert, check, predict and heatmap.

The weights are untrained, which changes no time.
"""

import contextlib
import io
import os
import shutil
from pathlib import Path

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.phantom import LABELS
from nnunetv2_slender.datasets.writer import write_dataset
from nnunetv2_slender.devices import best_device
from timing import header, row
from timing.commands import run, slender_with_peak, use_temporary_workspace, write_2d_images
from timing.light import pictures, save_untrained, volumes

TRAINER = "nnUNetTrainerCMR"


def converting(folder: Path) -> None:
    header("`slender convert pairs`", "Time", "Peak memory")
    write_2d_images(folder, 20, 1000)
    originals, done = list(folder.glob("*/*.png")), 1
    for number, copies in enumerate((1, 10, 100), 11):
        for copy in range(done, done := copies):
            for path in originals:
                os.link(path, path.with_stem(f"{copy}x{path.stem}"))
        seconds, peak, _ = slender_with_peak(f"convert pairs images labels --id {number}".split(), folder)
        row(f"{20 * copies:,} images of 1000x1000", f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB")


def predicting(folder: Path) -> None:
    titles = ("`nnUNetv2_predict`", "With `-npp 0 -nps 0`", "`slender predict`", "Speed")
    header("Input", *titles, "`slender heatmap`", "`slender check`")
    for number, title, cases, labels, configuration in (
        (1, "One 960x999 picture", pictures(1), {"background": 0, "vessel": 1}, "2d"),
        (2, "Twenty", pictures(20), {"background": 0, "vessel": 1}, "2d"),
        (3, "One 198x150x150 volume", volumes(), LABELS, "3d_fullres"),
    ):
        raw = directories.root(directories.RAW) / f"Dataset00{number}_Generated"
        write_dataset(raw, cases, labels, None)
        run(f"nnUNetv2_plan_and_preprocess -d {number} -c {configuration} -np 1 -npfp 1", folder)
        run(f"slender plan {number} --name light --preset light", folder)
        with contextlib.redirect_stdout(io.StringIO()):
            save_untrained(str(number), configuration, TRAINER, "light")

        images = (raw / "imagesTs").relative_to(folder)
        common = f"-f 0 -tr {TRAINER} -p light -device {best_device()} -i {images} -o out"
        stock = f"nnUNetv2_predict -d {number} -c {configuration} {common}"
        seconds = []
        for command in (stock, f"{stock} -npp 0 -nps 0", f"slender predict {number} {common}"):
            seconds.append(run(command, folder)[0])
            shutil.rmtree(folder / "out")
        heatmap = f"slender heatmap {number} -i {images} --case {cases[-1].name} -o {number}.png"
        others = [f"{run(command, folder)[0]:.1f} s" for command in (heatmap, f"slender check {number}")]
        row(title, *(f"{each:.1f} s" for each in seconds), f"{seconds[0] / seconds[2]:.2f}x", *others)


def main() -> None:
    for table in (converting, predicting):
        with use_temporary_workspace() as folder:
            table(folder)
        print()
