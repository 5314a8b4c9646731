"""A contact sheet, on which a label that is shifted, flipped or inverted shows at a glance."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.patches import Patch

from nnunetv2_slender.colours import class_colours
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.drawing.figures import saved_figure
from nnunetv2_slender.drawing.overlay import overlay

_WIDTH = 1800
_CAPTION = 30


class ContactSheet:
    """Each case is shown plain, and beside that with its label. Only thumbnails are kept."""

    def __init__(self, classes: Mapping[str, Sequence[int]]):
        self.classes = classes
        self.pairs: dict[str, np.ndarray] = {}

    def add(self, case: str, image: Image, ids: np.ndarray) -> None:
        side = _WIDTH // (4 if image.is_volume else 6)
        plain, labelled = (overlay(image, ids, classes, side) for classes in ({}, self.classes))
        gap = np.full((plain.height, 4, 3), 255, np.uint8)
        self.pairs[case] = np.hstack([np.asarray(plain), gap, np.asarray(labelled)])

    def save(self, path: Path) -> None:
        height, width = (max(pair.shape[axis] for pair in self.pairs.values()) for axis in (0, 1))
        columns = min(len(self.pairs), max(1, round(_WIDTH / width)))
        rows = -(-len(self.pairs) // columns)
        with saved_figure(path, columns * (width + 16), rows * (height + _CAPTION) + 2 * _CAPTION) as figure:
            for place, (case, pair) in enumerate(self.pairs.items(), 1):
                axes = figure.add_subplot(rows, columns, place)
                axes.imshow(pair)
                axes.set_title(case)
                axes.set_axis_off()
            colours = class_colours(self.classes)
            patches = [Patch(color="#" + bytes(colour).hex()) for colour in colours.values()]
            figure.legend(patches, list(colours), loc="outside lower center", ncols=6, frameon=False)
