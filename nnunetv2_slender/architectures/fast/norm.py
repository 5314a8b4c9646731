"""Instance norm that leaves the channels last. PyTorch's copies to the other layout."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from nnunetv2_slender.architectures.fast.layout import channels_last, dense, empty_like, voxels
from nnunetv2_slender.architectures.fast.machine import is_on_fast_path, suits_channels_last

# One sample of up to this size goes through batch norm in a single call.
_FEW_VOXELS = 4096


def sum_of_norms(norms: Sequence[Any], parts: Sequence[Tensor]) -> Tensor:
    """``Σ_k norms[k](parts[k])``. On the fast path, large terms are never stored."""
    first, terms = parts[0], list(zip(norms, parts, strict=True))
    if not (is_on_fast_path(first) and all(isinstance(norm, _PerSample) for norm in norms)):
        return reduce(torch.add, [norm(x) for norm, x in terms])
    if first.shape[0] == 1 and first.shape[2:].numel() <= _FEW_VOXELS:
        return reduce(torch.add, [_as_batch_norm(*term) for term in terms])
    return _SumOfNorms.apply(*[each for norm, x in terms for each in (x, norm.weight, norm.bias, norm.eps)])


def _as_batch_norm(norm: Any, x: Tensor) -> Tensor:
    return nn.functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)


class _SumOfNorms(torch.autograd.Function):
    """Takes ``x, weight, bias, eps`` for each term. Statistics are ``(batch, channels)``.

    Batch norm's kernels do the sums. They add up in a plain float32 loop, which drifts over a million voxels,
    and is slow with few channels. So each column of an image counts as channels of its own, to be pooled.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        saved, terms = [], []
        for x, weight, bias, eps in _in_fours(arguments):
            mean, variance = _moments(x)
            scale = (variance + eps).rsqrt()
            saved += [x, weight, mean, scale]
            terms.append((x, factor := weight * scale, bias - mean * factor))
        ctx.save_for_backward(*saved)
        return _combined(terms)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient, count = dense(gradient), gradient.shape[2:].numel()
        gradients: list[Tensor | None] = []
        for x, weight, mean, scale in _in_fours(ctx.saved_tensors):
            of_weight, of_bias = _parameter_gradients(gradient, x, mean, scale)
            factor = weight * scale
            slope = factor * scale * of_weight / -count
            of_x = _combined([(gradient, factor, factor * of_bias / -count), (x, slope, -slope * mean)])
            gradients += [of_x, of_weight.sum(dim=0), of_bias.sum(dim=0), None]
        return tuple(gradients)


def _in_fours(values: Sequence[Any]) -> list[Sequence[Any]]:
    return [values[i : i + 4] for i in range(0, len(values), 4)]


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    rows = _rows(x)
    # Running statistics, which ask for results in float32 at least.
    unused = x.new_zeros(rows.shape[2], dtype=torch.promote_types(x.dtype, torch.float32))
    means, variances = _by_column([torch.batch_norm_update_stats(own, unused, unused, 0) for own in rows], x)
    mean = means.mean(dim=1)
    deviations = means - mean[:, None]
    return mean, torch.addcmul(variances, deviations, deviations).mean(dim=1)


def _parameter_gradients(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Those of the weight and the bias, from each sample."""
    backward, wanted = torch.ops.aten.native_batch_norm_backward, (False, True, True)
    samples = zip(_rows(gradient), _rows(x), *_along_a_row([mean, scale], x), strict=True)
    # The weight, for which s stands in, only sets the results' type.
    sums = [backward(g, own, s, None, None, m, s, True, 0, wanted)[1:] for g, own, m, s in samples]
    return _by_column(sums, x).sum(dim=2)


def _combined(terms: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """``Σ x · factor + shift``"""
    parts, factors, shifts = zip(*terms, strict=True)
    if parts[0].itemsize < 4:
        return reduce(Tensor.add_, map(_rounded_once, parts, factors, shifts, strict=True))
    y = empty_like(parts[0], parts[0].shape[1])
    total, *numbers = _along_a_row([reduce(torch.add, shifts), *factors], y)[:, :, None]
    for x, factor in zip(parts, numbers, strict=True):
        total = torch.addcmul(total, _rows(x), factor, out=_rows(y))
    return y


def _rounded_once(x: Tensor, factor: Tensor, shift: Tensor) -> Tensor:
    """``x · factor + shift`` in half precision, where a rounded shift would offset its whole channel."""
    y, (factors, shifts) = empty_like(x, x.shape[1]), _along_a_row([factor, shift], x)
    neutral = (torch.zeros_like(shifts[0]), torch.ones_like(shifts[0]), False, 0, 0)
    unused = {"save_mean": shift.new_empty(0), "save_invstd": shift.new_empty(0)}
    for own, target, *numbers in zip(_rows(x), _rows(y), factors, shifts, strict=True):
        torch.ops.aten.native_batch_norm.out(own, *numbers, *neutral, out=target, **unused)
    return y


def _rows(x: Tensor) -> Tensor:
    """``(batch, rows, columns * channels)``"""
    return voxels(x).view(x.shape[0], -1, x.shape[-1] * x.shape[1])


def _along_a_row(statistics: list[Tensor], x: Tensor) -> Tensor:
    """``(statistics, batch, columns * channels)``"""
    return torch.stack(statistics)[:, :, None].expand(-1, -1, x.shape[-1], -1).contiguous().flatten(2)


def _by_column(pairs: Sequence[Sequence[Tensor]], x: Tensor) -> Tensor:
    """``(2, batch, columns, channels)``, from a pair of results for each sample."""
    return torch.stack([pair[i] for i in (0, 1) for pair in pairs]).view(2, len(pairs), x.shape[-1], -1)


class _PerSample:
    def forward(self: Any, x: Tensor) -> Tensor:
        if not (suits_channels_last(x) and x.ndim > 3):
            return super().forward(x)  # type: ignore[misc]
        # Whatever x's layout: for one sample, PyTorch's own norm misreads a channels-last gradient.
        return sum_of_norms([self], [channels_last(x)])


class InstanceNorm2d(_PerSample, nn.InstanceNorm2d): ...


class InstanceNorm3d(_PerSample, nn.InstanceNorm3d): ...


class GroupNorm(_PerSample, nn.GroupNorm):
    """With one channel in each group."""
