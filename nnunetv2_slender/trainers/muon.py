"""The Muon optimizer (Jordan et al. 2024). PyTorch's version rejects convolutions and needs bfloat16."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_MOMENTUM = 0.9
_ADAM_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}
# The size of the orthogonal updates relative to Adam's, so that one learning rate serves both.
_LEARNING_RATE_RATIO = 2.0
# A gate's weight has too few singular values to equalize.
_MIN_ROW_COUNT = 8


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values near 1, by five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Updates hidden weights along their orthogonalized momentum, and the rest by Adam without decay.

    With `fused`, it follows the protocol of PyTorch's fused optimizers: gradients are divided by the
    attribute `grad_scale`, and the update is skipped on the device if the attribute `found_inf` is 1.
    """

    def __init__(self, network: nn.Module, learning_rate: float, weight_decay: float, fused: bool = True):
        hidden = dict.fromkeys(
            module.weight
            for name, module in network.named_modules()
            if isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and "seg_layers" not in name
            if len(module.weight) >= _MIN_ROW_COUNT and module.weight.shape[1] > 1
        )
        others = [parameter for parameter in network.parameters() if parameter not in hidden]
        groups: Any = [{"params": list(hidden), "weight_decay": weight_decay}, {"params": others}]
        super().__init__(groups, {"lr": learning_rate, "fused": fused})
        self._step_supports_amp_scaling = fused

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        hidden_group, adam_group = self.param_groups
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self._update_orthogonally(hidden_group, grad_scale, found_inf)
        self._update_with_adam(adam_group, grad_scale, found_inf)

    def _update_orthogonally(
        self, group: dict[str, Any], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        is_applied = weights[0].new_ones(()) if found_inf is None else (found_inf == 0).to(weights[0].dtype)
        rate, momentum_rate = group["lr"] * is_applied, (1 - _MOMENTUM) * is_applied
        decay_factor = 1 - rate * group["weight_decay"]
        for weight in weights:
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            gradient = weight.grad if grad_scale is None else weight.grad / grad_scale
            if found_inf is not None:  # A rate of 0 does not cancel NaN.
                gradient = gradient.nan_to_num(0, 0, 0).mul_(is_applied)
            nesterov = gradient.lerp(state["momentum"].lerp_(gradient, momentum_rate), _MOMENTUM).flatten(1)
            scale = _LEARNING_RATE_RATIO * max(1, len(nesterov) / nesterov.shape[1]) ** 0.5
            update = orthogonalize_matrix(nesterov).reshape(weight.shape)
            weight.mul_(decay_factor).addcmul_(update, rate, value=-scale)

    def _update_with_adam(
        self, group: dict[str, Any], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state |= {key: torch.zeros_like(parameter) for key in ("mean", "square")}
                state["step"] = torch.zeros((), device=parameter.device if group["fused"] else "cpu")
        means, squares, steps = (
            [self.state[parameter][key] for parameter in parameters] for key in ("mean", "square", "step")
        )
        gradients = [parameter.grad for parameter in parameters]
        options = {"lr": group["lr"], "fused": group["fused"], "grad_scale": grad_scale, **_ADAM_OPTIONS}
        adamw(parameters, gradients, means, squares, [], steps, found_inf=found_inf, **options)
