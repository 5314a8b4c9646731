"""The colour in which each class is drawn."""

import re
from collections.abc import Iterable
from itertools import cycle

from nnunetv2_slender.classes import structure

type Colour = tuple[int, int, int]

_ANATOMY = {
    "kidney": (185, 168, 154),
    "tumour": (240, 200, 48),
    "vein": (61, 155, 255),
    "artery": (255, 64, 64),
}
# The first stands out on retinas, roads and grey alike. None is close to one of the above.
_OTHERS = [(0, 255, 200), (255, 90, 220), (150, 230, 40), (255, 140, 0), (160, 120, 255), (0, 150, 130)]


def class_colours(names: Iterable[str]) -> dict[str, Colour]:
    """Arteries are red and veins blue, whatever their ids."""
    others, anatomy = cycle(_OTHERS), _ANATOMY.copy()
    return {name: anatomy.pop(kind) if (kind := _kind(name)) in anatomy else next(others) for name in names}


def is_translucent(name: str) -> bool:
    """Whether the class would hide those inside it."""
    return _kind(name) == "kidney"


def _kind(name: str) -> str:
    """Without its side and number, as in "kidney_left" or "Vein.001"."""
    words = re.findall(r"[^\W\d_]+", name.casefold())
    return structure(" ".join(word for word in words if word not in ("left", "right", "l", "r")))
