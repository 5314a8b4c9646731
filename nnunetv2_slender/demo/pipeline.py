"""The demo's steps. Each is the command that users run on their own data."""

import os
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.datasets.reading import read_image
from nnunetv2_slender.datasets.writer import write_dataset
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.programs import program

DATASET = "Dataset001_KidneyPhantom"
TRAINING_CASES, TEST_CASES = 10, 6  # With fewer than six, no test could tell two trainers apart.
_SETTINGS = (
    "--epochs 8 --iterations 50 --optimizer adamw --learning-rate 0.01 --seed 0 --mirroring training"
    " --patch-size 32 32 32 --batch-size 2 --width 8 --depth 3"
)


@dataclass(frozen=True)
class Demo:
    """Everything is written under `folder`, and the user's own nnU-Net folders are not touched."""

    directory: Path

    @property
    def dataset(self) -> Path:
        return self.directory / directories.RAW / DATASET

    @property
    def predictions(self) -> Path:
        return self.directory / directories.RESULTS / DATASET / "nnUNetTrainerCMR__demo__3d_fullres" / "test"

    @property
    def report(self) -> Path:
        return self.directory / "report.html"

    @property
    def log(self) -> Path:
        return self.directory / "demo.log"

    @property
    def picture(self) -> Path:
        return self.directory / "demo.png"

    def generate(self) -> None:
        """Write the phantoms, unless an earlier demo did."""
        if self.dataset.exists():
            return
        for name in (*directories.VARIABLES, self.report.name, self.log.name, self.picture.name):
            used = self.directory / name
            if used.is_file() or any(used.glob("[!.]*")):
                raise SlenderError(f"{used} is not the demo's. Choose another --dir.")
        seeds = range(TRAINING_CASES + TEST_CASES)
        cases = (replace(kidney_phantom(seed), is_test=seed >= TRAINING_CASES) for seed in seeds)
        write_dataset(self.dataset, cases, LABELS, ["CT"])

    def commands(self) -> list[list[str]]:
        """To be run in `folder`. An interrupted demo goes on from its last checkpoint."""
        lines = [
            "nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres -np 1 -npfp 1",
            f"slender plan 1 --name demo {_SETTINGS}",
            "slender cv 1 3d_fullres -tr nnUNetTrainerCMR -tr nnUNetTrainerBaseline -p demo -f 0 --test"
            f" --html {self.report.name}",
        ]
        is_planned = (self.directory / directories.PREPROCESSED / DATASET / "demo.json").exists()
        return [line.split() for line in (lines[-1:] if is_planned else lines)]

    def run(self, command: list[str], on_line: Callable[[str], None]) -> None:
        """Run a command, with its output going to the log and to `on_line`."""
        with (
            self.log.open("a", encoding="utf-8", buffering=1) as log,
            subprocess.Popen(
                [program(command[0]), *command[1:]],
                cwd=self.directory,
                env=self._environment(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as process,
        ):
            print(f"$ {shlex.join(command)}", file=log)
            last = ""
            for line in process.stdout or ():
                log.write(line)
                last = line.strip() or last
                on_line(line)
        if process.returncode:
            raise SlenderError(f"{command[0]} failed: {last}\nIts whole output is in {self.log}")

    def _environment(self) -> dict[str, str]:
        return {
            **os.environ,
            # The model is too small for compiling, or for many workers, to pay back their start.
            "nnUNet_compile": "false",
            "nnUNet_def_n_proc": "1",
            "nnUNet_n_proc_DA": "2",
            **{variable: str(self.directory.resolve() / variable) for variable in directories.VARIABLES},
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
        }

    def first_test_case(self) -> list[np.ndarray]:
        """Its image, its label and the CMR U-Net's prediction."""
        label = min((self.dataset / "labelsTs").glob("kidney_*.nii.gz"))
        image = self.dataset / "imagesTs" / label.name.replace(".nii", "_0000.nii")
        return [read_image(path).pixels[..., 0] for path in (image, label, self.predictions / label.name)]
