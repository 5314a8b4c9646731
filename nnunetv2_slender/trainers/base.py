"""The base class of all our trainers. It overrides each of nnU-Net's hooks once, and calls collaborators."""

import math
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from unittest.mock import patch

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import distributed, nn

from nnunetv2_slender.architectures.fast import allocator
from nnunetv2_slender.classes import foreground_classes
from nnunetv2_slender.cpu_threads import configure_cpu_threads
from nnunetv2_slender.errors import CommandError
from nnunetv2_slender.losses import contour_weight
from nnunetv2_slender.planning.class_weights import resolve_class_weights
from nnunetv2_slender.planning.settings import PLANS_KEY, check_format, validate_settings, validation_steps
from nnunetv2_slender.trainers import data_loading, memory, nan_detection, network_builder, preconditions
from nnunetv2_slender.trainers.checkpoint_manager import CheckpointManager
from nnunetv2_slender.trainers.compound_loss import CompoundLoss
from nnunetv2_slender.trainers.network_builder import NetworkClass, unwrap_network
from nnunetv2_slender.trainers.optimizers import Recipe, build_optimizer, fuse_sgd, update_learning_rates
from nnunetv2_slender.trainers.preconditions import exit_on_error
from nnunetv2_slender.trainers.schedules import IterationSchedule, Schedule, TimeBudgetSchedule
from nnunetv2_slender.trainers.skeleton_targets import SkeletonTargetTransform, append_transform
from nnunetv2_slender.trainers.training_warnings import describe_stalled_classes
from nnunetv2_slender.workspace import checkpoints, training_logs
from nnunetv2_slender.workspace.nnunet_compat import nnUNetTrainer, outputs_to_host

type Batch = dict[str, Any]
type StepOutput = dict[str, Any]


