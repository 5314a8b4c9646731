"""Sums of feature maps, with few passes over memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnunetv2_slender.architectures.fast.machine import is_on_fast_path


def weighted_sum(weights: Tensor, parts: Sequence[Tensor], plus: Tensor | None = None) -> Tensor:
    """``plus + Σ_k weights[:, k] · parts[k]``: the weights have one channel for each part."""
    return (_WeightedSum.apply if is_on_fast_path(parts[0]) else _weighted_sum)(weights, plus, *parts)


def _weighted_sum(weights: Tensor, plus: Tensor | None, *parts: Tensor) -> Tensor:
    first, *others = weights.split(1, dim=1)
    total = parts[0] * first if plus is None else torch.addcmul(plus, parts[0], first)
    for part, weight in zip(parts[1:], others, strict=True):
        total.addcmul_(part, weight)
    return total


class _WeightedSum(torch.autograd.Function):
    """Autograd would make twice as many passes, and as many more tensors."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, plus: Tensor | None, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *parts)
        return _weighted_sum(weights, plus, *parts)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, *parts = ctx.saved_tensors
        of_weights, of_parts = [], []
        for part, weight in zip(parts, weights.split(1, dim=1), strict=True):
            products = part * gradient
            of_weights.append(products.sum(dim=1))
            of_parts.append(torch.mul(gradient, weight, out=products))
        return torch.stack(of_weights, dim=1), gradient if ctx.needs_input_grad[1] else None, *of_parts
