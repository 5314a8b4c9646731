"""What the losses share: their arguments, and their mean over classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

type ClassWeights = Tensor | Sequence[float] | None


def check_shapes(probabilities: Tensor, target: Tensor, class_weights: ClassWeights) -> None:
    shape = tuple(probabilities.shape)
    if len(shape) not in (4, 5) or target.shape != shape:
        raise ValueError(
            "Expected two tensors of one shape, (batch, classes, *spatial) in 2D or 3D, "
            f"but got {shape} and {tuple(target.shape)}"
        )
    if class_weights is not None and len(class_weights) != shape[1]:
        raise ValueError(f"Expected {shape[1]} class weights, but got {len(class_weights)}")


def mean_ratio(error: Tensor, scale: Tensor, class_weights: ClassWeights) -> Tensor:
    """The weighted mean of ``error / scale`` over the classes whose scale is not 0. Without any, 0."""
    # Absent classes get weight 0 rather than being indexed out, which would stall a GPU.
    present = scale > 0
    weights = present.to(error.dtype)
    if class_weights is not None:
        weights = weights * torch.as_tensor(class_weights, dtype=error.dtype, device=weights.device)
    total = weights.sum()
    return (weights * error / scale.where(present, 1)).sum() / total.where(total > 0, 1)
