"""How long loops let a command show their progress."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

#: Wraps a loop to show its progress, given the items and a title.
type Progress = Callable[[Collection[Any], str], Iterable[Any]]


def no_progress(items: Collection[Any], title: str) -> Iterable[Any]:
    return items
