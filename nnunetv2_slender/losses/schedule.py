"""The weight of the contour loss over a training (Liu et al. 2025, Eq. 7)."""

import math


def contour_weight(progress: float, maximum: float = 0.3) -> float:
    """``β = maximum / (1 + exp(-10 (progress - 0.5)))``, where progress runs from 0 to 1.

    It starts near zero because the contours of an untrained network give no useful direction.
    """
    return maximum / (1 + math.exp(-10 * (progress - 0.5)))
