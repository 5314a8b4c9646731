"""One case's heat maps, back on its own grid."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nnunetv2_slender.datasets.images import Image
from nnunetv2_slender.datasets.orientation import Reorientation, convert_to_reader_layout
from nnunetv2_slender.prediction.predictor import Predictor
from nnunetv2_slender.prediction.probing import Probe, resized


@dataclass(frozen=True)
class HeatMaps:
    """All arrays are ``(z, y, x)``, with the axes of the image's file. A 2D image is one slice."""

    #: With the channels last.
    pixels: np.ndarray
    spacing: list[float]
    masks: dict[str, np.ndarray]
    probabilities: dict[str, np.ndarray]
    grad_cams: dict[str, np.ndarray]
    layer: str
    #: By the axis's name. Empty for a network without the CMR U-Net's attention.
    attention: dict[str, np.ndarray]


def heat_maps(predictor: Predictor, image: Image, names: Collection[str], layer: str | None) -> HeatMaps:
    nnunet, labelling = predictor.nnunet, predictor.trained.labelling
    probe, prepared = Probe(nnunet, layer), predictor.prepare(image)
    outputs = {name: i + (not labelling.has_regions) for i, name in enumerate(labelling.classes)}
    cams, attention = probe.maps(prepared.data, {name: outputs[name] for name in names})
    reorientation = predictor.trained.get_reorientation(image)
    arrays = predictor.resampled(prepared, predictor.logits(prepared), probabilities=True)
    ids, probabilities = map(reorientation.inverse.apply, arrays)

    def restored(values: Tensor, outside: float) -> np.ndarray:
        """nnU-Net cuts off a border of zeros."""
        box = tuple(slice(*ends) for ends in prepared.properties["bbox_used_for_cropping"])
        uncropped = np.full(prepared.properties["shape_before_cropping"], outside, np.float32)
        uncropped[box] = resized(values, uncropped[box].shape).numpy()
        return reorientation.inverse.apply(uncropped.transpose(nnunet.plans_manager.transpose_backward))

    array, spacing = convert_to_reader_layout(image, Reorientation())
    file_axes = [reorientation.source_axes[axis] for axis in nnunet.plans_manager.transpose_forward]
    axes = {file_axes[axis]: weights for axis, weights in attention.items()}
    return HeatMaps(
        np.moveaxis(array, 0, -1),
        spacing,
        {name: labelling.mask(ids, name) for name in names},
        {name: probabilities[outputs[name]] for name in names},
        {name: restored(own, 0) for name, own in cams.items()},
        probe.layer,
        {"zyx"[axis]: restored(axes[axis], np.nan) for axis in sorted(axes)},
    )
