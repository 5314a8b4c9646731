"""Ranking the probabilities that nnU-Net saves beside a mask, with one class in memory at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from nnunetv2_slender.comparison.scoring.cases import Case
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.comparison.scoring.measures import FROM_PROBABILITIES
from nnunetv2_slender.datasets.orientation import (
    SIMPLEITK_RAS_READER,
    Reorientation,
    get_reader_reorientation,
)
from nnunetv2_slender.metrics import Ranking

_BLOCK = 2**22
# The keys of a case's properties that only the reorienting readers write.
_RAS_READER_KEYS = (b"original_orientation", b"reoriented_affine")

#: Each class's name and probabilities, with the number of channels in the file.
type _Channels = Iterator[tuple[str, np.ndarray, int]]


@dataclass
class Rankings:
    """By class."""

    exact_aucs: dict[str, dict[str, float]] = field(default_factory=dict)
    poolable: dict[str, Ranking] = field(default_factory=dict)
    #: Completes "The saved probabilities ...", if something is wrong with them.
    doubt: str | None = None


def rank_probabilities(
    path: Path, properties_path: Path | None, case: Case, labelling: Labelling
) -> Rankings:
    rankings = Rankings()
    # Each voxel of the mask must be explained by some class's probability.
    unexplained = case.prediction != labelling.background
    mismatch_count = 0
    try:
        reorientation = _find_reorientation(path, properties_path, case, labelling)
        for name, stored, channels in _read_channels(path, labelling, case.reference.size):
            if not 0 <= stored.min() <= stored.max() <= 1 + 1e-3:
                raise ValueError("they hold NaN, or values that are not between 0 and 1")
            scores = _convert_to_mask_axes(stored, reorientation, case)
            if scores is None:
                raise ValueError(f"their shape is {stored.shape}, but the mask's is {case.reference.shape}")
            predicted, reference = (
                _get_predicted_mask(case, labelling, name),
                labelling.mask(case.reference, name),
            )
            mismatch_count += int(np.count_nonzero((scores > 0.501) > predicted))
            unexplained &= ~(predicted & (scores > _get_min_probability(labelling, channels)))
            del stored, predicted
            if case.scored is not None:
                scores, reference = scores[case.scored], reference[case.scored]
            exact, rankings.poolable[name] = Ranking.exact_and_poolable(scores, reference)
            rankings.exact_aucs[name] = {key: getattr(exact, key) for key in FROM_PROBABILITIES}
            del scores, reference, exact
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        return Rankings(doubt=f"are not used: {error}")
    if mismatch_count or unexplained.any():
        rankings.doubt = "do not give the masks beside them"
    return rankings


def _get_predicted_mask(case: Case, labelling: Labelling, name: str) -> np.ndarray:
    """Return where the class's probability may exceed 0.5. Later regions overwrite earlier ones."""
    return case.prediction != 0 if labelling.has_regions else labelling.mask(case.prediction, name)


def _get_min_probability(labelling: Labelling, channel_count: int) -> float:
    """Return the lower bound for a predicted class: 0.5 for a region, and a tie of all for a label."""
    return 1 / (2 if labelling.has_regions else max(2, channel_count)) - 1e-3


def _find_reorientation(
    path: Path, properties_path: Path | None, case: Case, labelling: Labelling
) -> Reorientation:
    """Return the conversion from the axes of the probabilities to those of the mask.

    nnU-Net saves probabilities with its reader's axes, and the properties identify that reader.
    Without them, the result is the reorientation that agrees best with the mask over all classes.
    """
    identity = Reorientation()
    from_ras = get_reader_reorientation(SIMPLEITK_RAS_READER, case.reference.shape, case.geometry).inverse
    if from_ras == identity:
        return identity
    if properties_path:
        content = properties_path.read_bytes()  # Searching the bytes avoids unpickling.
        return from_ras if any(key in content for key in _RAS_READER_KEYS) else identity
    agreements = {identity: 0.0, from_ras: 0.0}
    for name, stored, _ in _read_channels(path, labelling, case.reference.size):
        predicted = labelling.mask(case.prediction, name)
        for candidate in agreements:
            scores = _convert_to_mask_axes(stored, candidate, case)
            agreements[candidate] += -math.inf if scores is None else scores[predicted].sum(dtype=float)
    return from_ras if agreements[from_ras] > agreements[identity] else identity


