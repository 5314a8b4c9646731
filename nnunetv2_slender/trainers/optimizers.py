"""A trainer's optimizer: its recipe, its construction and its learning rate."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from torch import nn
from torch.optim import Optimizer

from nnunetv2_slender.planning.settings import Settings
from nnunetv2_slender.trainers.muon import Muon
from nnunetv2_slender.trainers.schedules import Schedule

type OptimizerName = Literal["sgd", "adamw", "muon"]


@dataclass(frozen=True)
class Recipe:
    """Optimizer hyperparameters. The defaults are nnU-Net's."""

    optimizer: OptimizerName = "sgd"
    learning_rate: float = 0.01
    weight_decay: float = 3e-5
    #: The fraction of all steps over which the learning rate rises from zero.
    warmup: float = 0.0

    def apply_settings(self, settings: Settings) -> Recipe:
        """Return a copy with the values that `settings` specifies."""
        recipe = self
        if settings.optimizer and settings.optimizer != self.optimizer:
            # Learning rate and weight decay do not transfer between optimizers.
            recipe = replace(_DEFAULT_RECIPES[settings.optimizer], warmup=self.warmup)
        return replace(recipe, **settings.model_dump(include={"learning_rate", "warmup"}, exclude_none=True))


_DEFAULT_RECIPES = {"sgd": Recipe(), "adamw": Recipe("adamw", 0.003), "muon": Recipe("muon", 0.01, 0.03)}


def build_optimizer(
    name: OptimizerName, network: nn.Module, learning_rate: float, weight_decay: float
) -> Optimizer:
    """Return Muon or AdamW. A fused optimizer can skip an update without the host reading a device flag."""
    parameters = list(network.parameters())
    fused = _supports_fusing(parameters[0])
    optimizer: Optimizer
    if name == "muon":
        optimizer = Muon(network, learning_rate, weight_decay, fused=fused)
    else:
        groups = [  # Biases and normalization scales do not decay.
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, learning_rate, fused=fused)
    _register_load_hooks(optimizer)
    return optimizer


def fuse_sgd(optimizer: Any) -> None:
    """Switch nnU-Net's SGD to the fused implementation on a CPU too. Other optimizers are left unchanged."""
    if type(optimizer) is not torch.optim.SGD or not _supports_fusing(optimizer.param_groups[0]["params"][0]):
        return
    for options in (optimizer.defaults, *optimizer.param_groups):
        options.update(fused=True, foreach=None)
    vars(optimizer).update(_step_supports_amp_scaling=True)  # as SGD(fused=True) does
    _initialize_momentum(optimizer)
    optimizer.register_load_state_dict_post_hook(_initialize_momentum)
    _register_load_hooks(optimizer)


def _supports_fusing(parameter: torch.Tensor) -> bool:
    return not parameter.is_mps  # The MPS kernels cannot skip an update.


def _register_load_hooks(optimizer: Optimizer) -> None:
    optimizer.register_load_state_dict_pre_hook(_keep_implementation)
    optimizer.register_load_state_dict_post_hook(_match_memory_format)


def _initialize_momentum(optimizer: Optimizer) -> None:
    """Fused SGD leaves its buffers uninitialized if it skips its first update."""
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _keep_implementation(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """The stored `fused` flag would replace the optimizer's, and decides the device of its step counters."""
    flags = {"fused": optimizer.defaults["fused"], "foreach": None}
    return state_dict | {"param_groups": [group | flags for group in state_dict["param_groups"]]}


def _match_memory_format(optimizer: Optimizer) -> None:
    """Fused kernels assume that a parameter's state has its strides, but checkpoints store it contiguous."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if value.shape == parameter.shape and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter).copy_(value)


def update_learning_rates(
    optimizer: Optimizer, epoch_scheduler: PolyLRScheduler, schedule: Schedule, warmup: float
) -> None:
    """Apply the per-step parts of the learning rate schedule: the warm-up, and Muon's decay."""
    if isinstance(optimizer, Muon):  # Its updates have a fixed norm, so its rate must reach zero.
        rate = epoch_scheduler.initial_lr * (1 - schedule.get_progress()) ** epoch_scheduler.exponent
        rates = [rate] * len(optimizer.param_groups)
    elif warmup:
        rates = epoch_scheduler.get_last_lr()
    else:
        return
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate * schedule.get_warmup_fraction(warmup) if warmup else rate
