"""One case's files, read into aligned masks with their spacing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.datasets.images import Geometry, Image, check_aligned
from nnunetv2_slender.datasets.masks import read_fov
from nnunetv2_slender.datasets.orientation import reorient_like
from nnunetv2_slender.datasets.reading import TIFF_ENDINGS, stem
from nnunetv2_slender.datasets.sidecars import checked_spacing, read_sidecar
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.metrics.masks import spatial_axes

#: Filename suffixes of the files that nnU-Net saves beside its mask.
PROBABILITY_SUFFIXES = (".npz", ".b2nd")
PROPERTIES_SUFFIXES = ("_properties.json", ".pkl")


@dataclass(frozen=True)
class Protocol:
    """How cases are scored. What is None follows from their files."""

    labelling: Labelling
    unit: str | None = None
    spacing: Sequence[float] | None = None
    tolerance: float | None = None
    #: nnU-Net made the predictions. They lie on their labels' grid whatever the headers say, and
    #: probabilities that do not give their mask are left over from an earlier training.
    by_nnunet: bool = False


@dataclass(frozen=True)
class CaseFiles:
    name: str
    prediction: Path
    reference: Path
    fov: Path | None = None

    @property
    def probabilities(self) -> Path | None:
        return _find_newest(self.prediction, PROBABILITY_SUFFIXES)

    @property
    def properties(self) -> Path | None:
        """The image properties that nnU-Net saves with the probabilities."""
        return _find_newest(self.prediction, PROPERTIES_SUFFIXES)

    @property
    def sidecar(self) -> Path | None:
        """The file with a picture's or a TIFF stack's spacing. gt_segmentations lack it, but raw has it."""
        own = _beside(self.reference, ".json")
        dataset = self.reference.absolute().parent.parent
        roots = (dataset, *directories.find_datasets(dataset.name, (directories.RAW,)))
        places = [root / "spacings" / own.name for root in roots]
        if self.reference.suffix.lower() in TIFF_ENDINGS:
            kinds = ("labelsTr", "imagesTr", "labelsTs", "imagesTs")
            places += [own, *(root / kind / own.name for root in roots for kind in kinds)]
            places.append(_beside(self.prediction, ".json"))
        return next(filter(Path.exists, places), None)


@dataclass(frozen=True)
class Case:
    """The arrays have the prediction's axes, z first. `scored` masks the voxels that count; None is all."""

    prediction: np.ndarray
    reference: np.ndarray
    scored: np.ndarray | None
    spacing: tuple[float, ...]
    unit: str
    geometry: Geometry | None

    @property
    def coarsest_spacing(self) -> float:
        return max(self.spacing[axis] for axis in spatial_axes(self.reference.shape))

    def masks(self, labelling: Labelling, name: str) -> tuple[np.ndarray, np.ndarray]:
        prediction, reference = labelling.mask(self.prediction, name), labelling.mask(self.reference, name)
        if self.scored is not None:
            prediction &= self.scored
            reference &= self.scored
        return prediction, reference


def read_case(files: CaseFiles, protocol: Protocol) -> Case:
    labelling = protocol.labelling
    reference, prediction = labelling.read(files.reference), labelling.read_prediction(files.prediction)
    # nnU-Net writes a mask in the orientation of the image, which may differ from the label's.
    reference = reorient_like(reference, prediction)
    if protocol.by_nnunet:
        prediction = replace(prediction, geometry=None)
    check_aligned(files.prediction, prediction, files.reference, reference)
    scored = None if labelling.ignore is None else reference.pixels[..., 0] != labelling.ignore
    if files.fov:
        fov = reorient_like(read_fov(files.fov), reference)
        check_aligned(files.fov, fov, files.reference, reference)
        if not fov.pixels.any():
            raise SlenderError(f"{files.fov} is empty. A field of view is the bright part of its mask.")
        scored = (fov.pixels[..., 0] > 0) & (True if scored is None else scored)
    geometry = reference.geometry or prediction.geometry
    spacing = _spacing(files, protocol, reference, geometry)
    return Case(
        prediction.pixels[..., 0],
        reference.pixels[..., 0],
        scored,
        spacing or (1.0,) * len(reference.size),
        (protocol.unit or "mm") if spacing else "voxels" if reference.is_volume else "px",
        geometry,
    )


def _spacing(
    files: CaseFiles, protocol: Protocol, image: Image, geometry: Geometry | None
) -> tuple[float, ...]:
    """In the order of the array's axes, or empty if nothing states it."""
    if protocol.spacing:
        return checked_spacing(protocol.spacing, "--spacing", files.reference, image)
    if (sidecar := files.sidecar) and (image.is_volume or sidecar.parent.name == "spacings"):
        spacing = read_sidecar(sidecar, files.reference, image)
        # Beside a prediction, nnU-Net writes ones if it knew no spacing.
        if sidecar.parent != files.prediction.parent or spacing != (1, 1, 1):
            return spacing
    return geometry.in_unit(protocol.unit or "mm").spacing[::-1] if geometry and image.is_volume else ()


def _find_newest(mask: Path, suffixes: Sequence[str]) -> Path | None:
    existing = [path for suffix in suffixes if (path := _beside(mask, suffix)).exists()]
    return max(existing, key=lambda path: path.stat().st_mtime, default=None)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(stem(path) + suffix)
