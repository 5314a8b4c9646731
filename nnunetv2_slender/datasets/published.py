"""Converting one of the papers' datasets, from the folders or archives that its publisher ships."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from nnunetv2_slender.datasets.archives import Unpacker, is_archive, unpacking
from nnunetv2_slender.datasets.catalogue import PublishedCase, PublishedSet
from nnunetv2_slender.datasets.fundus import field_of_view
from nnunetv2_slender.datasets.images import check_aligned
from nnunetv2_slender.datasets.labels import find_coding
from nnunetv2_slender.datasets.masks import read_fov
from nnunetv2_slender.datasets.pairing import is_junk
from nnunetv2_slender.datasets.reading import ending, read_image, read_input, stem
from nnunetv2_slender.datasets.spacings import Spacings
from nnunetv2_slender.datasets.writer import Case, Conversion, write_dataset
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.progress import Progress, no_progress

_DEEPEST_ARCHIVE = 2  # DRIVE comes as a zip of two zips.


def convert_published(
    kind: PublishedSet, sources: Sequence[Path], folder: Path, progress: Progress = no_progress
) -> Conversion:
    with unpacking(folder.parent) as unpacker:
        wanted = {key for c in kind.cases for key in (c.image, c.label, c.second_observer, c.fov) if key}
        files = _find(wanted, sources, unpacker)
        cases = _present_cases(kind, files, format_list(sources))
        labels = [files[key] for case in cases for key in (case.label, case.second_observer) if key in files]
        coding = find_coding(progress(labels, "Reading labels"), kind.labels, threshold=None)
        spacings = Spacings(None, "px" if kind.channels is None else "mm", ())

        def load(case: PublishedCase) -> Case:
            path = files[case.image]
            image, masks = read_input([path]), []
            for key, read in (
                (case.label, coding.read),
                (case.second_observer, coding.read),
                (case.fov, read_fov),
            ):
                masks.append(mask := read(files[key]) if key in files else None)
                if key and mask:
                    check_aligned(path, image, files[key], mask)
            label, second, fov = masks
            if kind.surround:
                fov = field_of_view(image, kind.surround)
            image = spacings.applied(case.name, path, image)
            return Case(case.name, image, label, fov, case.person, case.is_test, second)

        loaded = map(load, progress(cases, "Converting"))
        dataset = write_dataset(folder, loaded, coding.labels, kind.channels, **kind.credit)
    return Conversion(dataset, coding.describe(), list(_notes(kind, cases, files)))


def _find(keys: Collection[str], sources: Sequence[Path], unpacker: Unpacker) -> dict[str, Path]:
    """Wherever they lie. A file may be there twice, as when an archive lies beside its content."""
    by_lower_case = {key.lower(): key for key in keys}
    copies = defaultdict(list)
    for source in sources:
        if not source.exists():
            raise SlenderError(f"{source} does not exist.")
        for path in _images_below(source, unpacker, _DEEPEST_ARCHIVE):
            for name in (stem(path), f"{path.parent.name}/{stem(path)}"):
                if key := by_lower_case.get(name.lower()):
                    copies[key].append(path)
    for first, *others in copies.values():
        for other in others:
            if not np.array_equal(read_image(first).pixels, read_image(other).pixels):
                raise SlenderError(f"{first} and {other} differ. Give only the publisher's own files.")
    return {key: paths[0] for key, paths in copies.items()}


def _images_below(source: Path, unpacker: Unpacker, depth: int) -> Iterator[Path]:
    paths = [source]
    if source.is_dir():
        paths = [
            Path(parent, name) for parent, _, names in os.walk(source, followlinks=True) for name in names
        ]
    for path in sorted(path for path in paths if not is_junk(path.name)):
        if ending(path):
            yield path
        elif depth and is_archive(path):
            yield from _images_below(unpacker.unpack(path), unpacker, depth - 1)


def _present_cases(kind: PublishedSet, files: Collection[str], place: str) -> list[PublishedCase]:
    """Whole cases may be missing, but no part of one."""
    cases = [case for case in kind.cases if case.image in files or case.label in files]
    if not cases:
        example = kind.cases[0]
        raise SlenderError(
            f"{place} holds no file of {kind.name}, such as {example.image} or {example.label}."
        )
    unlabelled = kind.may_lack_test_labels and not any(c.is_test and c.label in files for c in cases)
    needed = [key for c in cases for key in (c.image, None if c.is_test and unlabelled else c.label, c.fov)]
    if missing := [key for key in needed if key and key not in files]:
        raise SlenderError(
            f"{place} is not the whole of {kind.name}. It lacks {format_list(missing, most=6)}."
        )
    return cases


def _notes(kind: PublishedSet, cases: Sequence[PublishedCase], files: Collection[str]) -> Iterator[str]:
    if absent := [case.name for case in kind.cases if case not in cases]:
        yield (
            f"{len(absent)} of the {len(kind.cases)} published cases were not found: "
            f"{format_list(absent, 5)}."
        )
    if any(case.label not in files for case in cases):
        yield "The test cases came without labels, so they can be predicted but not scored."
    if count := sum(case.second_observer in files for case in cases):
        yield f"{count} cases have a second observer's labels, in observer2Tr or observer2Ts."
