"""Losses for thin structures. They need PyTorch, not nnU-Net."""

from nnunetv2_slender.losses.contour import contour, contour_loss
from nnunetv2_slender.losses.schedule import contour_weight
from nnunetv2_slender.losses.skeleton_recall import skeleton_recall_loss

__all__ = ["contour", "contour_loss", "contour_weight", "skeleton_recall_loss"]
