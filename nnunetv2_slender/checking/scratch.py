"""Running nnU-Net's planner in a temporary folder, so that checking changes nothing."""

import os
import subprocess
from pathlib import Path

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.datasets.writer import write_dataset
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.programs import program, usable_cores


def plan_in(scratch: Path, raw: Path, *options: str) -> Path:
    """Returns the dataset's folder of plans."""
    workers = str(min(4, max(1, usable_cores() // 2)))
    command = ["-d", directories.dataset_id(raw), "-npfp", workers, *options]
    variables = {
        directories.RAW: raw.parent,
        directories.PREPROCESSED: scratch,
        directories.RESULTS: scratch,
        "nnUNet_n_proc_DA": 1,
    }
    done = subprocess.run(
        [program("nnUNetv2_plan_and_preprocess"), *command],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise SlenderError(f"nnU-Net cannot plan {raw.name}: {last_line}")
    return scratch / raw.name


def phantoms_in(scratch: Path) -> Path:
    """Two small generated kidneys, preprocessed."""
    raw = scratch / "raw" / "Dataset001_Phantoms"
    write_dataset(raw, (kidney_phantom(seed, size=32) for seed in range(2)), LABELS, ["CT"])
    return plan_in(scratch, raw, "-c", "3d_fullres", "-np", "1")
