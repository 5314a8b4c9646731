"""Multi-head self-attention within windows, with relative positions (the BoT-UNet paper's Eqs. 2 to 6)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunetv2_slender.architectures.fast import attention
from nnunetv2_slender.architectures.fast.machine import is_on_fast_path
from nnunetv2_slender.architectures.layers import ConvOp, cropped, padded, spatial_dims

# Along a whole axis, voxels further apart than this share one position.
_REACH = 7
# CUDA's kernels take at most 65,535 windows in a call, and head sizes that are multiples of 8.
_WINDOWS_AT_ONCE = 2**15
_HEAD_MULTIPLE = 8


class WindowAttention(nn.Module):
    """``softmax((q_i · k_j + q_i · r_(j-i)) / √d) v_j``, over the voxels j in the window of voxel i.

    ``r`` is the sum of one learnt vector for the offset along each axis, as in BoTNet, and the heads
    share it. Windows tile the input from its first corner. Where one sticks out, only its real voxels
    count. Time and memory grow linearly with the input.

    Maps ``(batch, channels, *spatial)`` to the concatenated heads, ``(batch, output_channels, *spatial)``,
    at any size. ``output_channels`` is ``channels``, rounded up to a multiple of ``heads``.

    Args:
        window: Its size along each spatial axis. None is the whole axis.
    """

    def __init__(self, conv_op: ConvOp, channels: int, window: Sequence[int | None], heads: int = 4):
        super().__init__()
        dims = spatial_dims(conv_op)
        if len(window) != dims or any(n is not None and n < 1 for n in window) or set(window) == {1}:
            raise ValueError(f"window needs {dims} positive sizes, one of them above 1, not {window}")
        self.window = tuple(window)
        self.heads = heads
        self.head_size = math.ceil(channels / heads)
        self.output_channels = heads * self.head_size
        self.qkv = conv_op(channels, 3 * self.output_channels, 1, bias=False)
        self.axes = [axis for axis, n in enumerate(window) if n != 1]
        self.positions = nn.ParameterList(
            torch.randn(2 * (window[axis] or _REACH + 1) - 1, self.head_size) / math.sqrt(self.head_size)
            for axis in self.axes
        )

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[2:]
        window = [edge or n for edge, n in zip(self.window, size, strict=True)]
        qkv = padded(self.qkv(x), window)
        mask = None
        if qkv.shape[2:] != size:
            is_real = padded(torch.ones_like(x[:, :1], dtype=torch.bool), window)
            mask = _to_windows(is_real, window).mT[:, None]
        attend = attention.attend if is_on_fast_path(x) else _attend
        y = attend(_to_windows(qkv, window), mask, *self._relative_positions(window, x.device), self.heads)
        y = cropped(_from_windows(y, window, qkv.shape[2:]), size)
        return y if is_on_fast_path(x) else y.contiguous()

    def _relative_positions(self, window: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """For each voxel, and each row, column and slice of the window: r, and whether it lies there."""
        coordinates = torch.cartesian_prod(*[torch.arange(n, device=device) for n in window])
        offsets, places = [], []
        for axis, table in zip(self.axes, self.positions, strict=True):
            reach = len(table) // 2
            distance = torch.arange(window[axis], device=device) - coordinates[:, axis, None]
            offsets.append(table[distance.clamp(-reach, reach) + reach])
            places.append(distance == 0)
        return torch.cat(offsets, dim=1), torch.cat(places, dim=1)


def _attend(qkv: Tensor, mask: Tensor | None, offsets: Tensor, places: Tensor, heads: int) -> Tensor:
    """From ``(windows, voxels, 3 * heads * d)`` to ``(windows, voxels, heads * d)``."""
    # The fused kernels never store the logits, so q · r has to be part of their one product. A query
    # lists its q · r for every row, column and slice p of the window, and a key marks where it lies:
    #     query          q   0   q · r_p
    #     key and value  k   v   1 if in p
    voxels, count, d = offsets.shape
    spare = -(2 * d + count) % _HEAD_MULTIPLE
    identity = torch.eye(2 * d, d, device=offsets.device, dtype=offsets.dtype).expand(voxels, -1, -1)
    to_query = functional.pad(torch.cat((identity, offsets), dim=1), (0, 0, 0, spare))
    marks = functional.pad(places, (0, spare)).to(qkv.dtype)[:, None]
    parts, results = qkv.split(_WINDOWS_AT_ONCE), []
    masks = [None] * len(parts) if mask is None else mask.split(_WINDOWS_AT_ONCE)
    for part, own_mask in zip(parts, masks, strict=True):
        q, k, v = part.unflatten(2, (3, heads, d)).unbind(2)
        query = torch.einsum("wihd,ipd->whip", q, to_query)
        key = torch.cat((k, v, marks.expand(*k.shape[:3], -1)), dim=3).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(query, key, key, own_mask, scale=d**-0.5)
        results.append(attended.transpose(1, 2)[..., d : 2 * d].flatten(2))
    return torch.cat(results)


def _to_windows(x: Tensor, window: Sequence[int]) -> Tensor:
    """From ``(batch, channels, *spatial)`` to ``(windows, voxels, channels)``."""
    tiled = [n for size, edge in zip(x.shape[2:], window, strict=True) for n in (size // edge, edge)]
    order = (0, *range(2, 2 + len(tiled), 2), *range(3, 2 + len(tiled), 2), 1)
    return x.reshape(*x.shape[:2], *tiled).permute(order).reshape(-1, math.prod(window), x.shape[1])


def _from_windows(x: Tensor, window: Sequence[int], size: Sequence[int]) -> Tensor:
    dims = len(window)
    counts = [n // edge for n, edge in zip(size, window, strict=True)]
    order = (0, *[i for axis in range(1, dims + 1) for i in (axis, axis + dims)], -1)
    return (
        x.reshape(-1, *counts, *window, x.shape[2])
        .permute(order)
        .reshape(-1, *size, x.shape[2])
        .movedim(-1, 1)
    )
