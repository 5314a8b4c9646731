"""Detecting NaN and infinity in training and prediction, and finding their cause."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, distributed, nn

from nnunetv2_slender.errors import CommandError, format_list

LEARNING_RATE_HINT = "Try a lower --learning-rate or a longer --warmup in slender plan."
# A gradient scaler starts at 2^16, and halves its scale at each update that it skips.
_MIN_GRADIENT_SCALE = 2.0**-16


class NanDetector:
    """Records the first non-finite step of an epoch on the device, so that no step waits for the device.

    From that step on, a fused optimizer skips all updates. At the end of the epoch, the step's images and
    the weights that it used are therefore still available for finding the cause.
    """

    def __init__(self, device: torch.device):
        self._device = device
        self._reset()

    def _reset(self) -> None:
        self._has_failed = torch.zeros((), dtype=torch.bool, device=self._device)
        self._has_non_finite_gradients = torch.zeros_like(self._has_failed)
        self._finite_step_count = torch.zeros((), dtype=torch.long, device=self._device)
        self._case_names: list[Sequence[str]] = []
        #: Of the first non-finite step, or else of the latest step.
        self._images: Tensor | None = None

    def guard_update(self, optimizer: Any, *_: Any) -> None:
        """Make the optimizer skip its update if this or an earlier step is non-finite. A step pre-hook."""
        if hasattr(optimizer, "grad_scale"):  # Set by a gradient scaler, for which overflows are routine.
            should_skip = optimizer.found_inf > 0
        else:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            self._has_non_finite_gradients |= ~norm.isfinite()
            should_skip = self._has_non_finite_gradients
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            optimizer.found_inf = (should_skip | self._has_failed).float()

    def record_step(self, batch: dict[str, Any], loss: Any) -> None:
        """Record a training or validation step. `batch["data"]` must be on the device."""
        images = batch["data"]
        if self._images is not None and self._images.shape == images.shape:
            images = torch.where(self._has_failed, self._images, images)
        self._images = images
        self._case_names.append(batch.get("keys", ()))
        is_finite = torch.as_tensor(loss, device=self._device).isfinite().all()
        self._has_failed |= ~is_finite | self._has_non_finite_gradients
        self._finite_step_count += ~self._has_failed

    def find_failure_cause(self, network: nn.Module) -> str | None:
        """Return why a recorded step was non-finite, or None, and reset. All ranks must call this."""
        images, case_names = self._images, self._case_names
        has_failed = bool(self._has_failed | self._has_non_finite_gradients)
        finite_step_count = int(self._finite_step_count)
        self._reset()
        if not any(_gather_from_ranks(has_failed)):
            return None
        if images is None:  # A subclass has replaced train_step.
            return f"The gradients are not finite. {LEARNING_RATE_HINT}"
        names = case_names[min(finite_step_count, len(case_names) - 1)]
        return (
            _get_first_cause(_describe_images(images, names) or describe_weights(network.named_parameters()))
            or _get_first_cause(_describe_first_overflow(network, images))
            or f"The logits are finite, so the cause is in the loss or its gradient. {LEARNING_RATE_HINT}"
        )


def describe_grad_scaler(grad_scaler: torch.amp.GradScaler | None) -> str | None:
    """Return a message if the scale has collapsed, or None."""
    if grad_scaler is None or grad_scaler.get_scale() >= _MIN_GRADIENT_SCALE:
        return None
    return f"The gradients are NaN at any scale, so every step is skipped. {LEARNING_RATE_HINT}"


def describe_weights(weights: Iterable[tuple[str, Tensor]]) -> str | None:
    """Return a message that names the non-finite tensors, or None if all are finite."""
    names = [name for name, tensor in weights if not tensor.isfinite().all()]
    return (
        f"The network's weights contain NaN or infinite values: {format_list(names, 3)}." if names else None
    )


def _gather_from_ranks[T](value: T) -> list[T]:
    if not (distributed.is_available() and distributed.is_initialized()):
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _get_first_cause(cause: str | None) -> str | None:
    return next(filter(None, _gather_from_ranks(cause)), None)


def _describe_images(images: Tensor, case_names: Sequence[str]) -> str | None:
    names = {name for name, image in zip(case_names, images, strict=False) if not image.isfinite().all()}
    if not names:
        return None
    return (
        f"The preprocessed images of {format_list(sorted(names))} contain NaN or infinite values. "
        "Fix the raw images, and run nnUNetv2_plan_and_preprocess again."
    )


def _describe_first_overflow(network: nn.Module, images: Tensor) -> str | None:
    module_names = {module: name for name, module in network.named_modules() if name}
    overflows = []

    def record_overflow(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            overflows.append(f"{module_names[module]} ({output.dtype})")

    with ExitStack() as hooks, torch.no_grad(), torch.autocast("cuda", enabled=images.is_cuda):
        for module in module_names:
            hooks.enter_context(module.register_forward_hook(record_overflow))
        network(images)
    if not overflows:
        return None
    return f"The images and weights are finite, but the output of {overflows[0]} is not. {LEARNING_RATE_HINT}"


def check_prediction(network: nn.Module, _: Any, logits: Any) -> Any:
    """Reject non-finite logits, which nnU-Net's predictors would turn into an empty mask. A forward hook."""
    if network.training or torch.is_grad_enabled() or not isinstance(logits, Tensor):
        return logits
    if torch.compiler.is_compiling():
        return _check_compiled_logits(logits)
    _check_logits(logits, network.named_parameters())
    return logits


def _check_logits(logits: Tensor, weights: Iterable[tuple[str, Tensor]]) -> None:
    # Only the predictors use inference mode. A validation step must not wait for the device.
    if torch.is_inference_mode_enabled() and not logits.sum(dtype=torch.float32).isfinite():
        cause = describe_weights(weights) or "The image may contain NaN, or a layer may have overflowed."
        raise CommandError(f"The logits of this case are not finite, so it gets no mask. {cause}")


@torch.library.custom_op("nnunetv2_slender::check_logits", mutates_args=())
def _check_compiled_logits(logits: Tensor) -> Tensor:
    """As an opaque operator, the check causes no graph break."""
    _check_logits(logits, ())
    return logits.clone()


_check_compiled_logits.register_fake(torch.empty_like)
