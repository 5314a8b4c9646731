"""Running a network at a coarser resolution, without losing a voxel.

Each block of voxels becomes the channels of one voxel, and the logits are spread out over the block again
(Shi et al. 2016). With blocks of 2, a network of the same width has a quarter of the work in 2D, and an
eighth in 3D.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, nn


def with_packing[Network: nn.Module](network: Network, block: Sequence[int]) -> Network:
    """Changes a network in place. It needs ``prod(block)`` times the input and the output channels."""
    forward = vars(network).pop("forward", None) or partial(type(network).forward, network)
    vars(network).update(forward_packed=forward, packing=tuple(block))
    network_class: type = type(network)
    network.__class__ = _get_packed_class(network_class)
    return network


class _PackedNetwork(nn.Module):
    """Overrides `forward` in the class, which nnU-Net's streaming predictor inspects.

    If it finds a stock U-Net's `forward` there, it applies the output layer itself and skips the unpacking.
    """

    unpacked_class: type[nn.Module]
    forward_packed: Callable[[Tensor], Any]
    packing: tuple[int, ...]

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        logits = self.forward_packed(pack(x, self.packing))
        if isinstance(logits, Tensor):
            return unpack(logits, self.packing)
        return [unpack(output, self.packing) for output in logits]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot import a generated class by name."""
        return _allocate_packed_network, (self.unpacked_class,), self.__getstate__()


@cache
def _get_packed_class(network_class: type) -> Any:
    name = f"Packed{network_class.__name__}"
    return type(name, (_PackedNetwork, network_class), {"unpacked_class": network_class})


def _allocate_packed_network(network_class: type) -> nn.Module:
    return object.__new__(_get_packed_class(network_class))


def pack(x: Tensor, block: Sequence[int]) -> Tensor:
    """``pixel_unshuffle``, in 3D too and with a factor for each axis."""
    pairs = [n for size, factor in zip(x.shape[2:], block, strict=True) for n in (size // factor, factor)]
    end = 2 + len(pairs)
    blocks = x.reshape(*x.shape[:2], *pairs).permute(0, 1, *range(3, end, 2), *range(2, end, 2))
    return blocks.flatten(1, 1 + len(block))


def unpack(x: Tensor, block: Sequence[int]) -> Tensor:
    dims = len(block)
    interleaved = [axis for a in range(2, 2 + dims) for axis in (a + dims, a)]
    size = [n * factor for n, factor in zip(x.shape[2:], block, strict=True)]
    return x.unflatten(1, (-1, *block)).permute(0, 1, *interleaved).reshape(len(x), -1, *size)
