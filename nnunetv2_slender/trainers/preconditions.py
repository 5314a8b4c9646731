"""Rejecting a training before it starts, if it would crash or silently produce a wrong model."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_slender import directories
from nnunetv2_slender.errors import CommandError, SlenderError, format_list
from nnunetv2_slender.planning.settings import stored_settings
from nnunetv2_slender.planning.tiling import size_multiples, tiling_of, without_tile
from nnunetv2_slender.planning.topology import MIN_STAGES
from nnunetv2_slender.workspace import checkpoints
from nnunetv2_slender.workspace.nnunet_compat import load_checkpoint_file


@contextmanager
def exit_on_error(plans_name: str, action: str = "train with") -> Iterator[None]:
    """Convert an error that the user can fix into a message, which nnU-Net's commands print on exit."""
    try:
        yield
    except (SlenderError, ImportError) as error:
        raise CommandError(f"Cannot {action} the plans {plans_name}.\n{error}") from None


def check_configuration(plans: PlansManager, configuration: str) -> None:
    if configuration not in plans.available_configurations:
        raise SlenderError(
            f"The plans have no configuration {configuration!r}. "
            f"Available configurations: {format_list(plans.available_configurations)}."
        )
    stage_count = len(plans.get_configuration(configuration).pool_op_kernel_sizes)
    if stage_count < MIN_STAGES:
        raise SlenderError(
            f"{configuration} has {stage_count} stages, but deep supervision needs {MIN_STAGES}. "
            "Specify a larger patch with slender plan --patch-size."
        )
    entries = plans.get_configuration(configuration).configuration
    if max(packing := tiling_of(entries).packing) > 1:
        patch_size, multiples = entries["patch_size"], size_multiples(entries)
        if any(size % multiple for size, multiple in zip(patch_size, multiples, strict=True)):
            raise SlenderError(
                f"With packing {packing}, patch_size {patch_size} must be a multiple of {multiples}."
            )


def check_patch_size_divisor(divisor: Sequence[int], configuration: dict[str, Any]) -> None:
    """A growing patch takes multiples of `divisor`, which nnU-Net derives from the strides alone."""
    multiples = size_multiples(configuration)
    if any(size % multiple for size, multiple in zip(divisor, multiples, strict=True)):
        raise SlenderError(
            f"patch_size_divisor is {tuple(divisor)}, but the packed network needs multiples of {multiples}. "
            f"Set patch_size_divisor = {tuple(multiples)} in your trainer class."
        )


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SlenderError("PyTorch finds no CUDA GPU. Add -device cpu, or -device mps on a Mac.")


def check_shared_data(plans: PlansManager, configuration: str, origin_path: Path) -> None:
    """Training reads data that was preprocessed by `origin_path`, but prediction follows `plans`."""
    if not origin_path.exists():
        return
    origin_plans = PlansManager(directories.read_json(origin_path))
    if configuration not in origin_plans.available_configurations:
        return
    expected, actual = (_get_preprocessing_entries(each, configuration) for each in (plans, origin_plans))
    is_shared = expected["data_identifier"] == actual["data_identifier"]
    if is_shared and (keys := _format_differing_keys(expected, actual)):
        raise SlenderError(
            f"The plans share their preprocessed data with {origin_path.stem}, which now differs in {keys}. "
            "Run slender plan again."
        )


def check_preprocessed(data_directory: Path, plans_name: str, configuration: str) -> None:
    if not data_directory.is_dir():
        command = directories.preprocess_plans_command(data_directory.parent, plans_name, configuration)
        raise SlenderError(f"The data for {configuration} is not preprocessed yet. Run:\n  {command}")


def check_previous_stage(prediction_directory: Path, cases: Collection[str], stage: str) -> None:
    """A cascade trains on the previous stage's validation masks, so it needs one for every case."""
    predicted_cases = {path.stem for path in prediction_directory.glob("*")}
    if missing_cases := sorted(set(cases) - predicted_cases):
        raise SlenderError(
            f"{stage} has not predicted {format_list(missing_cases, 5)}. "
            f"Train every fold of {stage} with this trainer and these plans first."
        )


