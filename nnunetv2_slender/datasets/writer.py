"""Writing an nnU-Net raw dataset, whole or not at all."""

import re
import tempfile
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.datasets.images import Geometry, Image, write_image
from nnunetv2_slender.datasets.layout import Layout
from nnunetv2_slender.datasets.orientation import get_reader_reorientation, has_patient_orientation
from nnunetv2_slender.datasets.splits import grouped_splits
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.programs import usable_cores

_BYTES_AT_ONCE = 2**28  # of the images that are being written


@dataclass(frozen=True)
class Case:
    """An image with its class ids, which only a test case may lack. Cases of one group share a fold."""

    name: str
    image: Image
    label: Image | None
    fov: Image | None = None
    group: str | None = None
    is_test: bool = False
    second_observer: Image | None = None


@dataclass(frozen=True)
class WrittenDataset:
    directory: Path
    training_cases: int
    test_cases: int
    groups: int
    folds: int
    #: What the cases are, and their voxel size.
    kind: str
    #: The cases whose labels are all background.
    empty: Sequence[str]


@dataclass(frozen=True)
class Conversion:
    dataset: WrittenDataset
    #: What became of the values in the label files.
    labels: str
    notes: Sequence[str]


def new_dataset_folder(dataset_id: int, name: str) -> Path:
    """Where a new dataset goes, provided that its id is free."""
    if not 1 <= dataset_id <= 999:
        raise SlenderError(f"The id cannot be {dataset_id}. Choose from 1 to 999.")
    if not re.fullmatch(r"[\w-]+", name):
        raise SlenderError(f"The dataset cannot be named {name!r}. Use letters, digits, _ and -.")
    if taken := directories.find_datasets(str(dataset_id)):
        raise SlenderError(f"The id {dataset_id} is taken by {taken[0]}. Choose another --id.")
    return directories.root(directories.RAW) / f"Dataset{dataset_id:03d}_{name}"


def write_dataset(
    folder: Path,
    cases: Iterable[Case],
    labels: Mapping[str, int],
    channel_names: Sequence[str] | None = None,
    **description: Any,
) -> WrittenDataset:
    with DatasetWriter(folder, channel_names) as writer:
        for case in cases:
            writer.add(case)
        return writer.finish(labels, **description)


class DatasetWriter(ExitStack):
    """Writes cases while the next ones are read. Only `finish` makes the dataset appear."""

    def __init__(self, folder: Path, channel_names: Sequence[str] | None):
        super().__init__()
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = self.enter_context(tempfile.TemporaryDirectory(prefix=".slender-", dir=folder.parent))
        self._cores = min(usable_cores(), 8)
        self._threads = self.enter_context(ThreadPoolExecutor(self._cores))
        self._writing: deque[Future[None]] = deque()
        self._folder, self._staged = folder, Path(scratch, folder.name)
        self._channel_names = channel_names
        self._layout: Layout | None = None
        self._groups: dict[str, str] = {}
        self._test_groups: dict[str, str] = {}
        self._grids: list[tuple[tuple[int, ...], Geometry]] = []
        self._has_patient_orientation = False
        self._empty: list[str] = []

    def add(self, case: Case) -> None:
        self._layout = self._layout or Layout.of(case.name, case.image, self._channel_names)
        case = replace(case, image=self._layout.fitted(case.name, case.image))
        while len(self._writing) > min(self._cores, _BYTES_AT_ONCE // case.image.pixels.nbytes):
            self._writing.popleft().result()
        self._writing.append(self._threads.submit(_write_case, self._staged, case, self._layout.file_ending))
        (self._test_groups if case.is_test else self._groups)[case.name] = case.group or case.name
        if case.image.geometry:
            self._grids.append((case.image.size, case.image.geometry))
        if not case.is_test and min(case.image.size) > 1:
            self._has_patient_orientation |= has_patient_orientation(case.image)
        if case.label and not case.label.pixels.any():
            self._empty.append(case.name)

    def finish(
        self, labels: Mapping[str, int], unit: str | None = None, **description: Any
    ) -> WrittenDataset:
        for writing in self._writing:
            writing.result()
        groups, layout = self._groups, self._layout
        if not groups or layout is None:
            raise SlenderError("No case is left for training.")
        if groups.keys() <= set(self._empty):
            raise SlenderError("Every training label is empty. If you gave --threshold, lower it.")

        unit = (unit or "mm") if self._grids else "px"
        reader = layout.choose_reader(self._has_patient_orientation)
        content = layout.create_header(reader)
        content |= {"unit": unit, "labels": dict(labels), "numTraining": len(groups)}
        directories.write_json(self._staged / "dataset.json", content | description)
        if splits := grouped_splits(groups):
            directories.write_json(self._staged / "splits_final.json", splits)
        everyone = groups | self._test_groups
        if len(set(everyone.values())) < len(everyone):
            directories.write_json(self._staged / "groups.json", everyone)
        self._staged.rename(self._folder)

        kind = layout.kind
        if self._grids:
            median = np.median([_get_reader_spacing(reader, *grid) for grid in self._grids], axis=0)
            kind += f", median spacing {' x '.join(f'{n:.4g}' for n in median)} {unit}"
        return WrittenDataset(
            self._folder,
            len(groups),
            len(self._test_groups),
            len(set(groups.values())),
            len(splits),
            kind,
            self._empty,
        )


def _get_reader_spacing(reader: str, size: Sequence[int], geometry: Geometry) -> Sequence[float]:
    spacing = geometry.spacing[::-1]
    return get_reader_reorientation(reader, size, geometry).permute(spacing) if len(size) == 3 else spacing


def _write_case(dataset: Path, case: Case, file_ending: str) -> None:
    image, split = case.image, "Ts" if case.is_test else "Tr"
    is_one_file = not image.is_volume and image.channels == 3 and image.pixels.dtype == np.uint8
    channels = [image.pixels] if is_one_file else np.split(image.pixels, image.channels, axis=-1)
    files = {f"images{split}/{case.name}_{i:04d}": pixels for i, pixels in enumerate(channels)}
    for kind, mask in (("labels", case.label), ("fov", case.fov), ("observer2", case.second_observer)):
        if mask is not None:
            files[f"{kind}{split}/{case.name}"] = mask.pixels
    for name, pixels in files.items():
        (path := dataset / f"{name}{file_ending}").parent.mkdir(parents=True, exist_ok=True)
        # nnU-Net wants a label's geometry to equal its image's exactly.
        write_image(Image(pixels, image.geometry), path)
    if image.geometry and not image.is_volume:  # A picture's file cannot hold it.
        (dataset / "spacings").mkdir(exist_ok=True)
        directories.write_json(
            dataset / "spacings" / f"{case.name}.json", {"spacing": image.geometry.spacing[::-1]}
        )
