"""A raw dataset as nnU-Net will find it, whoever made it."""

import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, StrictInt, ValidationError

from nnunetv2_slender import directories
from nnunetv2_slender.classes import label_ids
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.datasets.images import Image, check_aligned, distinct_values
from nnunetv2_slender.datasets.orientation import reorient_like
from nnunetv2_slender.datasets.reading import read_image, read_input
from nnunetv2_slender.datasets.sidecars import read_sidecar, with_sidecar
from nnunetv2_slender.errors import SlenderError, format_list


class _Files(BaseModel):
    images: list[str] = Field(min_length=1)
    label: str


class Description(BaseModel):
    channel_names: dict[int, str] = Field(
        min_length=1, validation_alias=AliasChoices("channel_names", "modality")
    )
    labels: dict[str, Any]
    numTraining: StrictInt
    file_ending: str
    unit: str = "mm"
    regions_class_order: list[int] | None = None
    #: Where the cases' files are, if not in imagesTr and labelsTr.
    dataset: dict[str, _Files] | None = None


@dataclass(frozen=True)
class RawDataset:
    directory: Path
    description: Description
    labelling: Labelling
    #: Each case's channels, and then its label.
    cases: dict[str, list[Path]]

    @classmethod
    def find(cls, dataset: str) -> RawDataset:
        folder = directories.raw_dataset(dataset)
        description = _read_description(folder / "dataset.json")
        cases = _listed_cases(folder, description.dataset or {}) or _cases(folder, description.file_ending)
        if len(cases) != description.numTraining:
            raise SlenderError(
                f"numTraining in {folder / 'dataset.json'} is {description.numTraining}, "
                f"but there are {len(cases)} cases."
            )
        return cls(folder, description, Labelling.named(description.labels), cases)

    def read(self, case: str, allow_reorientation: bool) -> tuple[Image, Image]:
        """Return its image and its label, which share one geometry in the dataset's unit.

        With `allow_reorientation`, the case's files may store one grid in different orientations.
        """
        *channels, path = self.cases[case]
        image, label = read_input(channels, allow_reorientation), read_image(path)
        if allow_reorientation:
            label = reorient_like(label, image)
        if image.channels != (named := len(self.description.channel_names)):
            raise SlenderError(f"{case} is {image.kind}, but dataset.json names {named}.")
        check_aligned(channels[0], image, path, label)
        remedy = "slender convert pairs turns such files into class ids."
        # nnU-Net reads a palette's colours, not its numbers.
        if label.channels > 1 or label.palette is not None:
            raise SlenderError(f"{path} is in colour, which nnU-Net cannot take as a label. {remedy}")
        known = {0, self.labelling.ignore, *self.labelling.ids}
        if strays := [value for value in distinct_values(label.pixels).tolist() if value not in known]:
            raise SlenderError(
                f"{path} has values that dataset.json lacks: {format_list(strays, 8)}. {remedy}"
            )

        if self.description.file_ending.startswith(".tif") or not image.is_volume:
            image = with_sidecar(case, channels[0], Image(image.pixels))  # nnU-Net reads no TIFF metadata.
        if (sidecar := self.directory / "spacings" / f"{case}.json").exists():
            image = image.with_spacing(read_sidecar(sidecar, path, image))
        return image, replace(label, geometry=image.geometry)


def _read_description(path: Path) -> Description:
    content = directories.read_json(path)
    if json.detect_encoding(path.read_bytes()) != "utf-8":
        raise SlenderError(f"nnU-Net cannot read {path}. Save it as UTF-8 without a byte-order mark (BOM).")
    try:
        description = Description.model_validate(content)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise SlenderError(f"{path} cannot be used. {format_list(problems, 3)}.") from None
    if description.labels.get("background") not in (0, "0"):
        raise SlenderError(f'The labels in {path} must map names to ids, and begin with "background": 0.')
    ids = sorted({i for name, value in description.labels.items() for i in label_ids(name, value)})
    if ids != list(range(len(ids))):
        raise SlenderError(f"The ids in {path} are {format_list(ids)}, but nnU-Net needs 0, 1, 2 and so on.")
    members = {name: label_ids(name, value) for name, value in description.labels.items()}
    if members.get("ignore", ids[-1:]) != ids[-1:]:
        raise SlenderError(f"The ignore label in {path} must have the highest id.")
    regions = len(members.keys() - {"background", "ignore"})
    if (
        any(len(own) > 1 for own in members.values())
        and len(description.regions_class_order or ()) != regions
    ):
        raise SlenderError(
            f"{path} has regions, so regions_class_order must give each of its {regions} an id."
        )
    return description


def _listed_cases(folder: Path, listed: dict[str, _Files]) -> dict[str, list[Path]]:
    return {
        case: [folder / os.path.expandvars(name) for name in (*files.images, files.label)]
        for case, files in listed.items()
    }


def _cases(folder: Path, file_ending: str) -> dict[str, list[Path]]:
    cases = defaultdict(list)
    for path in sorted((folder / "imagesTr").iterdir()):
        if path.name.endswith(file_ending):
            found = re.fullmatch(r"([^.].*)_\d{4}", path.name.removesuffix(file_ending))
            if not found:
                raise SlenderError(
                    f"nnU-Net would stumble over {path}. Its images are named CASE_0000{file_ending}."
                )
            cases[found[1]].append(path)
    if not cases:
        raise SlenderError(
            f"{folder / 'imagesTr'} has no file of dataset.json's file_ending, {file_ending!r}."
        )
    labels = {case: folder / "labelsTr" / f"{case}{file_ending}" for case in sorted(cases)}
    if missing := [path.name for path in labels.values() if not path.exists()]:
        raise SlenderError(f"{folder / 'labelsTr'} lacks {format_list(missing, 5)}.")
    return {case: [*cases[case], label] for case, label in labels.items()}
