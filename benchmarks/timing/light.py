"""Prediction with the preset light, against `nnUNetTrainer` on nnU-Net's own plans.

The weights are untrained, which changes no time.
"""

import contextlib
import io
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.datasets.writer import Case, write_dataset
from nnunetv2_slender.devices import best_device
from nnunetv2_slender.programs import program
from timing import header, row
from timing.commands import run, use_temporary_workspace

MODELS = (("nnUNetTrainer", "nnUNetPlans"), ("nnUNetTrainerCMR", "light"))


def pictures(count: int) -> list[Case]:
    """Of CHASE_DB1's size. The first is for planning."""
    pixels = np.random.default_rng(0).integers(1, 256, (960, 999, 3), np.uint8)
    label = Image((pixels[..., :1] > 240).astype(np.uint8))
    return [Case(f"picture_{n}", Image(pixels), label, is_test=n > 0) for n in range(1 + count)]


def volumes() -> list[Case]:
    """Of KiPA22's median size."""
    whole = kidney_phantom(0, size=198)
    image, label = (
        replace(each, pixels=each.pixels[:, 24:174, 24:174]) for each in (whole.image, whole.label)
    )
    return [Case(f"volume_{n}", image, label, is_test=n > 0) for n in range(2)]


def save_untrained(dataset: str, configuration: str, name: str, plans: str) -> None:
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    trainer = get_trainer_from_args(dataset, configuration, 0, name, plans, device=torch.device("cpu"))
    trainer.initialize()
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    directories.write_json(Path(trainer.output_folder_base, "plans.json"), trainer.plans_manager.plans)
    directories.write_json(Path(trainer.output_folder_base, "dataset.json"), trainer.dataset_json)


def predict(arguments: list[str]) -> tuple[float, float]:
    """The seconds of the whole command, and those between its lines that begin and end a case."""
    start, within = time.perf_counter(), []
    command, unbuffered = [program("nnUNetv2_predict"), *arguments], os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command, env=unbuffered, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        for line in process.stdout or ():
            if line.startswith(b"Predicting "):
                began = time.perf_counter()
            elif line.startswith(b"done with "):
                within.append(time.perf_counter() - began)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, float(np.mean(within))


def main() -> None:
    header("Input", "Timed", "`nnUNetTrainer`", "`nnUNetTrainerCMR`, light", "Speed")
    with use_temporary_workspace() as folder:
        for number, title, cases, labels, configuration, options in (
            (1, "Four 960x999 pictures", pictures(4), {"background": 0, "vessel": 1}, "2d", ""),
            # Mirrored, the stock model would take over ten minutes.
            (2, "One 198x150x150 volume, not mirrored", volumes(), LABELS, "3d_fullres", "--disable_tta"),
        ):
            raw = directories.root(directories.RAW) / f"Dataset00{number}_Generated"
            write_dataset(raw, cases, labels, None)
            run(f"nnUNetv2_plan_and_preprocess -d {number} -c {configuration} -np 1 -npfp 1", folder)
            run(f"slender plan {number} --name light --preset light", folder)
            seconds = []
            for trainer, plans in MODELS:
                with contextlib.redirect_stdout(io.StringIO()):
                    save_untrained(str(number), configuration, trainer, plans)
                model = (
                    f"-d {number} -c {configuration} -f 0 -tr {trainer} -p {plans} -device {best_device()}"
                )
                places = ["-i", str(raw / "imagesTs"), "-o", str(folder / plans / configuration)]
                seconds.append(predict([*model.split(), *options.split(), *places]))
            for part, stock, ours in zip(("The whole command", "A case within it"), *seconds, strict=True):
                row(title, part, f"{stock:.1f} s", f"{ours:.1f} s", f"{stock / ours:.1f}x")
