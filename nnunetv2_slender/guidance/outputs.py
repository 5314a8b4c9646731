"""Outputs replace nothing unasked, and appear whole or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnunetv2_slender.errors import SlenderError


def check_free(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    for index, path in enumerate(outputs):
        if path.resolve() in {other.resolve() for other in (*inputs, *outputs[:index])}:
            raise SlenderError(f"{path} is also an input or another output. Choose another name.")
        if path.is_dir():
            raise SlenderError(f"{path} is a folder. Choose another name.")
        if path.exists() and not overwrite:
            raise SlenderError(f"{path} exists. Choose another name, or add --overwrite.")


@contextmanager
def staged(*paths: Path) -> Iterator[list[Path]]:
    """Names to write under until all went well. They keep their endings, which choose a video's format."""
    partials = [path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield partials
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)
