"""Winograd's convolution F(4, 3), after Lavin and Gray 2016 (doi:10.1109/CVPR.2016.435).

Along one axis, four outputs of a kernel g over six inputs d are ``Aᵀ((G g) ⊙ (Bᵀ d))``: six products instead
of twelve. That is a quarter of the arithmetic in 2D, and an eighth in 3D.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunetv2_slender.architectures.fast.layout import dense, empty_like, voxels
from nnunetv2_slender.architectures.fast.patches import Geometry

TILE = 4
# A slab is transformed, multiplied and transformed back while it is in the cache.
_SLAB_VALUES_PER_THREAD = 2**18
_FEWEST_TILES_IN_A_SLAB = 256
# The transforms are passes over memory, which only so many channels make up for. Wider vectors need more.
_NARROWEST = {"AVX2": 24, "AVX512": 96}.get(torch.backends.cpu.get_cpu_capability(), math.inf)


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial at five points and at infinity. These round less than the usual 1 and 2."""
    points = np.array([0, 1, -1, 2, -2]) / math.sqrt(2)
    return np.vstack((np.vander(points, count, increasing=True), np.eye(count)[-1]))


_A, _G, _BT = _powers(TILE), _powers(3), np.linalg.inv(_powers(TILE + 2)).T.round(12)


class _Sums(NamedTuple):
    """A sparse matrix, in the form that ``embedding_bag`` multiplies in one vectorised pass."""

    rows: Tensor
    starts: Tensor
    factors: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, factors: np.ndarray) -> _Sums:
        """Each sum runs over the last axis."""
        rows, factors = np.broadcast_arrays(rows, factors)
        used = factors != 0
        starts = np.append(0, used.sum(axis=-1).cumsum())
        return cls(
            *map(torch.from_numpy, (rows[used].astype("i4"), starts.astype("i4"), factors[used].astype("f4")))
        )

    def __call__(self, table: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.rows,
            table,
            self.starts,
            mode="sum",
            per_sample_weights=self.factors,
            include_last_offset=True,
        )


def _tile_count(length: int, dilation: int) -> int:
    return dilation * math.ceil(length / (TILE * dilation))


@lru_cache(256)
def _into_tiles(lines: int, length: int, first: int, covered: int, dilation: int, halo: bool) -> _Sums:
    """From ``(lines, length)`` to ``(6, lines, tiles)``: Bᵀ of tiles with their halo, or A of bare ones."""
    matrix = _BT if halo else _A
    block, phase = np.divmod(np.arange(_tile_count(covered, dilation))[:, None], dilation)
    place = first + phase + dilation * (TILE * block + np.arange(matrix.shape[1]) - halo)
    is_inside = (place >= 0) & (place < length)
    return _Sums.of(np.arange(lines)[:, None, None] * length + place, matrix[:, None, None] * is_inside)


