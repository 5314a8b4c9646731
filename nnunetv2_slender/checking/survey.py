"""Looking at a sample of a dataset's cases: their classes' widths, and what the plans would do to them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.checking.blocks import MOST_VOXELS, Block, blocks
from nnunetv2_slender.checking.raw import RawDataset
from nnunetv2_slender.checking.scratch import plan_in
from nnunetv2_slender.checking.sheet import ContactSheet
from nnunetv2_slender.datasets.orientation import (
    NATURAL_IMAGE_READER,
    RAS_READERS,
    convert_to_reader_layout,
    get_reader_reorientation,
)
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.planning.plans import (
    choose_configuration,
    has_same_reader,
    read_fingerprint,
    read_plans,
)
from nnunetv2_slender.planning.topology import Configuration
from nnunetv2_slender.progress import Progress, no_progress

STOCK_PLANS = "nnUNetPlans"


@dataclass(frozen=True)
class Planned:
    plans: dict[str, Any]
    name: str
    configuration: Configuration
    #: Of every case, in the order of their names.
    spacings: Sequence[Sequence[float]]
    #: False if `spacings` were extracted with another reader, and may have another axis order.
    has_same_reader: bool
    #: False if it was planned only for this check.
    is_stored: bool

    @classmethod
    def of(cls, raw: RawDataset, plans: str, configuration: str | None) -> Planned | None:
        """None for pictures without plans, since nnU-Net's own never resample them."""
        stored = directories.find_datasets(raw.directory.name, (directories.PREPROCESSED,))
        if plans != STOCK_PLANS or (stored and (stored[0] / f"{plans}.json").exists()):
            return cls._read(directories.preprocessed_dataset(raw.directory.name), plans, configuration, True)
        if not raw.read(next(iter(raw.cases)), allow_reorientation=True)[0].is_volume:
            if configuration not in (None, "2d"):
                raise SlenderError(f"Pictures have only the configuration 2d, not {configuration!r}.")
            return None
        with tempfile.TemporaryDirectory() as scratch:
            return cls._read(plan_in(Path(scratch), raw.directory, "--no_pp"), plans, configuration, False)

    @classmethod
    def _read(cls, folder: Path, name: str, configuration: str | None, is_stored: bool) -> Planned:
        plans, fingerprint = read_plans(folder, name, "-p"), read_fingerprint(folder)
        return cls(
            plans,
            *choose_configuration(plans, configuration),
            fingerprint["spacings"],
            has_same_reader(fingerprint, plans),
            is_stored,
        )


@dataclass(frozen=True)
class Survey:
    cases: Sequence[str]
    kind: str
    is_volume: bool
    has_spacing: bool
    #: Some labels were too large to be measured whole.
    is_cut: bool
    blocks: Sequence[Block]
    sheet: ContactSheet

    @classmethod
    def of(
        cls, raw: RawDataset, planned: Planned | None, count: int, progress: Progress = no_progress
    ) -> Survey:
        cases, sheet = _sample(raw, planned, count), ContactSheet(raw.labelling.classes)
        found: list[Block] = []
        is_cut, reader = False, planned.plans["image_reader_writer"] if planned else NATURAL_IMAGE_READER
        for case in progress(cases, "Reading"):
            image, label = raw.read(case, allow_reorientation=reader in RAS_READERS)
            sheet.add(case, image, label.pixels[..., 0])
            reorientation = get_reader_reorientation(reader, label.size, label.geometry)
            [ids], spacing = convert_to_reader_layout(label, reorientation)
            lengths = label.geometry.spacing[::-1] if label.geometry and not label.is_volume else spacing
            found += blocks(ids, spacing, [*spacing[: 3 - len(lengths)], *lengths], raw.labelling)
            is_cut |= ids.size > MOST_VOXELS
        return cls(cases, image.kind, image.is_volume, image.geometry is not None, is_cut, found, sheet)


def _sample(raw: RawDataset, planned: Planned | None, count: int) -> list[str]:
    """Spread evenly from the finest case to the coarsest, since those two are resampled most."""
    cases = list(raw.cases)
    if planned and len(planned.spacings) == len(cases):
        cases = [cases[i] for i in np.prod(planned.spacings, axis=1).argsort(kind="stable")]
    return sorted({cases[round(i)] for i in np.linspace(0, len(cases) - 1, min(count, len(cases)))})
