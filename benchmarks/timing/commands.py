"""Generated data in temporary nnU-Net folders, and timing whole commands on it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.phantom import kidney_phantom
from nnunetv2_slender.programs import program


@contextmanager
def use_temporary_workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        os.environ.update({variable: str(Path(name, variable)) for variable in directories.VARIABLES})
        yield Path(name)


def run(command: str, folder: Path) -> tuple[float, str]:
    """Its seconds and its output."""
    name, *arguments = command.split()
    start = time.perf_counter()
    done = subprocess.run([program(name), *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command}\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout


def slender_with_peak(arguments: Sequence[object], folder: Path | None = None) -> tuple[float, int, str]:
    """Its seconds, its peak of memory in bytes, and its output. It needs Linux."""
    # The child reports its own peak. The figure that the system gives a parent starts from the parent's.
    code = "from nnunetv2_slender.cli import main; main(); print(open('/proc/self/status').read())"
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", code, *map(str, arguments)], cwd=folder, text=True
    )
    return time.perf_counter() - start, 1024 * int(output.split("VmHWM:")[1].split()[0]), output


def write_2d_images(folder: Path, count: int, edge: int) -> None:
    """Projections of phantoms, with their vessels as labels, in images/ and labels/."""
    phantoms = [kidney_phantom(seed) for seed in range(5)]
    for number in range(count):
        case = phantoms[number % 5]
        image = Image.fromarray(((case.image.pixels[..., 0].max(axis=1) - 900) // 3).astype(np.uint8))
        label = Image.fromarray(np.isin(case.label.pixels[..., 0], (1, 3)).any(axis=1).astype(np.uint8))
        for kind, picture in (("images", image), ("labels", label)):
            (folder / kind).mkdir(exist_ok=True)
            picture.resize((edge, edge)).rotate(number).save(folder / kind / f"{number:04d}.png")
