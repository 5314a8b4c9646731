"""Finding small pictures again to a fraction of a pixel, whatever the light: Lucas-Kanade, many at once.

A patch is a grid about a centre. Its `axes`, ``(patches, 2, 2)``, are the grid's two steps in pixels.
"""

import cv2
import numpy as np

RADIUS = 7
SAMPLES = (2 * RADIUS + 1) ** 2
_GRID = np.mgrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1][::-1].reshape(2, -1).astype(np.float32)
_AFFINE = np.vstack([_GRID, np.ones(SAMPLES, np.float32)])
# A lamp on the camera changes a patch's brightness and its slope. Neither is compared.
_LIGHTING = np.linalg.qr(_AFFINE.T)[0]
_ITERATIONS = 4


def cut(grey: np.ndarray, centres: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Patches of norm 1, and the contrast that each had, in grey levels."""
    x, y = (np.column_stack([axes[..., i], centres[:, i]]).astype(np.float32) @ _AFFINE for i in range(2))
    patches = _unlit(cv2.remap(grey, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))
    norms = np.sqrt(np.einsum("ij,ij->i", patches, patches))
    return patches / np.maximum(norms, 1e-3)[:, None], norms / SAMPLES**0.5


def solvers(templates: np.ndarray) -> np.ndarray:
    """For each template, the matrix that turns a difference from it into a shift in steps."""
    squares = templates.reshape(-1, 2 * RADIUS + 1, 2 * RADIUS + 1)
    slopes = _unlit(np.stack(np.gradient(squares, axis=(2, 1)), axis=1).reshape(-1, 2, SAMPLES))
    return np.linalg.solve(slopes @ slopes.transpose(0, 2, 1) + 1e-6 * np.eye(2), slopes)


def align(
    grey: np.ndarray, templates: np.ndarray, solver: np.ndarray, centres: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each template lies near its centre, and its correlation with what is there."""
    for _ in range(_ITERATIONS):
        patches, _ = cut(grey, centres, axes)
        steps = np.einsum("ikj,ij->ik", solver, patches - templates).clip(-1.5, 1.5)
        centres = centres - np.einsum("ik,ikj->ij", steps, axes)
    return centres, np.einsum("ij,ij->i", patches, templates)


def _unlit(patches: np.ndarray) -> np.ndarray:
    return patches - patches @ _LIGHTING @ _LIGHTING.T
