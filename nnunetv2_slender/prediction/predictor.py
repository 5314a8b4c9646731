"""nnU-Net's predictor in its three stages, on images in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.data_iterators import PreprocessAdapterFromNpy
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape

from nnunetv2_slender.comparison.runs import Run
from nnunetv2_slender.cpu_threads import configure_cpu_threads
from nnunetv2_slender.datasets.formats.limits import MAX_VOXELS
from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.orientation import convert_to_reader_layout
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.planning.spacing import resolve_target_spacing
from nnunetv2_slender.prediction.trained import Trained
from nnunetv2_slender.quiet import quietly
from nnunetv2_slender.workspace.nnunet_compat import nnUNetPredictor


@dataclass(frozen=True)
class Prepared:
    image: Image
    #: Transposed, cropped, normalised and resampled.
    data: torch.Tensor
    properties: dict[str, Any]


class Predictor:
    def __init__(self, trained: Trained, device: str, mirroring: bool = True):
        self.trained = trained
        configure_cpu_threads()
        try:
            with quietly():
                self.nnunet = nnUNetPredictor(
                    use_mirroring=mirroring, device=torch.device(device), allow_tqdm=False
                )
                self.nnunet.initialize_from_trained_model_folder(
                    str(trained.run.directory), trained.folds, trained.checkpoint_filename
                )
        except Exception as error:  # such as a damaged checkpoint, or a trainer that is not installed
            raise SlenderError(f"Cannot load {trained.run.directory}: {error}") from error
        self.first_stage = None
        if stage := self.nnunet.configuration_manager.previous_stage_name:
            run = Run(trained.run.directory.with_name("__".join([*trained.run.parts[:2], stage])))
            self.first_stage = Predictor(Trained.of(run, None, trained.checkpoint), device, mirroring)

    def prepare(self, image: Image) -> Prepared:
        nnunet = self.nnunet
        array, spacing = convert_to_reader_layout(image, self.trained.get_reorientation(image))
        transpose = nnunet.plans_manager.transpose_forward
        source_spacing = [spacing[axis] for axis in transpose]
        target_spacing = resolve_target_spacing(nnunet.configuration_manager.spacing, source_spacing)
        resampled_shape = np.take(array.shape[1:], transpose) * np.divide(source_spacing, target_spacing)
        if resampled_shape.round().min() < 1:
            raise SlenderError(
                f"Resampling from spacing {source_spacing} to the model's spacing {list(target_spacing)} "
                "leaves an axis with no voxels. Check the image's spacing."
            )
        if (voxels := len(array) * resampled_shape.prod()) > MAX_VOXELS:
            raise SlenderError(
                f"At the model's spacing it has {voxels:,.0f} voxels, past the limit of {MAX_VOXELS:,}. "
                "Check its spacing, or cut it into tiles."
            )
        coarse = None
        if first := self.first_stage:
            prepared = first.prepare(image)
            # Signed, because nnU-Net marks what it crops with -1.
            coarse = [first.resampled(prepared, first.logits(prepared))[0][None].astype(np.int32)]
        managers = (nnunet.plans_manager, nnunet.dataset_json, nnunet.configuration_manager)
        case = next(PreprocessAdapterFromNpy([array], coarse, [{"spacing": spacing}], None, *managers))
        return Prepared(image, case["data"], case["data_properties"])

    def logits(self, prepared: Prepared) -> torch.Tensor:
        try:
            logits = self.nnunet.predict_logits_from_preprocessed_data(prepared.data)
        except RuntimeError as error:  # It has run out of memory, or has found inf.
            raise SlenderError(f"nnU-Net's predictor failed: {error}") from error
        if logits.max().isnan():  # nnU-Net would take that for background.
            raise SlenderError("The network's output is NaN. Its weights may be damaged.")
        return logits

    def resampled(
        self, prepared: Prepared, logits: torch.Tensor, probabilities: bool = False
    ) -> tuple[np.ndarray, ...]:
        """The ids, and the probabilities if asked for, with the axes that nnU-Net's reader gave the image."""
        nnunet = self.nnunet
        managers = (nnunet.plans_manager, nnunet.configuration_manager, nnunet.label_manager)
        result = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *managers, prepared.properties, probabilities, torch.get_num_threads()
        )
        return result if probabilities else (result,)

    def restore_orientation(self, array: np.ndarray, image: Image) -> np.ndarray:
        """Convert the last three axes of `array` from the reader's to those of `image`."""
        return self.trained.get_reorientation(image).inverse.apply(array)