def check_untrained(fold_directory: Path) -> None:
    """With --disable_checkpointing, the validation would no longer match the fold's stored weights."""
    if checkpoints.list_checkpoints(fold_directory):
        raise SlenderError(
            f"{fold_directory} has trained weights, and --disable_checkpointing would save none to replace "
            "them. Use another fold, or plans with another name."
        )


@dataclass(frozen=True)
class TrainingConfig:
    """What all folds of a run must agree on. They share one copy of it, which each training overwrites."""

    run_directory: Path
    plans: dict[str, Any]
    configuration: str
    dataset_json: dict[str, Any]

    def validate_sibling_folds(self, fold_name: str) -> None:
        """Raise if another fold has weights that were trained with a different configuration."""
        siblings = [name for name in checkpoints.list_trained_folds(self.run_directory) if name != fold_name]
        if siblings and (keys := self.format_stored_differences()):
            raise SlenderError(
                f"The plans differ in {keys} from those of {format_list(siblings)} in {self.run_directory}. "
                "Save the changed plans under another name with slender plan."
            )

    def validate_resume(self, checkpoint: str | dict[str, Any], epoch_count: int) -> None:
        """Raise if the checkpoint is unreadable, or if settings have changed that must stay fixed."""
        source = checkpoint if isinstance(checkpoint, str) else "the checkpoint"
        stored = _load_training_state(checkpoint) if isinstance(checkpoint, str) else checkpoint
        mutable_keys = ["batch_size"]
        if stored["current_epoch"] < epoch_count:
            mutable_keys += ["learning_rate", "warmup"]
            # With a time budget, the fraction of completed epochs determines the remaining time.
            if not stored_settings(self.plans)["minutes"]:
                mutable_keys.append("epochs")
        arguments = stored["init_args"]
        if keys := self._format_differences(arguments["plans"], arguments["dataset_json"], mutable_keys):
            raise SlenderError(
                f"The plans differ in {keys} from those that {source} was trained with. "
                "Revert the change, or train the fold from scratch without --c or --val."
            )

    def format_stored_differences(self) -> str:
        """Return the keys that differ from the configuration of the training that started last, if any."""
        try:
            plans = directories.read_json(self.run_directory / "plans.json")
            return self._format_differences(plans, directories.read_json(self.run_directory / "dataset.json"))
        except OSError, SlenderError:  # No training has started yet, or one is writing the files.
            return ""

    def _format_differences(
        self, plans: dict[str, Any], dataset_json: dict[str, Any], ignored_keys: Collection[str] = ()
    ) -> str:
        other = replace(self, plans=plans, dataset_json=dataset_json)
        # Gradient checkpointing changes no result, and folds may train on different GPUs.
        return _format_differing_keys(
            self._get_entries(), other._get_entries(), {"checkpointing", *ignored_keys}
        )

    def _get_entries(self) -> dict[str, Any]:
        plans = PlansManager(self.plans)
        return {
            **without_tile(plans.get_configuration(self.configuration).configuration),
            **_get_preprocessing_entries(plans, self.configuration),
            **{key: self.dataset_json.get(key) for key in ("labels", "regions_class_order")},
            **stored_settings(self.plans),
        }


def _load_training_state(filename: str) -> dict[str, Any]:
    try:
        return load_checkpoint_file(filename, keys=("init_args", "current_epoch"))
    except Exception as error:  # Unpickling raises arbitrary exception types.
        raise SlenderError(f"Cannot load {filename}: {error}") from error


def _get_preprocessing_entries(plans: PlansManager, configuration: str) -> dict[str, Any]:
    entries = plans.plans | plans.get_configuration(configuration).configuration
    keys = (
        "data_identifier",
        "image_reader_writer",
        "transpose_forward",
        "spacing",
        "normalization_schemes",
        "use_mask_for_norm",
        "foreground_intensity_properties_per_channel",
    )
    return {key: entries.get(key) for key in keys}


def _format_differing_keys(a: dict[str, Any], b: dict[str, Any], ignored_keys: Collection[str] = ()) -> str:
    return format_list(key for key in a | b if key not in ignored_keys and a.get(key) != b.get(key))
