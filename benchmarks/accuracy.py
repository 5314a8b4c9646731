"""Train with the preset light on real images, through the real commands, and rank the runs.

SLENDER_DATA=... python benchmarks/accuracy.py WORK_FOLDER [STUDY ...]

Each dataset gets a folder of its own there, with a report. If it is interrupted, the same command goes on.
The budgets are by the clock, so leave the machine alone.
"""

import argparse
import os
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.datasets.writer import write_dataset
from nnunetv2_slender.workspace.checkpoints import FINAL, find_checkpoint

SOURCES = {
    "chase": "chase {data}/CHASE_DB1",
    "stare": "stare {data}/STARE",
    "roads": "pairs {data}/roads/images {data}/roads/groundtruth --name Roads --threshold 127 --test "
    + " ".join(f"satImage_{number:03d}" for number in range(25, 31)),
    "vesselnn": "pairs {data}/vesselNN/images {data}/vesselNN/labels --name vesselNN"
    " --spacing 5 2 2 --unit um --group poon2015_BBB"
    " --test burgess2014_tgMouse santos2015_mixedSizelowContrastVessels",
}
# Without mirrored prediction, which the rivals would take minutes for.
SHORT = "--preset light --minutes 2 --mirroring training"
LIGHT = "-tr nnUNetTrainerCMR -p light -device cpu"
PREDICT = f"nnUNetv2_predict -d 1 -c 2d -f all {LIGHT} -npp 0 -nps 0"


class Bench:
    """One dataset, converted and preprocessed."""

    def __init__(self, work: Path, dataset: str):
        self.directory = work.resolve() / dataset
        self.configuration = "3d_fullres" if dataset in ("vesselnn", "phantom") else "2d"
        os.environ.update({variable: str(self.directory / variable) for variable in directories.VARIABLES})
        os.environ["nnUNet_def_n_proc"] = "1"
        if not directories.find_datasets("1", (directories.RAW,)):
            self.create(dataset)
        [self.raw] = directories.find_datasets("1", (directories.RAW,))
        self.results = self.directory / directories.RESULTS / self.raw.name
        if not self.results.exists():
            self.run(f"nnUNetv2_plan_and_preprocess -d 1 -c {self.configuration} -np 1 -npfp 1")

    def create(self, dataset: str) -> None:
        if dataset == "phantom":
            # The test seeds lie apart from those that the preset was chosen on.
            cases = (replace(kidney_phantom(n), is_test=n >= 100) for n in (*range(10), *range(100, 106)))
            write_dataset(directories.root(directories.RAW) / "Dataset001_Phantoms", cases, LABELS, ["CT"])
        else:
            self.run(f"slender convert {SOURCES[dataset]} --id 1")

    def run(self, command: str, **paths: Path) -> None:
        """Paths are filled in after splitting the command, so they may hold spaces."""
        print(f"$ {command}", flush=True)
        places = {"data": os.environ["SLENDER_DATA"], **vars(self), **paths}
        if status := subprocess.call([word.format(**places) for word in command.split()]):
            raise SystemExit(status)

    def model(self, trainer: str, plans: str) -> Path:
        return self.results / f"nnUNetTrainer{trainer}__{plans}__{self.configuration}"

    def compare(self, plans: str, options: str, *trainers: str) -> None:
        """On fold 0, which leaves cases to learn the postprocessing from."""
        self.run(f"slender plan 1 --name {plans} {SHORT} {options}")
        runs = " ".join(f"-tr nnUNetTrainer{trainer}" for trainer in trainers)
        self.run(f"slender cv 1 {self.configuration} {runs} -p {plans} -f 0 --test -device cpu")

    def rank(self) -> None:
        self.run("slender leaderboard 1 --test --html {directory}/report.html --json {directory}/test.json")


def headline(work: Path, dataset: str, minutes: int) -> None:
    """All training images, and the preset as it is."""
    bench = Bench(work, dataset)
    model = bench.model("CMR", "light")
    bench.run(f"slender plan 1 --name light --preset light --minutes {minutes} --seed 0")
    if not find_checkpoint(model / "fold_all", FINAL):
        bench.run(f"nnUNetv2_train 1 2d all {LIGHT} --c")
    bench.run(f"{PREDICT} -i {{raw}}/imagesTs -o {{model}}/test --save_probabilities", model=model)
    bench.rank()


def against_the_baseline(work: Path, dataset: str) -> None:
    bench = Bench(work, dataset)
    bench.compare("seed0", "--seed 0", "CMR", "Baseline")
    bench.rank()


def equal_minutes(work: Path) -> None:
    bench = Bench(work, "chase")
    bench.compare("seed0", "--seed 0", "CMR", "CMR_NoCL", "Baseline", "BoT", "MedNeXt")
    for seed in (1, 2):
        bench.compare(f"seed{seed}", f"--seed {seed}", "CMR", "CMR_NoCL")
    bench.compare("skeleton", "--seed 0 --skeleton-weight 0.5", "CMR")
    bench.rank()


def pieces(work: Path) -> None:
    """Postprocessing is learnt on the validation images, and scored on the test images."""
    bench = Bench(work, "chase")
    bench.compare("seed0", "--seed 0", "CMR", "Baseline")
    for trainer in ("CMR", "Baseline"):
        model = bench.model(trainer, "seed0")
        if not (model / "mended").exists():
            options = f"-tr nnUNetTrainer{trainer} -p seed0"
            bench.run(
                f"slender postprocess 1 2d {options} -i {{model}}/test -o {{model}}/mended", model=model
            )
        for masks in (model / "test", model / "mended"):
            bench.run("slender evaluate {masks} {raw}/labelsTs --fov {raw}/fovTs", masks=masks)


def picture(work: Path) -> None:
    """The README's, by the model of the study chase. The photograph is scaled to CHASE_DB1's size."""
    bench, photograph = Bench(work, "chase"), Image.fromarray(data.retina()).resize((940, 940))
    (folder := bench.directory / "retina").mkdir(exist_ok=True)
    photograph.save(folder / "retina_0000.png")
    bench.run(f"{PREDICT} -i {{directory}}/retina -o {{directory}}/retina/masks")
    mask = Image.open(folder / "masks" / "retina.png").point(lambda label: 255 * label).convert("RGB")
    Image.fromarray(np.hstack([photograph, mask])).resize((1200, 600)).save(
        bench.directory / "retina.jpg", quality=88
    )


STUDIES = {
    "chase": partial(headline, dataset="chase", minutes=30),
    "picture": picture,
    "stare": partial(headline, dataset="stare", minutes=30),
    "equal-minutes": equal_minutes,
    "pieces": pieces,
    **{name: partial(against_the_baseline, dataset=name) for name in ("roads", "vesselnn", "phantom")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"of {', '.join(STUDIES)} (all)")
    args = parser.parse_args()
    if unknown := set(args.studies) - STUDIES.keys():
        parser.error(f"there is no study {unknown.pop()}")
    for name in args.studies or STUDIES:
        STUDIES[name](args.work)


if __name__ == "__main__":
    main()
