"""The pose in each frame. Anything may guess it, but only the landmarks' first pictures confirm it."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.guidance import pnp
from nnunetv2_slender.guidance.camera import Camera, Pose, rms
from nnunetv2_slender.guidance.canvas import Canvas
from nnunetv2_slender.guidance.registration import Fix
from nnunetv2_slender.guidance.roles import Roles
from nnunetv2_slender.guidance.tracking import patches
from nnunetv2_slender.guidance.tracking.landmarks import View, discover, predict
from nnunetv2_slender.guidance.tracking.recognition import Recogniser

_MOST_ROWS = 720  # Larger frames are shrunk.
_CORRELATION = 0.7
_TOLERANCE = 2.0  # pixels
_FEWEST = 20
# Shares of the landmarks in view that must agree: to go on, to start again, and to give up the missing ones.
_ENOUGH, _ENOUGH_AFTER_LOSS, _CLEAR = 0.25, 0.4, 0.7
# In frames: a landmark votes once it has agreed for so long, and is replaced once it has missed for so long.
_PROBATION, _PATIENCE = 8, 15
_LEARNING_INTERVAL = 10
_MOST_LANDMARKS, _MOST_TRIED, _MOST_FLOWING = 1000, 400, 120


@dataclass(frozen=True)
class _Sighting:
    """A confirmed pose. `agrees` and `pixels` are of the landmarks whose indices are `tried`."""

    fix: Fix
    tried: np.ndarray
    agrees: np.ndarray
    pixels: np.ndarray
    share: float


class Tracker:
    """It gives no pose whose uncertainty is past `limit`."""

    def __init__(self, roles: Roles, camera: Camera, frame: np.ndarray, first: Fix, limit: float):
        scale = min(1, _MOST_ROWS / min(camera.size))
        self._camera = camera.resized((round(scale * camera.size[0]), round(scale * camera.size[1])))
        self._roles, self._probes, self._limit, self._scale = roles, roles.drawn.probes, limit, scale
        self._canvas, self._recogniser = Canvas(self._camera), Recogniser(self._camera)
        self._pose, self._grey, self._tracked_frames = first.pose, self._prepared(frame), 0
        self._landmarks = self._discover(first, np.empty((0, 2)), np.empty(0, bool))
        self._landmarks["hits"] = _PROBATION
        if len(self._landmarks) < _FEWEST:
            raise SlenderError(
                f"Only {len(self._landmarks)} points of the model can be tracked, and {_FEWEST} are needed. "
                "Pick the pairs in a sharp frame in which the organ is large and shows some texture, "
                "and on every class that it shows."
            )
        points = self._landmarks["point"]
        #: The last frame's points with their pixels, or None while tracking is lost.
        self._trail: tuple[np.ndarray, np.ndarray] | None = (
            points,
            self._camera.project(first.pose.apply(points)),
        )

    def follow(self, frame: np.ndarray) -> Fix | None:
        """The next frame's pose, or None if tracking is lost."""
        previous, self._grey = self._grey, self._prepared(frame)
        sighting = next(filter(None, map(self._confirm, self._guesses(previous))), None)
        if sighting is None:
            self._trail = None
            return None
        self._pose = sighting.fix.pose
        self._trail = (
            self._landmarks["point"][sighting.tried[sighting.agrees]],
            sighting.pixels[sighting.agrees],
        )
        self._score(sighting)
        self._tracked_frames += 1
        if self._tracked_frames % _LEARNING_INTERVAL == 0:
            self._replenish(sighting)
        return sighting.fix

    def _prepared(self, frame: np.ndarray) -> np.ndarray:
        grey = cv2.resize(
            cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), self._camera.size, interpolation=cv2.INTER_AREA
        )
        return cv2.GaussianBlur(grey, (5, 5), 1)

    def _guesses(self, previous: np.ndarray) -> Iterator[Pose]:
        if self._trail is not None:
            # For a guess, some of the points at half the size will do.
            points, pixels = (each[:: 1 + len(each) // _MOST_FLOWING] for each in self._trail)
            before, after = (np.ascontiguousarray(grey[::2, ::2]) for grey in (previous, self._grey))
            moved, found, _ = cv2.calcOpticalFlowPyrLK(
                before, after, pixels.astype(np.float32) / 2, None, winSize=(11, 11), maxLevel=3
            )
            kept = found.ravel() > 0
            pixels = 2 * moved[kept].astype(float)
            if pose := pnp.consensus(self._camera, points[kept], pixels, _TOLERANCE, self._pose):
                yield pose
        yield self._pose
        if pose := self._recogniser.guess(self._grey):
            yield pose

    def _confirm(self, guess: Pose) -> _Sighting | None:
        shown, centres, axes = predict(self._landmarks, self._grey, self._camera, guess)
        if len(shown) < _FEWEST:
            return None
        best = np.argsort(self._landmarks["misses"][shown], kind="stable")[:_MOST_TRIED]
        own = self._landmarks[shown[best]]
        pixels, correlation = patches.align(
            self._grey.astype(np.float32), own["template"], own["solver"], centres[best], axes[best]
        )
        found, votes = correlation > _CORRELATION, (own["hits"] >= _PROBATION) & (own["misses"] < _PATIENCE)
        pose = pnp.consensus(
            self._camera, own["point"][found & votes], pixels[found & votes], _TOLERANCE, guess
        )
        if pose is None:
            return None
        errors = pnp.misses(self._camera, pose, own["point"], pixels)
        agrees = found & (errors < _TOLERANCE)
        voters = agrees & votes
        count, share = int(voters.sum()), voters.sum() / votes.sum()
        if count < _FEWEST or share < (_ENOUGH if self._trail else _ENOUGH_AFTER_LOSS):
            return None
        # Neighbours err alike, which this does not know. So it may use up only a part of the limit.
        looseness = pnp.uncertainty(self._camera, pose, own["point"][voters], self._probes)
        uncertainty = float(np.hypot(looseness, own["uncertainty"][voters].mean()))
        if looseness > self._limit / 4 or uncertainty > self._limit:
            return None
        fix = Fix(pose, count, rms(errors[voters]) / self._scale, uncertainty)
        return _Sighting(fix, shown[best], agrees, pixels, share)

    def _score(self, sighting: _Sighting) -> None:
        marks, tried, agrees = self._landmarks, sighting.tried, sighting.agrees
        marks["hits"][tried] += agrees
        # What hides much of the organ must not be learnt, or it could outvote the organ when it moves off.
        # So then the missing landmarks keep their places.
        may_age = (sighting.share >= _CLEAR) | (marks["hits"][tried] < _PROBATION)
        marks["misses"][tried] = np.where(agrees, 0, marks["misses"][tried] + may_age)
        marks["misses"][_failed_probation(marks)] = _PATIENCE  # so that they are replaced at once

    def _replenish(self, sighting: _Sighting) -> None:
        """Fill the gaps with new landmarks."""
        marks, tried, agrees = self._landmarks, sighting.tried, sighting.agrees
        failed = _failed_probation(marks)
        is_kept = marks["misses"][tried] < _PATIENCE
        new = self._discover(sighting.fix, sighting.pixels[is_kept], ~agrees[is_kept])
        old = marks[~failed]
        # Replaced landmarks stay while there is room: if they come back, they undo any drift since.
        is_idle = np.ones(len(marks), bool)
        is_idle[tried[agrees]] = False
        spare = np.flatnonzero(is_idle[~failed])[::-1][: max(0, len(old) + len(new) - _MOST_LANDMARKS)]
        self._landmarks = np.concatenate([np.delete(old, spare), new])

    def _discover(self, fix: Fix, taken: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
        view = View(self._grey, self._camera, fix.pose, self._roles.nearness(self._canvas, fix.pose))
        self._recogniser.remember(view)
        found = discover(view, taken, is_hidden)
        found["uncertainty"] = fix.uncertainty
        return found


def _failed_probation(landmarks: np.ndarray) -> np.ndarray:
    return (landmarks["hits"] < _PROBATION) & (landmarks["misses"] > 0)