@lru_cache(256)
def _out_of_tiles(lines: int, length: int, dilation: int) -> _Sums:
    """From ``(6, lines, tiles)`` to ``(lines, length)``, by Aᵀ."""
    tiles = _tile_count(length, dilation)
    block, within, phase = np.unravel_index(np.arange(length), (tiles // dilation, TILE, dilation))
    rows = np.arange(len(_A) * lines * tiles).reshape(-1, lines, tiles)[..., block * dilation + phase]
    return _Sums.of(np.moveaxis(rows, 0, -1), _A.T[within])


class _Slab(NamedTuple):
    """Of ``(batch, *spatial, channels)``: some whole samples, or a part of one along its first axis."""

    samples: slice
    start: int
    stop: int
    dilation: int

    def of(self, x: Tensor) -> Tensor:
        return x[self.samples, self.start : self.stop]

    def transformed(self, x: Tensor, halo: bool) -> Tensor:
        """``(points, tiles, channels)``"""
        margin = min(self.start, self.dilation)
        x = x[self.samples, self.start - margin : self.stop + self.dilation]
        lines, *size, channels = x.shape
        for axis, length in enumerate(size):
            first, covered = (0, length) if axis else (margin, self.stop - self.start)
            x = _into_tiles(lines, length, first, covered, self.dilation, halo)(x.view(lines * length, -1))
            lines = len(x)
        return x.view(len(_A) ** len(size), -1, channels)

    def restored(self, products: Tensor, shape: torch.Size) -> Tensor:
        y = products.flatten(0, 1)
        for length in shape[-2:0:-1]:
            lines = len(y) // len(_A) // _tile_count(length, self.dilation)
            y = _out_of_tiles(lines, length, self.dilation)(y).view(lines, -1)
        return y.view(shape)


def _slabs(x: Tensor, dilation: int) -> Iterator[_Slab]:
    batch, length, *others, channels = x.shape
    cached = _SLAB_VALUES_PER_THREAD * torch.get_num_threads() // channels
    count = max(cached, _FEWEST_TILES_IN_A_SLAB * TILE ** (x.ndim - 2))
    thickness = TILE * _tile_count(math.ceil(count / math.prod(others)), dilation)
    together = max(1, thickness // length)
    for sample in range(0, batch, together):
        for start in range(0, length, thickness):
            yield _Slab(slice(sample, sample + together), start, min(start + thickness, length), dilation)


@cache
def _g(dims: int) -> Tensor:
    """G along every axis. The point of the last axis varies slowest, as in a transformed slab."""
    g = reduce(np.kron, [_G] * dims).reshape(*[len(_G)] * dims, -1)
    return torch.from_numpy(g.transpose(*range(dims)[::-1], dims).reshape(-1, 3**dims).astype("f4"))


def _transformed(weight: Tensor, g: Tensor) -> Tensor:
    """``(points, outputs, inputs)``"""
    return torch.bmm(g.expand(len(weight), -1, -1), weight.flatten(2).mT).transpose(0, 1)


def pays(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether it can take the place of this convolution, and is faster."""
    outputs, inputs, *kernel = weight.shape
    gap = geometry.dilation[-1]
    if kernel not in ([3, 3], [1, 3, 3], [3, 3, 3]) or max(geometry.stride) > 1:
        return False
    if set(geometry.dilation) != {gap} or list(geometry.padding) != [size // 2 * gap for size in kernel]:
        return False
    dims = kernel.count(3)
    tiles, width = x.numel() / inputs / TILE**dims, 2 * inputs * outputs / (inputs + outputs)
    # In 2D the weight gradient gains most. Few tiles do not make up for transforming the weights.
    narrowest = _NARROWEST * (2 if dims == 2 and not torch.is_grad_enabled() else 1)
    return width >= narrowest and tiles >= max(16, 2**13 / width)


def _samples(x: Tensor, dims: int) -> Tensor:
    """``(batch, *spatial, channels)``. Slices count as samples if the kernel does not span them."""
    return voxels(x).view(-1, *x.shape[-dims:], x.shape[1])


class Convolution(torch.autograd.Function):
    """On channels-last float32, without a stride, and padded to keep the size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation, dims = dilation, weight.shape[2:].count(3)
        kernels, y = _transformed(weight, _g(dims)).mT, empty_like(x, len(weight))
        source, target = _samples(x, dims), _samples(y, dims)
        for slab in _slabs(source, dilation):
            own = slab.of(target)
            result = slab.restored(slab.transformed(source, halo=True) @ kernels, own.shape)
            torch.add(result, 0 if bias is None else bias, out=own)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # x's gradient is a convolution too, with the kernel mirrored. The weight's shares its transform.
        x, weight = ctx.saved_tensors
        gradient, dims = dense(gradient), weight.shape[2:].count(3)
        mirrored = _g(dims).flip(1)
        kernels = _transformed(weight, mirrored)
        of_x, of_kernels = empty_like(x, x.shape[1]), x.new_zeros(kernels.shape)
        source, features, target = (_samples(t, dims) for t in (gradient, x, of_x))
        for slab in _slabs(source, ctx.dilation):
            tiles, own = slab.transformed(source, halo=True), slab.of(target)
            own.copy_(slab.restored(tiles @ kernels, own.shape))
            of_kernels.baddbmm_(tiles.mT, slab.transformed(features, halo=False))
        of_weight = torch.bmm(mirrored.T.expand(len(weight), -1, -1), of_kernels.transpose(0, 1)).mT
        of_bias = voxels(gradient).sum(dim=0) if ctx.needs_input_grad[2] else None
        return of_x, of_weight.contiguous().view(weight.shape), of_bias, None