class SlenderTrainer(nnUNetTrainer):
    """nnU-Net's trainer, configured by the settings in the plans. A subclass selects a network and a loss."""

    #: Called with the plans' arguments, like ``PlainConvUNet``. None selects the class that the plans name.
    network_class: ClassVar[NetworkClass | None] = None
    #: Class-weighted Dice + α CE + β contour, instead of nnU-Net's default loss.
    use_contour_loss: ClassVar[bool] = False
    #: Whether the setting for the Skeleton Recall loss applies.
    may_use_skeleton_loss: ClassVar[bool] = True
    #: The optimizer's hyperparameters, where the settings do not specify them.
    recipe: ClassVar[Recipe] = Recipe()
    #: An epoch that ends this long after `checkpoint_latest` was written writes it again.
    save_every_seconds = 300.0

    grad_scaler: torch.amp.GradScaler | None
    my_init_kwargs: dict[str, Any]
    dataloader_train: Any
    dataloader_val: Any

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int | str,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net's signature)
    ):
        if device.type == "cpu":
            allocator.ask_for_huge_pages()
        with exit_on_error(plans["plans_name"]):
            self.settings = validate_settings(plans.get(PLANS_KEY, {}), dataset_json["labels"])
            # The trained model stores every setting and their format, even with nnU-Net's default plans.
            plans = plans | {PLANS_KEY: self.settings.model_dump()}
            preconditions.check_configuration(PlansManager(plans), configuration)
            self.check_configuration(PlansManager(plans).get_configuration(configuration))
            preconditions.check_device(device)
            super().__init__(plans, configuration, fold, dataset_json, device)
            self._get_training_config().validate_sibling_folds(Path(self.output_folder).name)
            if self.settings.origin and self.preprocessed_dataset_folder_base:
                origin_path = Path(self.preprocessed_dataset_folder_base, f"{self.settings.origin}.json")
                preconditions.check_shared_data(self.plans_manager, configuration, origin_path)

        self.num_epochs = self.settings.epochs
        self.num_iterations_per_epoch = self.settings.iterations
        self.num_val_iterations_per_epoch = validation_steps(self.settings.iterations)
        recipe = self.recipe.apply_settings(self.settings)
        self.optimizer_name, self.warmup = recipe.optimizer, recipe.warmup
        self.initial_lr, self.weight_decay = recipe.learning_rate, recipe.weight_decay

        minutes = self.settings.minutes
        self.schedule: Schedule = TimeBudgetSchedule(minutes, self.is_ddp) if minutes else IterationSchedule()
        self.nan_detector = nan_detection.NanDetector(self.device)
        #: Kept apart from `self.loss`, which a subclass may wrap.
        self.compound_loss: CompoundLoss | None = None
        self._training_patch_size: list[int] | None = None  # set while prediction uses another size
        self._is_resumed = self._was_finished = self._is_training = self._has_saved = False
        self._worker_count = 0
        data_loading.limit_export_workers(type(self))

        # Before nnU-Net selects the checkpoint to resume from.
        if self.global_rank == 0:
            for path in checkpoints.quarantine_corrupt_checkpoints(Path(self.output_folder)):
                self.print_to_log_file(f"{path.name} is truncated or corrupt, and was renamed to .damaged")
        self._wait_for_all_ranks()

    @classmethod
    def check_configuration(cls, configuration: ConfigurationManager) -> None:
        """Raise a `SlenderError` if this trainer cannot train `configuration`."""

    def initialize(self) -> None:
        plans_name = self.plans_manager.plans_name
        with exit_on_error(plans_name):
            data_directory = Path(self.preprocessed_dataset_folder)
            preconditions.check_preprocessed(data_directory, plans_name, self.configuration_name)
            if divisor := getattr(self, "patch_size_divisor", None):  # from nnU-Net's PGPS mixin
                preconditions.check_patch_size_divisor(divisor, self.configuration_manager.configuration)
        if self.settings.seed is not None:
            data_loading.seed_generators(*self._get_seed_entropy())
        patch_size = self.configuration_manager.patch_size
        super().initialize()
        # Without deep supervision, the network is built as for prediction, which changes the patch size.
        self.configuration_manager.configuration["patch_size"] = patch_size
        self.optimizer.register_step_pre_hook(self.nan_detector.guard_update)
        self._configure_gradient_checkpointing()

    # Network

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        configure_cpu_threads()  # This is the only hook that nnU-Net's predictors call.
        with exit_on_error(plans_manager.plans_name, "build the network of"):
            check_format(plans_manager.plans.get(PLANS_KEY))
            packing = network_builder.get_packing(configuration_manager)
            inputs, outputs = (math.prod(packing) * n for n in (num_input_channels, num_output_channels))
            network = cls.build_network(configuration_manager, inputs, outputs, enable_deep_supervision)
        network_builder.prepare_network(network, packing)
        if not enable_deep_supervision:
            network_builder.use_prediction_tile(configuration_manager, network)
        return network

    @classmethod
    def build_network(
        cls, configuration: ConfigurationManager, inputs: int, outputs: int, deep_supervision: bool
    ) -> nn.Module:
        """Return the network. Prediction calls this too, so it may depend only on the class and the plans."""
        return network_builder.instantiate_network(
            cls.network_class, configuration, inputs, outputs, deep_supervision
        )

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """Also switch to the prediction tile: every kind of final validation starts by disabling this."""
        super().set_deep_supervision_enabled(enabled)
        if self._training_patch_size is not None:
            self.configuration_manager.configuration["patch_size"] = self._training_patch_size
            self._training_patch_size = None
        if not enabled and not self._is_training:
            self._training_patch_size = self.configuration_manager.patch_size
            network_builder.use_prediction_tile(self.configuration_manager, unwrap_network(self.network))

    def _configure_gradient_checkpointing(self) -> None:
        network = unwrap_network(self.network)
        if not hasattr(network, "gradient_checkpointing"):
            return
        if self.settings.checkpointing != "auto":
            self._set_gradient_checkpointing(self.settings.checkpointing == "on", "set in the plans")
            return
        step_bytes = memory.estimate_step_bytes(
            network,
            self.batch_size,
            self.configuration_manager.patch_size,
            self.label_manager.num_segmentation_heads,
            is_half_precision=self.device.type == "cuda",
        )
        self._set_gradient_checkpointing(
            *memory.decide_gradient_checkpointing(step_bytes, self.device, self.is_ddp)
        )

    def _set_gradient_checkpointing(self, enabled: bool, reason: str) -> None:
        unwrap_network(self.network).gradient_checkpointing = enabled
        if enabled and self.is_ddp:  # Older PyTorch cannot split a compiled graph that has checkpoints.
            torch._dynamo.config.optimize_ddp = False
        self.print_to_log_file(f"Gradient checkpointing is {'on' if enabled else 'off'}: {reason}")

    # Loss and optimizer

    def _build_loss(self) -> nn.Module:
        default_loss = super()._build_loss()
        skeleton_weight = self.settings.skeleton_weight if self.may_use_skeleton_loss else 0
        if skeleton_weight and not self.enable_deep_supervision:
            raise CommandError(f"skeleton_weight is {skeleton_weight:g}, which needs deep supervision.")
        skeleton = f" + {skeleton_weight:g} skeleton" if skeleton_weight else ""
        weights = resolve_class_weights(self.settings.class_weights, self.dataset_json["labels"])
        if self.use_contour_loss:
            self.print_to_log_file(f"Loss: Dice + {self.settings.ce_weight:g} CE + beta contour{skeleton}")
            self.print_to_log_file("Class weights:", ", ".join(f"{n} {w:.3g}" for n, w in weights.items()))
        else:
            self.print_to_log_file(f"Loss: nnU-Net's default Dice + CE{skeleton}, with equal class weights")
            if not skeleton_weight:
                return default_loss
        self.compound_loss = CompoundLoss(
            [weight if self.use_contour_loss else 1 for weight in weights.values()],
            default_loss.weight_factors if self.enable_deep_supervision else [1.0],
            alpha=self.settings.ce_weight if self.use_contour_loss else 1,
            contour=self.use_contour_loss,
            skeleton_weight=skeleton_weight,
            regions=self.label_manager.has_regions,
            ignore_label=self.label_manager.ignore_label,
            batch_dice=self.configuration_manager.batch_dice,
            ddp=self.is_ddp,
        ).to(self.device)
        return self.compound_loss

    def beta(self, progress: float) -> float:
        """Return the contour term's weight at `progress`, which runs from 0 to 1."""
        return contour_weight(progress, self.settings.contour_weight)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, PolyLRScheduler]:
        self.print_to_log_file(
            f"Optimizer: {self.optimizer_name}, learning rate {self.initial_lr:g}, "
            f"weight decay {self.weight_decay:g}, warm-up {self.warmup:.3g}"
        )
        if self.optimizer_name == "sgd":
            optimizer, scheduler = super().configure_optimizers()
            fuse_sgd(optimizer)
            return optimizer, scheduler
        optimizer = build_optimizer(self.optimizer_name, self.network, self.initial_lr, self.weight_decay)
        return optimizer, PolyLRScheduler(optimizer, self.initial_lr, self.num_epochs)

    # Data loading

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        *others, mirror_axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if self.settings.mirroring != "on":
            self.inference_allowed_mirroring_axes = None
        return (*others, None if self.settings.mirroring == "off" else mirror_axes)

    def get_tr_and_val_datasets(self) -> tuple[Any, ...]:
        datasets = super().get_tr_and_val_datasets()
        if not data_loading.has_small_patches(self.configuration_manager):
            return datasets
        # Each worker of each rank has a separate cache, for training or for validation.
        cache_count = len(datasets) * max(1, self._worker_count) * self.local_world_size
        capacity_bytes = data_loading.get_cache_capacity(cache_count)
        return tuple(data_loading.CachedDataset(dataset, capacity_bytes) for dataset in datasets)

    def get_dataloaders(self) -> tuple[Any, Any]:
        is_seeded, loss = self.settings.seed is not None, self.compound_loss
        skeleton_targets = (
            append_transform(self, SkeletonTargetTransform(len(loss.class_weights), loss.regions))
            if loss is not None and loss.skeleton_weight
            else nullcontext()
        )
        self._worker_count = data_loading.choose_worker_count(self.configuration_manager, self.device)
        with skeleton_targets, data_loading.override_worker_count(0 if is_seeded else self._worker_count):
            training, validation = super().get_dataloaders()
        if not is_seeded:
            return training, validation
        return (
            self._seed_dataloader(training, 1, self.num_iterations_per_epoch, self._worker_count),
            self._seed_dataloader(validation, 2, self.num_val_iterations_per_epoch, self._worker_count // 2),
        )

    def _seed_dataloader(self, augmenter: Any, stream_id: int, epoch_length: int, worker_count: int) -> Any:
        epoch_length = 2**32 if self.settings.minutes else epoch_length  # A time budget has no step limit.
        return data_loading.iterate_seeded_batches(
            augmenter.data_loader,
            (*self._get_seed_entropy(), stream_id),
            range(self.current_epoch * epoch_length, self.num_epochs * epoch_length),
            worker_count,
            pin_memory=self.device.type == "cuda",
        )

    def _get_seed_entropy(self) -> tuple[int, ...]:
        """Each fold and each rank gets separate random numbers."""
        return (self.settings.seed or 0, 0 if self.fold == "all" else self.fold + 1, self.global_rank)

    def _shutdown_dataloaders(self) -> None:
        super()._shutdown_dataloaders()
        self.dataloader_train = self.dataloader_val = None  # stops the workers of seeded loaders

    # Training loop

    def run_training(self) -> None:
        """nnU-Net's loop, except that the schedule decides how many steps each epoch has."""
        self.on_train_start()
        for _ in range(self.current_epoch, self.num_epochs):
            self.on_epoch_start()
            self.on_train_epoch_start()
            outputs = [self.train_step(next(self.dataloader_train)) for _ in self.schedule.iterate_steps()]
            self.on_train_epoch_end(outputs_to_host(outputs))
            with torch.no_grad():
                self.on_validation_epoch_start()
                step_count = self.schedule.get_validation_step_count(self.num_val_iterations_per_epoch)
                outputs = [self.validation_step(next(self.dataloader_val)) for _ in range(step_count)]
                self.on_validation_epoch_end(outputs_to_host(outputs))
            self.on_epoch_end()
        self.on_train_end()

    def on_train_start(self) -> None:
        self._is_training = True
        self.schedule.start_training(self.current_epoch, self.num_epochs)
        with exit_on_error(self.plans_manager.plans_name):
            if self.disable_checkpointing:
                preconditions.check_untrained(Path(self.output_folder))
            if not self.was_initialized:
                self.initialize()
            if self.is_cascaded:
                preconditions.check_previous_stage(
                    Path(self.folder_with_segs_from_previous_stage),
                    [case for cases in self.do_split() for case in cases],
                    self.configuration_manager.previous_stage_name,
                )
        self._wait_for_all_ranks()  # They may still be reading the files that are about to move.
        if self.global_rank == 0:
            self._archive_earlier_weights()
        super().on_train_start()

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.schedule.start_epoch(self.current_epoch, self.num_epochs, self.num_iterations_per_epoch)
        if self.compound_loss is not None and self.compound_loss.contour:
            self.compound_loss.beta.fill_(self.beta(self.current_epoch / self.num_epochs))

    def train_step(self, batch: Batch) -> StepOutput:
        self.schedule.start_step()
        update_learning_rates(self.optimizer, self.lr_scheduler, self.schedule, self.warmup)
        batch = batch | {"data": batch["data"].to(self.device, non_blocking=True)}
        try:
            output = super().train_step(batch)
        except torch.OutOfMemoryError:
            is_enabled = getattr(unwrap_network(self.network), "gradient_checkpointing", True)
            # Under DDP, the other ranks are in the middle of this step, so it cannot be retried.
            if is_enabled or self.settings.checkpointing != "auto" or self.is_ddp:
                raise
            output = None
        if output is None:  # Retry outside the handler, whose traceback references the step's tensors.
            self._set_gradient_checkpointing(True, "a step ran out of memory")
            if self.grad_scaler is not None:
                self.grad_scaler = memory.reset_grad_scaler(self.grad_scaler, self.device)
            output = super().train_step(batch)
        self.nan_detector.record_step(batch, output["loss"])
        return output if self.compound_loss is None else output | self.compound_loss.terms

    def on_train_epoch_end(self, train_outputs: list[StepOutput]) -> None:
        self._abort_if_non_finite("training")
        if reason := nan_detection.describe_grad_scaler(self.grad_scaler):
            self._abort(reason)
        super().on_train_epoch_end(train_outputs)
        self.print_to_log_file(f"Steps: {len(train_outputs)}{self.schedule.format_elapsed_time()}")
        if self.compound_loss is not None:
            self.print_to_log_file(f"Loss terms: {self.compound_loss.format_mean_terms(train_outputs)}")

    def validation_step(self, batch: Batch) -> StepOutput:
        batch = batch | {"data": batch["data"].to(self.device, non_blocking=True)}
        output = super().validation_step(batch)
        self.nan_detector.record_step(batch, output["loss"])
        return output

    def on_validation_epoch_end(self, val_outputs: list[StepOutput]) -> None:
        self._abort_if_non_finite("validation")
        super().on_validation_epoch_end(val_outputs)

    def on_epoch_end(self) -> None:
        if self.global_rank == 0:
            class_names = foreground_classes(self.dataset_json["labels"])
            dice_by_epoch = self.logger.get_value("dice_per_class_or_region", step=None)
            for warning in describe_stalled_classes(class_names, dice_by_epoch, self.num_epochs):
                self.print_to_log_file(warning)
        is_save_due = self.checkpoint_manager.get_seconds_since_save() >= self.save_every_seconds
        with patch.object(self, "save_every", 1 if is_save_due else self.save_every):
            super().on_epoch_end()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._is_training = False
        if self.global_rank == 0:
            log = training_logs.read_training_log(Path(self.output_folder))
            if log.is_undertrained:
                self.print_to_log_file(f"WARNING: {log.describe_undertraining()}")

    def _abort_if_non_finite(self, phase: str) -> None:
        if cause := self.nan_detector.find_failure_cause(unwrap_network(self.network)):
            self._abort(f"A {phase} step produced NaN or infinity. {cause}")

    def _abort(self, reason: str) -> NoReturn:
        paths = checkpoints.list_checkpoints(Path(self.output_folder))
        status = f"The last good checkpoint is {paths[0]}" if paths else "There is no checkpoint yet."
        message = f"Training stopped in epoch {self.current_epoch}. {reason}\n{status}"
        self.print_to_log_file(message, also_print_to_console=False)
        self._shutdown_dataloaders()  # Otherwise the workers print tracebacks after the message.
        raise CommandError(message) from None

    def _wait_for_all_ranks(self) -> None:
        if self.is_ddp:
            distributed.barrier()

    # Checkpoints

    @cached_property
    def checkpoint_manager(self) -> CheckpointManager:
        """Created on first use, because a subclass may change `output_folder` in its constructor."""
        return CheckpointManager(Path(self.output_folder))

    def load_checkpoint(self, checkpoint: str | dict[str, Any]) -> None:
        with exit_on_error(self.plans_manager.plans_name):
            self._get_training_config().validate_resume(checkpoint, self.num_epochs)
        init_kwargs = self.my_init_kwargs
        super().load_checkpoint(checkpoint)
        self.my_init_kwargs = init_kwargs  # Later checkpoints store the current plans, not the original ones.
        self._is_resumed = True

    def save_checkpoint(self, filename: str) -> None:
        if self.disable_checkpointing:
            super().save_checkpoint(filename)  # only logs a message
            return
        if self._was_finished and Path(filename).stem == checkpoints.FINAL:
            return  # Rewriting the file would invalidate the digests that other commands have stored.
        # A fold without a checkpoint does not stop a sibling with other settings from starting.
        if not self._has_saved and (keys := self._get_training_config().format_stored_differences()):
            self._abort(f"Another fold has since started with plans of this name that differ in {keys}.")
        if cause := nan_detection.describe_weights(unwrap_network(self.network).state_dict().items()):
            self._abort(f"{cause} {nan_detection.LEARNING_RATE_HINT}")
        self._has_saved = True
        if self.global_rank != 0:
            super().save_checkpoint(filename)  # only verifies that the content can be stored
            return
        try:
            self.checkpoint_manager.save_atomically(filename, super().save_checkpoint)
        except (OSError, RuntimeError) as error:
            self._abort(f"Cannot write {filename}. Is the disk full? ({error})")

    def _archive_earlier_weights(self) -> None:
        self.checkpoint_manager.remove_partial_files()
        directory = None
        if not self._is_resumed:
            directory = self.checkpoint_manager.archive_training(Path(self.log_file))
        elif self.current_epoch < self.num_epochs:
            directory = self.checkpoint_manager.archive_final_checkpoint()
        else:
            self._was_finished = self.checkpoint_manager.has_final_checkpoint()
        if directory:
            self.print_to_log_file(
                f"This fold was trained before. Its earlier weights are now in {directory}"
            )

    def _get_training_config(self) -> preconditions.TrainingConfig:
        return preconditions.TrainingConfig(
            Path(self.output_folder_base),
            self.plans_manager.plans,
            self.configuration_name,
            self.dataset_json,
        )
