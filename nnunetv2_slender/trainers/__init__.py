"""The trainers. nnU-Net's `-tr` finds every name here that starts with "nnUNetTrainer"."""

from nnunetv2_slender.trainers.base import SlenderTrainer
from nnunetv2_slender.trainers.optimizers import Recipe
from nnunetv2_slender.trainers.variants import (
    nnUNetTrainerBaseline,
    nnUNetTrainerBoT,
    nnUNetTrainerBoT_Base,
    nnUNetTrainerBoT_CFEB,
    nnUNetTrainerBoT_CFEB_HFIB,
    nnUNetTrainerBoT_HFIB,
    nnUNetTrainerCMR,
    nnUNetTrainerCMR_AAB,
    nnUNetTrainerCMR_NoBL,
    nnUNetTrainerCMR_NoCL,
    nnUNetTrainerCMR_NoGC,
    nnUNetTrainerContour,
    nnUNetTrainerDeepLabV3,
    nnUNetTrainerMedNeXt,
    nnUNetTrainerUNet_CMRB,
)

__all__ = [
    "Recipe",
    "SlenderTrainer",
    "nnUNetTrainerBaseline",
    "nnUNetTrainerBoT",
    "nnUNetTrainerBoT_Base",
    "nnUNetTrainerBoT_CFEB",
    "nnUNetTrainerBoT_CFEB_HFIB",
    "nnUNetTrainerBoT_HFIB",
    "nnUNetTrainerCMR",
    "nnUNetTrainerCMR_AAB",
    "nnUNetTrainerCMR_NoBL",
    "nnUNetTrainerCMR_NoCL",
    "nnUNetTrainerCMR_NoGC",
    "nnUNetTrainerContour",
    "nnUNetTrainerDeepLabV3",
    "nnUNetTrainerMedNeXt",
    "nnUNetTrainerUNet_CMRB",
]
