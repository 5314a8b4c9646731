"""Keeping a case's scores for as long as its files, the protocol and our code stay the same."""

import contextlib
import hashlib
import io
import json
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

import numpy as np

import nnunetv2_slender
from nnunetv2_slender import directories
from nnunetv2_slender.comparison.digests import digest
from nnunetv2_slender.comparison.scoring.cases import CaseFiles, Protocol
from nnunetv2_slender.comparison.scoring.scores import CaseScores, score_case
from nnunetv2_slender.metrics import Confusion, Ranking


def cached_scores(files: CaseFiles, protocol: Protocol, folder: Path) -> CaseScores:
    sources = (
        files.prediction,
        files.reference,
        files.fov,
        files.probabilities,
        files.properties,
        files.sidecar,
    )
    key = hashlib.sha256(repr(([s and digest(s) for s in sources], protocol, _code())).encode()).hexdigest()
    path = folder / f"{files.name}.npz"
    with contextlib.suppress(Exception):  # missing, outdated or damaged
        return _load(path, key)
    scores = score_case(files, protocol)
    with contextlib.suppress(OSError):  # Someone else's results may be read-only.
        folder.mkdir(parents=True, exist_ok=True)
        _save(path, key, scores)
    return scores


@cache
def _code() -> list[str]:
    package = Path(nnunetv2_slender.__path__[0])
    parts = ("metrics", "datasets", "comparison/scoring")
    return [digest(path) for part in parts for path in sorted((package / part).rglob("*.py"))]


def _save(path: Path, key: str, scores: CaseScores) -> None:
    counts = {name: astuple(each) for name, each in scores.counts.items()}
    header = json.dumps(vars(scores) | {"counts": counts, "rankings": list(scores.rankings)})
    levels = np.array([astuple(ranking) for ranking in scores.rankings.values()])
    content = io.BytesIO()
    np.savez_compressed(content, key=key, header=header, levels=levels.astype(np.uint32))
    directories.write_atomically(path, content.getvalue())


def _load(path: Path, key: str) -> CaseScores:
    with np.load(path) as stored:
        if stored["key"] != key:
            raise KeyError(key)
        header, levels = json.loads(stored["header"].item()), stored["levels"].astype(np.int64)
    return replace(
        CaseScores(**header),
        counts={name: Confusion(*counts) for name, counts in header["counts"].items()},
        rankings={name: Ranking(*both) for name, both in zip(header["rankings"], levels, strict=True)},
    )
