"""The largest images that are read. Their headers are enough to refuse them."""

import math
from collections.abc import Sequence

from nnunetv2_slender.errors import SlenderError

MAX_VOXELS = 2**31  # all channels counted
MAX_PIXELS = 178_000_000  # nnU-Net reads pictures with Pillow, which refuses more


def check_size(size: Sequence[int], channels: int = 1) -> None:
    limit = min(MAX_VOXELS // channels, MAX_VOXELS if len(size) == 3 else MAX_PIXELS)
    if math.prod(size) > limit:
        raise SlenderError(f"its size {tuple(size)} is past the limit of {limit:,}. Cut it into tiles")
