"""Arrays in, numbers out. Nothing here reads files or imports torch.

Masks are 2D or 3D arrays whose non-zero voxels are foreground. NaN means that a figure does not apply.
"""

from nnunetv2_slender.metrics.overlap import Confusion, dice
from nnunetv2_slender.metrics.ranking import Ranking
from nnunetv2_slender.metrics.skeleton import skeleton
from nnunetv2_slender.metrics.surface import SurfaceDistances, surface_distances
from nnunetv2_slender.metrics.topology import betti_numbers, cldice

__all__ = [
    "Confusion",
    "Ranking",
    "SurfaceDistances",
    "betti_numbers",
    "cldice",
    "dice",
    "skeleton",
    "surface_distances",
]
