"""A segmentation file with what its dataset says of it, and its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_slender.colours import class_colours, is_translucent
from nnunetv2_slender.comparison.scoring.labelling import Labelling, read_description
from nnunetv2_slender.datasets.reading import stem
from nnunetv2_slender.datasets.sidecars import with_sidecar
from nnunetv2_slender.datasets.spacings import Spacings
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.guidance.meshes.model import MAX_TRIANGLES, Model, Surface
from nnunetv2_slender.guidance.meshes.surface import count_triangles, mask_surface


@dataclass(frozen=True)
class Segmentation:
    """`ids` is ``(z, y, x)``. The voxel ``(x, y, z)`` lies at ``origin + axes @ (x, y, z)``, in LPS."""

    ids: np.ndarray
    labelling: Labelling
    axes: np.ndarray
    origin: np.ndarray
    unit: str

    def mask(self, name: str) -> np.ndarray:
        return self.labelling.mask(self.ids, name)

    def model(self, smooth: bool = True) -> Model:
        """One surface for each class or region that is present."""
        names = [name for name in self.labelling.classes if self.mask(name).any()]
        if (count := sum(count_triangles(self.mask(name)) for name in names)) > MAX_TRIANGLES:
            raise SlenderError(
                f"The surfaces would have {count:,} triangles, past the limit of {MAX_TRIANGLES:,}. "
                "Crop the segmentation, or drop its specks with slender postprocess."
            )
        colours = class_colours(self.labelling.classes)
        members = {name: set(self.labelling.classes[name]) for name in names}
        surfaces = []
        for name in names:
            indices, faces = mask_surface(self.mask(name), smooth)
            axes = self.axes[:, ::-1]
            outward = faces if np.linalg.det(axes) > 0 else faces[:, ::-1]
            translucent = is_translucent(name) or any(other < members[name] for other in members.values())
            surfaces.append(
                Surface(name, self.origin + indices @ axes.T, outward, colours[name], translucent)
            )
        return Model(surfaces, self.unit)


def read_segmentation(
    path: Path,
    labels: Mapping[str, int] | None = None,
    threshold: float | None = None,
    spacing: Sequence[str] | None = None,
    unit: str | None = None,
) -> Segmentation:
    """What is not given comes from the file, or from a dataset.json near it."""
    if not path.is_file():
        raise SlenderError(f"{path} is not a file. Give one segmentation, such as case.nii.gz.")
    description = _description(path)
    named = labels or description.get("labels") or (None if threshold is None else {"1": 1})
    labelling = Labelling.named(named, threshold) if named else Labelling.found_in([path], [])
    image = replace(labelling, is_a_selection=bool(labels)).read(path)
    if not image.is_volume or 1 in image.size:
        raise SlenderError(f"{path} is a flat picture. A surface needs a volume.")
    ids = image.pixels[..., 0]
    if not any(labelling.mask(ids, name).any() for name in labelling.classes):
        raise SlenderError(f"{path} holds only background, so it has no surface.")

    # A dataset's "px" says that it has no spacing, so it is not the unit of one given now.
    stated = None if spacing and description.get("unit") == "px" else description.get("unit")
    case = stem(path)
    spacings = Spacings(spacing, unit or stated, [case])
    geometry = spacings.applied(case, path, with_sidecar(case, path, image)).geometry
    assert geometry
    axes = np.reshape(geometry.direction, (3, 3)) * geometry.spacing
    return Segmentation(ids, labelling, axes, np.array(geometry.origin), str(spacings.unit))


def _description(path: Path) -> dict[str, Any]:
    """nnU-Net keeps a dataset.json beside predictions, above labels, and two above a fold's predictions."""
    folder = path.absolute().parent
    places = [folder, *folder.parents][: 3 if folder.name == "validation" else 2]
    found = next(filter(Path.is_file, (place / "dataset.json" for place in places)), None)
    return read_description(found) if found else {}
