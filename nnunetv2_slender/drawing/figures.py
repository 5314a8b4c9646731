"""Saving matplotlib's figures, in which users' names stay text."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from nnunetv2_slender import directories

_DPI = 100


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Of so many pixels. It is written as PNG when the block ends."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A letter that the font lacks shows as a box.
        yield (figure := Figure(figsize=(width / _DPI, height / _DPI), layout="constrained"))
        path.parent.mkdir(parents=True, exist_ok=True)
        directories.write_atomically(path, partial(figure.savefig, format="png", dpi=_DPI))