def _convert_to_mask_axes(stored: np.ndarray, reorientation: Reorientation, case: Case) -> np.ndarray | None:
    """Return None if the shapes are incompatible. Singleton axes are ignored."""
    if stored.ndim == 3:
        stored = reorientation.apply(stored)
    is_compatible = stored.squeeze().shape == case.reference.squeeze().shape
    return stored.reshape(case.reference.shape) if is_compatible else None


def _read_channels(path: Path, labelling: Labelling, voxel_count: int) -> _Channels:
    return (_read_blosc2 if path.suffix == ".b2nd" else _read_npz)(path, labelling, voxel_count)


def _read_blosc2(path: Path, labelling: Labelling, voxel_count: int) -> _Channels:
    """Read the output of nnU-Net's streaming predictor. Its metadata declares the scale of the values."""
    import blosc2  # type: ignore[import-untyped]

    try:
        array: Any = blosc2.open(str(path), mode="r")
        scale = np.float32(array.schunk.vlmeta["nnunet"]["scale"])
        _validate_shape(array.shape, np.dtype(np.float32), voxel_count)
        for name, channel in _channels(labelling, array.shape[0]).items():
            yield name, array[channel] / scale, array.shape[0]
    except (RuntimeError, KeyError, AttributeError) as error:
        raise ValueError(
            "the .b2nd file is corrupt, or nnU-Net's streaming predictor did not write it"
        ) from error


def _validate_shape(shape: tuple[int, ...], dtype: np.dtype, voxel_count: int) -> None:
    if dtype.kind != "f" or len(shape) < 3 or math.prod(shape[1:]) != voxel_count:
        raise ValueError(f"they are {dtype} of shape {shape}, not floats for each class and voxel")


def _read_npz(path: Path, labelling: Labelling, voxel_count: int) -> _Channels:
    with zipfile.ZipFile(path) as archive:
        if "probabilities.npy" not in archive.namelist():
            raise ValueError("there is no array named probabilities")
        with archive.open("probabilities.npy") as file:
            read_header = (
                npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            )
            shape, is_fortran, kind = read_header(file)
            _validate_shape(shape, kind, voxel_count)
            channels = _channels(labelling, shape[0])
            if is_fortran:  # The channels are interleaved.
                whole = _read_array(file, shape[::-1], kind).T
                yield from ((name, whole[channel], shape[0]) for name, channel in channels.items())
                return
            start = file.tell()
            for name, channel in channels.items():
                file.seek(start + channel * voxel_count * kind.itemsize)
                yield name, _read_array(file, shape[1:], kind), shape[0]


def _read_array(file: IO[bytes], shape: tuple[int, ...], kind: np.dtype) -> np.ndarray:
    array = np.empty(shape, kind)
    flat = array.reshape(-1)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        block[:] = np.frombuffer(file.read(block.nbytes), kind, block.size)
    return array


def _channels(labelling: Labelling, count: int) -> dict[str, int]:
    """Regions have a channel each. Labels have the channel of their id, after the background's."""
    names = list(labelling.classes)
    if labelling.has_regions:
        if count == len(names):
            return {name: channel for channel, name in enumerate(names)}
    elif count > max(labelling.ids):
        return {name: members[0] for name, members in labelling.classes.items()}
    elif len(names) == 1 and count <= 2:
        return {names[0]: count - 1}
    raise ValueError(
        f"their {count} channel(s) do not fit the labels. For regions, dataset.json must name them"
    )
