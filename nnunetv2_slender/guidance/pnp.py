"""Poses from points and their pixels, and how far they can be trusted.

The solvers get centred points: a scanner's origin may be a metre away, which ties rotation to translation.
"""

import itertools

import cv2
import numpy as np

from nnunetv2_slender.guidance.camera import Camera, Pose


def misses(camera: Camera, pose: Pose, points: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Each point's reprojection error. Nothing behind the camera fits."""
    seen = pose.apply(points)
    return np.where(seen[:, 2] > 0, np.linalg.norm(camera.project(seen) - pixels, axis=1), np.inf)


def refined(camera: Camera, pose: Pose, points: np.ndarray, pixels: np.ndarray) -> Pose:
    """The nearest minimum of the reprojection error."""
    centre = points.mean(axis=0)
    start = pose.about(centre)
    rvec, tvec = cv2.solvePnPRefineLM(
        points - centre,
        pixels,
        camera.matrix,
        camera.distortion,
        start.rvec[:, None],
        start.translation[:, None],
    )
    return Pose.of(rvec, tvec).about(-centre)


def local_minima(camera: Camera, points: np.ndarray, pixels: np.ndarray) -> list[Pose]:
    """Three points allow up to four poses. Those of a few triples, refined on all, find each minimum."""
    centre, rays = points.mean(axis=0), camera.rays(pixels)[:, :2]
    outermost = int(np.linalg.norm(points - centre, axis=1).argmax())
    poses = []
    for triple in map(list, itertools.combinations(far_apart(points, 4, outermost), 3)):
        _, rvecs, tvecs = cv2.solveP3P(
            points[triple] - centre, rays[triple], np.eye(3), None, cv2.SOLVEPNP_AP3P
        )
        poses += [
            Pose.of(*pair).about(-centre)
            for pair in zip(rvecs, tvecs, strict=True)
            if np.isfinite(np.array(pair)).all()
        ]
    return [refined(camera, pose, points, pixels) for pose in poses]


def far_apart(points: np.ndarray, count: int, first: int) -> list[int]:
    """Indices, each of the point that is farthest from those before it."""
    chosen = [first]
    while len(chosen) < count:
        offsets = points[:, None] - points[chosen]
        gaps = np.linalg.norm(offsets, axis=2).min(axis=1)
        chosen.append(int(gaps.argmax()))
    return chosen


def consensus(
    camera: Camera, points: np.ndarray, pixels: np.ndarray, tolerance: float, near: Pose | None = None
) -> Pose | None:
    """The pose that most points agree on, by RANSAC. A flat patch fits two, and `near` picks one."""
    if len(points) < 8:
        return None
    centre = points.mean(axis=0)
    found, rvec, tvec, inliers = cv2.solvePnPRansac(
        points - centre,
        pixels,
        camera.matrix,
        camera.distortion,
        iterationsCount=100 if near else 300,
        reprojectionError=tolerance,
        flags=cv2.SOLVEPNP_AP3P,
    )
    if not found or len(inliers) < 8:
        return None
    kept = inliers.ravel().astype(int)
    pose = refined(camera, near or Pose.of(rvec, tvec).about(-centre), points[kept], pixels[kept])
    agree = misses(camera, pose, points, pixels) < tolerance
    return refined(camera, pose, points[agree], pixels[agree]) if agree.sum() >= 8 else None


def uncertainty(camera: Camera, pose: Pose, points: np.ndarray, probes: np.ndarray) -> float:
    """The RMS shift of the probes that one pixel of noise on the points causes, to first order."""
    seen = pose.apply(points)
    centre = seen.mean(axis=0)
    jacobian = (camera.project_with_slopes(seen)[1] @ _motions(seen - centre)).reshape(-1, 6)
    _, strengths, modes = np.linalg.svd(jacobian, full_matrices=False)
    shifts = _motions(pose.apply(probes) - centre) @ modes.T / np.maximum(strengths, 1e-30)
    return float(np.sqrt(np.sum(shifts**2) / len(probes)))


def _motions(points: np.ndarray) -> np.ndarray:
    """How each point moves under three small turns and three small shifts, ``(points, 3, 6)``."""
    turns = np.cross(points[:, None], np.eye(3))
    return np.concatenate([turns, np.broadcast_to(np.eye(3), turns.shape)], axis=2)
