"""Writing a fold's checkpoints atomically, and preserving the weights of its earlier trainings."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic

from nnunetv2_slender import directories
from nnunetv2_slender.workspace import checkpoints
from nnunetv2_slender.workspace.checkpoints import FINAL, LATEST
from nnunetv2_slender.workspace.nnunet_compat import safetensors_filename


class CheckpointManager:
    """Manages the checkpoint files in `fold_directory`. Under DDP, only global rank 0 may modify them."""

    def __init__(self, fold_directory: Path):
        self.fold_directory = fold_directory
        self._last_save_time = monotonic()

    def get_seconds_since_save(self) -> float:
        """Return the time since `checkpoint_latest` was written, or else since start-up."""
        return monotonic() - self._last_save_time

    def has_final_checkpoint(self) -> bool:
        return checkpoints.find_checkpoint(self.fold_directory, FINAL) is not None

    def save_atomically(self, filename: str, save: Callable[[str], None]) -> None:
        """Call nnU-Net's `save` on a temporary file, and rename that once it is flushed to disk.

        Under the temporary name, nnU-Net also keeps the optimizer state in the final checkpoint, so that a
        finished training can be extended without restarting its optimizer.
        """

        def write_file(temporary_filename: str) -> None:
            save(temporary_filename)
            Path(safetensors_filename(temporary_filename)).replace(temporary_filename)

        path = Path(safetensors_filename(filename))
        directories.write_atomically(path, write_file)
        _remove_other_format(path)
        if path.stem == LATEST:
            self._last_save_time = monotonic()

    def remove_partial_files(self) -> None:
        """Delete the temporary files of a process that was killed while saving."""
        for path in self.fold_directory.glob(".checkpoint_*.partial*"):
            path.unlink()

    def archive_training(self, current_log_path: Path) -> Path | None:
        """Before training from scratch, archive any earlier training, and return its new directory."""
        if not (checkpoint_paths := checkpoints.list_checkpoints(self.fold_directory)):
            return None
        logs = [path for path in self.fold_directory.glob("training_log_*.txt") if path != current_log_path]
        reports = [self.fold_directory / name for name in ("debug.json", "progress.png")]
        return self._archive([*checkpoint_paths, *logs, *reports])

    def archive_final_checkpoint(self) -> Path | None:
        """Before extending a finished training, archive its result, which a later `--c` would prefer."""
        if not (final_paths := checkpoints.find_checkpoint_files(self.fold_directory, FINAL)):
            return None
        latest_path = final_paths[0].with_stem(LATEST)
        directories.write_atomically(latest_path, partial(shutil.copyfile, final_paths[0]))
        _remove_other_format(latest_path)
        return self._archive(final_paths)

    def _archive(self, paths: list[Path]) -> Path:
        # The validation moves first, so that a crash leaves no validation without its weights.
        return checkpoints.archive_fold_files(
            self.fold_directory, [self.fold_directory / "validation", *paths]
        )


def _remove_other_format(path: Path) -> None:
    for outdated_path in checkpoints.find_checkpoint_files(path.parent, path.name)[1:]:
        outdated_path.unlink()
