"""The CMR U-Net against `nnUNetTrainer`, through nnU-Net's commands, on its own plans and settings."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.datasets.writer import write_dataset
from nnunetv2_slender.devices import best_device
from nnunetv2_slender.workspace.checkpoints import FINAL, find_checkpoint_files
from nnunetv2_slender.workspace.nnunet_compat import load_checkpoint_file
from timing import header, row
from timing.commands import run, use_temporary_workspace, write_2d_images

TRAINERS = ("nnUNetTrainer", "nnUNetTrainerCMR")


def train(trainer: str, dataset: Path, configuration: str) -> float:
    """The seconds of the second epoch."""
    command = f"nnUNetv2_train {dataset.name} {configuration} 0 -tr {trainer}_Short -device {best_device()}"
    _, log = run(command, dataset.parents[1])

    # Under its real name, since nnU-Net finds its own trainer sooner than others.
    short = (
        directories.root(directories.RESULTS)
        / dataset.name
        / f"{trainer}_Short__nnUNetPlans__{configuration}"
    )
    [path] = find_checkpoint_files(short.rename(str(short).replace("_Short__", "__")) / "fold_0", FINAL)
    checkpoint = load_checkpoint_file(str(path)) | {"trainer_name": trainer, "optimizer_state": None}
    path.unlink()
    torch.save(checkpoint, path.with_suffix(".pth"))  # which every supported nnU-Net reads
    return float(re.findall(r"Epoch time: (\S+) s", log)[-1])


def predict(trainer: str, dataset: Path, configuration: str, cases: range) -> float:
    """The seconds of the whole command, on these of the test cases."""
    images = Path(tempfile.mkdtemp(dir=dataset.parents[1]))
    for image in sorted((dataset / "imagesTs").iterdir())[cases.start : cases.stop]:
        shutil.copy(image, images)
    model = f"-d {dataset.name} -c {configuration} -f 0 -tr {trainer} -device {best_device()}"
    return run(f"nnUNetv2_predict {model} -i {images.name} -o {images.name}_masks", images.parent)[0]


def compare(title: str, seconds: Callable[..., float], *arguments: object) -> None:
    stock, ours = (seconds(trainer, *arguments) for trainer in TRAINERS)
    row(title, f"{stock:.1f} s", f"{ours:.1f} s", f"{stock / ours:.2f}x")


def main() -> None:
    os.environ["nnUNet_extTrainer"] = str(Path(__file__).resolve().parents[1] / "trainers")
    header("Command", *(f"`{trainer}`" for trainer in TRAINERS), "Speed")
    with use_temporary_workspace() as folder:
        raw = directories.root(directories.RAW)
        write_2d_images(folder, 25, 512)
        held_out = " ".join(f"{number:04d}" for number in range(5, 25))
        run(f"slender convert pairs images labels --id 1 --name Pictures --test {held_out}", folder)
        volumes = [replace(kidney_phantom(seed), is_test=seed == 5) for seed in range(6)]
        large = kidney_phantom(6, size=96)
        volumes.append(replace(large, image=large.image.with_spacing((2, 2, 2)), is_test=True))
        write_dataset(raw / "Dataset002_Volumes", volumes, LABELS, ["CT"])
        for number, name, configuration, inputs in (
            (1, "Dataset001_Pictures", "2d", {"one image of 512x512": range(1), "twenty": range(20)}),
            (
                2,
                "Dataset002_Volumes",
                "3d_fullres",
                {"one volume of 64x64x64": range(1), "one of 96x96x96": range(1, 2)},
            ),
        ):
            run(f"nnUNetv2_plan_and_preprocess -d {number} -c {configuration} -np 1 -npfp 1", folder)
            compare(f"A training epoch, `{configuration}`", train, raw / name, configuration)
            for title, cases in inputs.items():
                compare(f"Predicting {title}", predict, raw / name, configuration, cases)
