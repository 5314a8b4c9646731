"""All the figures of one case."""

import contextlib
import math
import threading
from dataclasses import dataclass, field

import numpy as np

from nnunetv2_slender import metrics
from nnunetv2_slender.comparison.scoring.cases import Case, CaseFiles, Protocol, read_case
from nnunetv2_slender.comparison.scoring.measures import FROM_COUNTS, MEASURES
from nnunetv2_slender.comparison.scoring.probabilities import Rankings, rank_probabilities
from nnunetv2_slender.metrics import Confusion, Ranking

# However many threads a small first case has started, large ones take their gigabytes in turn.
_LARGE = 2**25
_ONE_AT_A_TIME = threading.Lock()


@dataclass
class CaseScores:
    """The dictionaries are by class. A figure that does not apply is NaN."""

    unit: str
    tolerance: float
    voxels: int
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    counts: dict[str, Confusion] = field(default_factory=dict)
    #: For pooling. Empty without probabilities.
    rankings: dict[str, Ranking] = field(default_factory=dict)
    #: What is wrong with the probabilities, if anything.
    doubt: str | None = None


def score_case(files: CaseFiles, protocol: Protocol) -> CaseScores:
    case = read_case(files, protocol)
    with _ONE_AT_A_TIME if case.reference.size > _LARGE else contextlib.nullcontext():
        return _score(case, files, protocol)


def _score(case: Case, files: CaseFiles, protocol: Protocol) -> CaseScores:
    path = files.probabilities
    ranked = rank_probabilities(path, files.properties, case, protocol.labelling) if path else Rankings()
    if ranked.doubt and protocol.by_nnunet:
        ranked = Rankings(doubt=ranked.doubt)
    tolerance = case.coarsest_spacing if protocol.tolerance is None else protocol.tolerance
    scores = CaseScores(
        case.unit, tolerance, case.reference.size, rankings=ranked.poolable, doubt=ranked.doubt
    )
    unscored = 0 if case.scored is None else case.scored.size - int(np.count_nonzero(case.scored))
    for name in protocol.labelling.classes:
        prediction, reference = case.masks(protocol.labelling, name)
        counts = scores.counts[name] = Confusion.of(prediction, reference) + Confusion(tn=-unscored)
        figures = scores.figures[name] = dict.fromkeys(MEASURES, math.nan)
        if not counts.both_empty:
            figures |= {key: getattr(counts, key) for key in FROM_COUNTS} | ranked.exact_aucs.get(name, {})
            figures |= _shape_figures(prediction, reference, case.spacing, tolerance)
    return scores


def _shape_figures(
    prediction: np.ndarray, reference: np.ndarray, spacing: tuple[float, ...], tolerance: float
) -> dict[str, float]:
    distances = metrics.surface_distances(prediction, reference, spacing)
    figures = {
        "hd": distances.hd,
        "hd95": distances.hd95,
        "avd": distances.avd,
        "nsd": distances.nsd(tolerance),
    }
    del distances
    betti = zip(metrics.betti_numbers(prediction), metrics.betti_numbers(reference), strict=True)
    figures |= {f"betti{i}_error": abs(predicted - true) for i, (predicted, true) in enumerate(betti)}
    return figures | {"cldice": metrics.cldice(prediction, reference)}
