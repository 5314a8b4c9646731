"""Finding, validating and archiving a fold's checkpoint files, without importing torch.

nnU-Net 2.9 writes safetensors files and also reads the `.pth` files of earlier versions, so a checkpoint is
identified by its name without the file extension.
"""

import itertools
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

#: In the order in which `nnUNetv2_train --c` prefers them.
FINAL, LATEST, BEST = CHECKPOINT_NAMES = ("checkpoint_final", "checkpoint_latest", "checkpoint_best")
SAFETENSORS, PTH = EXTENSIONS = (".safetensors", ".pth")

_ZIP_SIGNATURE = b"PK\x03\x04"
# Follows the two protocol bytes in a file from torch.save(..., _use_new_zipfile_serialization=False).
_TORCH_MAGIC_NUMBER = b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def find_checkpoint_files(fold_directory: Path, name: str) -> list[Path]:
    """Return the existing files of a checkpoint: in the format that `name` specifies, then in the other."""
    stem = name.removesuffix(SAFETENSORS).removesuffix(PTH)
    filenames = dict.fromkeys([name, *(stem + extension for extension in EXTENSIONS)])
    return [fold_directory / filename for filename in filenames if (fold_directory / filename).is_file()]


def find_checkpoint(fold_directory: Path, name: str) -> Path | None:
    """Return the file that nnU-Net loads for `name`, which may have either file extension or none."""
    return next(iter(find_checkpoint_files(fold_directory, name)), None)


def list_checkpoints(fold_directory: Path) -> list[Path]:
    """Return the fold's final, latest and best checkpoint files, in that order."""
    return [path for name in CHECKPOINT_NAMES for path in find_checkpoint_files(fold_directory, name)]


def list_trained_folds(run_directory: Path) -> list[str]:
    """Return the names of the fold directories that contain weights."""
    paths = (path for extension in EXTENSIONS for path in run_directory.glob(f"fold_*/[!.]*{extension}"))
    return sorted({path.parent.name for path in paths})


def is_corrupt(path: Path) -> bool:
    """Return whether a checkpoint file is incomplete. The content decides the format, not the extension.

    Raises:
        OSError: If the file cannot be read, which does not imply that it is corrupt.
    """
    with path.open("rb") as file:
        header = file.read(16)
        if header.startswith(_ZIP_SIGNATURE):
            return not zipfile.is_zipfile(file)
    if _TORCH_MAGIC_NUMBER in header:  # This format stores no length to verify.
        return False
    try:
        with safe_open(path, "numpy"):  # Verifies that the tensors end where the file ends.
            return False
    except SafetensorError:
        return True


def quarantine_corrupt_checkpoints(fold_directory: Path) -> list[Path]:
    """Rename corrupt checkpoints to `.damaged`, because nnU-Net resumes from any file that exists.

    Returns:
        The original paths of the renamed files.
    """
    corrupt_paths = [path for path in list_checkpoints(fold_directory) if is_corrupt(path)]
    for path in corrupt_paths:
        path.replace(path.with_suffix(".damaged"))
    return corrupt_paths


def archive_fold_files(fold_directory: Path, paths: Iterable[Path]) -> Path:
    """Move those of `paths` that exist into a new model directory, from which nnU-Net can predict.

    Returns:
        The new model directory, `earlier/FOLD.N` in the run directory.
    """
    run_directory, fold_name = fold_directory.parent, fold_directory.name
    candidates = (run_directory / "earlier" / f"{fold_name}.{index}" for index in itertools.count(1))
    archive_directory = next(candidate for candidate in candidates if not candidate.exists())
    (archive_directory / fold_name).mkdir(parents=True)
    for json_path in run_directory.glob("*.json"):
        shutil.copyfile(json_path, archive_directory / json_path.name)
    for path in paths:
        if path.exists():
            path.rename(archive_directory / fold_name / path.name)
    return archive_directory
