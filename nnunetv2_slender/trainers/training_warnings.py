"""Warnings about a training that runs without error but does not learn."""

import math
from collections.abc import Iterable, Iterator, Sequence


def describe_stalled_classes(
    class_names: Iterable[str], dice_by_epoch: Sequence[Sequence[float]], epoch_count: int
) -> Iterator[str]:
    """Yield a warning for each class whose validation Dice has now been 0 for too many epochs."""
    max_zero_epochs = min(20, max(5, epoch_count // 4))
    for name, dice in zip(class_names, zip(*dice_by_epoch, strict=True), strict=True):
        if has_just_stalled(dice, max_zero_epochs):
            yield (
                f"WARNING: the Dice of {name!a} has been 0 for {max_zero_epochs} epochs. Check that the "
                "training cases have this label. If it is rare or thin, try a higher class weight or AdamW."
            )


def has_just_stalled(dice: Sequence[float], max_zero_epochs: int) -> bool:
    """Return whether the last score completes the first run of `max_zero_epochs` consecutive zeros."""
    zero_count = 0
    for epoch, score in enumerate(dice):
        if not math.isnan(score):  # NaN means that the class was neither present nor predicted.
            zero_count = zero_count + 1 if score == 0 else 0
            if zero_count == max_zero_epochs:
                return epoch == len(dice) - 1
    return False
