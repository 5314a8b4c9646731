"""Attention within windows, a few at a time, so that their logits never leave the cache.

PyTorch's fused CPU kernel is made for long sequences and wide heads, and takes twice as long on ours.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_LOGITS_AT_ONCE = 2**20


def attend(qkv: Tensor, mask: Tensor | None, offsets: Tensor, places: Tensor, heads: int) -> Tensor:
    """From ``(windows, voxels, 3 * heads * d)`` to ``(windows, voxels, heads * d)``.

    Voxel i asks with ``q_i`` and ``offsets[i] @ q_i``, and voxel j answers with ``k_j`` and ``places[j]``.
    """
    with torch.autocast("cpu", enabled=False):
        parts = qkv.to(offsets.dtype).unflatten(2, (3, heads, -1))
        y = _Attention.apply(parts, mask, offsets.permute(2, 1, 0).contiguous(), places.T.to(offsets.dtype))
    return y.to(qkv.dtype)


def _chunks(qkv: Tensor, mask: Tensor | None, offsets: Tensor, places: Tensor) -> Iterator[tuple[Any, ...]]:
    """All are ``(windows, heads, features, voxels)``: matrix products are slow with few columns."""
    windows, voxels, _, heads, d = qkv.shape
    count = max(1, _LOGITS_AT_ONCE // (heads * voxels * max(voxels, d * len(places))))
    for start in range(0, windows, count):
        chunk = slice(start, start + count)
        q, k, v = qkv[chunk].permute(2, 0, 3, 4, 1).contiguous()
        query = torch.cat((q, (q[:, :, :, None] * offsets).sum(dim=2)), dim=2)
        key = torch.cat((k, places.expand(*k.shape[:2], -1, -1)), dim=2).mul_(d**-0.5)
        logits = query.mT @ key
        if mask is not None:
            logits.add_(mask[chunk].log())
        yield chunk, q, v, key, logits.softmax(dim=3)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, mask: Tensor | None, offsets: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(qkv, mask, offsets, places)
        y = qkv.new_empty(*qkv.shape[:2], qkv[0, 0, 0].numel())
        for chunk, _, v, _, weights in _chunks(qkv, mask, offsets, places):
            y[chunk] = (v @ weights.mT).flatten(1, 2).mT
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        qkv, _, offsets, _ = saved = ctx.saved_tensors
        d = qkv.shape[-1]
        of_qkv, of_offsets = torch.empty_like(qkv), torch.zeros_like(offsets)
        for chunk, q, v, key, weights in _chunks(*saved):
            of_y = gradient[chunk].mT.contiguous().view_as(v)
            of_logits = torch.ops.aten._softmax_backward_data(of_y.mT @ v, weights, 3, weights.dtype)
            of_query = key @ of_logits.mT
            of_positions = of_query[:, :, None, d:]
            of_offsets += (q[:, :, :, None] * of_positions).sum(dim=(0, 1))
            of_q = of_query[:, :, :d] + (offsets * of_positions).sum(dim=3)
            of_parts = torch.stack((of_q, (q @ of_logits).mul_(d**-0.5), of_y @ weights), dim=1)
            of_qkv[chunk] = of_parts.movedim(-1, 1)
        return of_qkv, None, of_offsets, None
