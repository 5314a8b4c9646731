"""The first pose, from the user's pairs. It is refused unless they fix it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.guidance import pnp
from nnunetv2_slender.guidance.camera import Camera, Pose
from nnunetv2_slender.guidance.meshes.model import Model
from nnunetv2_slender.guidance.pairs import Pairs, check_spread
from nnunetv2_slender.guidance.roles import OFF_THE_SURFACE, Roles

_LEAST_NOISE = 1.5  # pixels: a few clicks can fit better than that, but only by luck
_MOST_NOISE = 0.01  # of the frame's diagonal
_FEWEST_TO_OUTVOTE = 5
_OUTLIER, _RIVAL = 5, 3.5  # standard deviations


@dataclass(frozen=True)
class Fix:
    """A pose, the number of points that it rests on, their RMS error in pixels, and its uncertainty."""

    pose: Pose
    points: int
    error: float
    uncertainty: float


@dataclass(frozen=True)
class _Fit:
    """Some pairs' poses with their sums of squared errors, the best first."""

    kept: list[int]
    minima: list[tuple[float, Pose]]

    @classmethod
    def of(cls, camera: Camera, pairs: Pairs, kept: list[int]) -> _Fit:
        own = pairs.points[kept], pairs.pixels[kept]
        poses = pnp.local_minima(camera, *own)
        minima = [(float(np.sum(pnp.misses(camera, pose, *own) ** 2)), pose) for pose in poses]
        return cls(kept, sorted((each for each in minima if each[0] < np.inf), key=lambda each: each[0]))

    @property
    def cost(self) -> float:
        return self.minima[0][0] if self.minima else np.inf

    @property
    def noise(self) -> float:
        """Of a click, along one axis. The pose takes six degrees of freedom."""
        return max(_LEAST_NOISE, (self.cost / (2 * len(self.kept) - 6)) ** 0.5)


def register(model: Model, camera: Camera, pairs: Pairs, limit: float) -> tuple[Fix, Roles, list[str]]:
    """The pose, with an uncertainty within the limit, the surfaces' roles, and notes for the user."""
    check_spread(pairs.points, pairs.pixels)
    _check_places(model, camera, pairs)
    fit = _without_outliers(camera, pairs)
    if fit.noise > _MOST_NOISE * np.hypot(*camera.size):
        raise SlenderError(
            "The pairs fit no pose. Look for points that are swapped, left for right, or of another frame, "
            "and for a calibration of another camera. With more pairs, a wrong one can be named."
        )
    _check_scale(camera, pairs, fit)
    pose, points = fit.minima[0][1], pairs.points[fit.kept]
    roles = Roles.of(model, camera, pose, points)
    if roles.on_the_far_side(camera, pose, points).mean() > 0.5:  # Mirrored pairs fit well from there.
        raise SlenderError(
            "In the pose that fits the pairs, most of them are on the model's far side. "
            "The frame may be mirrored, or its rows counted from the bottom."
        )
    error = (fit.cost / len(points)) ** 0.5
    fix = Fix(pose, len(points), error, fit.noise * pnp.uncertainty(camera, pose, points, model.probes))
    if fix.uncertainty > limit:
        raise SlenderError(
            f"The pairs fit to {error:.1f} px, which fixes the model only to "
            f"{fix.uncertainty:.2g} {model.unit}. --max-error is {limit:.2g}. "
            "Check them, and add more that are far apart and at different depths."
        )
    for cost, rival in fit.minima:
        if (
            cost < fit.cost + (_RIVAL * fit.noise) ** 2
            and (gap := pose.distance(rival, model.probes)) > limit
        ):
            raise SlenderError(
                f"The pairs are ambiguous: they fit two poses that are {gap:.3g} {model.unit} apart. "
                "Add pairs that are not in one plane with the others."
            )

    misses = pnp.misses(camera, pose, pairs.points, pairs.pixels)
    left_out = sorted(set(range(len(misses))) - set(fit.kept))
    notes = [f"Left out {pairs.name(i)}, which misses by {misses[i]:.0f} px." for i in left_out]
    if len(misses) <= _FEWEST_TO_OUTVOTE:
        notes.append(f"Among {len(misses)} pairs a wrong one can go unnoticed. Eight are safer.")
    if roles.absent:
        names = format_list(surface.name for surface in roles.absent)
        notes.append(f"Taken to be out of the way, and drawn translucent, as it would hide a pair: {names}.")
    return fix, roles, notes


def _without_outliers(camera: Camera, pairs: Pairs) -> _Fit:
    """Drop the worst in turn, up to a quarter. Two can hide each other, so the last clear gain counts."""
    count = len(pairs.points)
    chosen = fit = _Fit.of(camera, pairs, list(range(count)))
    while len(fit.kept) > max(_FEWEST_TO_OUTVOTE, 3 * count // 4):
        subsets = ([i for i in fit.kept if i != dropped] for dropped in fit.kept)
        fewer = min((_Fit.of(camera, pairs, kept) for kept in subsets), key=lambda each: each.cost)
        if fit.cost - fewer.cost > (_OUTLIER * fewer.noise) ** 2:
            chosen = fewer
        fit = fewer
    return chosen


def _check_places(model: Model, camera: Camera, pairs: Pairs) -> None:
    def named(wrong: np.ndarray) -> str:
        return format_list((pairs.name(i) for i in np.flatnonzero(wrong).tolist()), 5)

    if (outside := ~camera.contains(pairs.pixels)).any():
        raise SlenderError(
            f"Outside the frame of {camera.size[0]}x{camera.size[1]} pixels: {named(outside)}."
        )
    if (unknown := np.isnan(camera.rays(pairs.pixels)[:, 0])).any():
        raise SlenderError(f"The calibration's distortion does not hold as far out as {named(unknown)}.")
    vertices, reach = KDTree(model.vertices), OFF_THE_SURFACE * model.size
    if (astray := vertices.query(pairs.points)[0] > reach).any():
        is_ras = (vertices.query(pairs.points * [-1, -1, 1])[0] <= reach).all()
        hint = (
            "They seem to be RAS: negate x and y." if is_ras else "Are they of this model, and in its unit?"
        )
        raise SlenderError(f"Not on the model's surface: {named(astray)}. {hint}")


def _check_scale(camera: Camera, pairs: Pairs, fit: _Fit) -> None:
    """A calibration, or clicks, of another size of picture fit passably, at quite another distance."""
    if len(fit.kept) <= _FEWEST_TO_OUTVOTE:
        return
    for scale in (1 / 2, 2 / 3, 4 / 5, 5 / 4, 3 / 2, 2):
        scaling = np.diag([scale, scale, 1])
        for matrix in scaling @ camera.matrix, camera.matrix @ scaling:  # with the optical axis, and without
            other = _Fit.of(replace(camera, matrix=matrix), pairs, fit.kept)
            if fit.cost - other.cost > (_RIVAL * other.noise) ** 2:
                raise SlenderError(
                    "The pairs fit far better with another focal length. Either the calibration or the "
                    "pixels are of another zoom or size of picture, or a pair is wrong."
                )
