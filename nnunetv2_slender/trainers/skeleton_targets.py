"""The target of the Skeleton Recall loss, computed by nnU-Net's data loaders after augmentation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from scipy import ndimage

from nnunetv2_slender.metrics import skeleton
from nnunetv2_slender.metrics.masks import bounding_box

DILATION_RADIUS = 2


def compute_dilated_skeleton(mask: np.ndarray) -> np.ndarray:
    """Return the part of `mask` that is within `DILATION_RADIUS` voxels of its skeleton."""
    result, box = np.zeros_like(mask), bounding_box(mask)
    if mask[box].size:
        result[box] = mask[box] & ndimage.binary_dilation(skeleton(mask[box]), iterations=DILATION_RADIUS)
    return result


@dataclass
class SkeletonTargetTransform:
    """Appends the dilated skeletons to the deep supervision targets, since loaders return no other keys.

    Each region gets a separate channel. Classes do not overlap, so they share one.
    """

    class_count: int
    has_regions: bool

    def __call__(self, **sample: Any) -> dict[str, Any]:
        targets = sample["segmentation"]
        target = targets[0].numpy()
        if self.has_regions:
            skeletons = np.stack(
                [compute_dilated_skeleton(region != 0) for region in target[: self.class_count]]
            )
        else:
            skeletons = np.zeros_like(target, dtype=bool)
            for label in range(1, 1 + self.class_count):
                skeletons[0] |= compute_dilated_skeleton(target[0] == label)
        return sample | {"segmentation": [*targets, torch.from_numpy(skeletons)]}


@contextmanager
def append_transform(trainer: Any, transform: SkeletonTargetTransform) -> Iterator[None]:
    """Append `transform` to the pipelines that `trainer` builds, even if a subclass replaces their hooks."""

    def build_pipeline(hook: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        pipeline = hook(*arguments, **options)
        pipeline.transforms.append(transform)
        return pipeline

    with ExitStack() as patches:
        for name in ("get_training_transforms", "get_validation_transforms"):
            patches.enter_context(
                patch.object(trainer, name, partial(build_pipeline, getattr(trainer, name)))
            )
        yield
