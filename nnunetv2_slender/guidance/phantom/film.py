"""`slender film`: the phantom's video, with its calibration, a user's clicks and the true poses."""

from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.guidance.outputs import staged
from nnunetv2_slender.guidance.phantom.scene import Scene
from nnunetv2_slender.guidance.phantom.scope import DISTORTION, RATE, Lens
from nnunetv2_slender.guidance.pnp import far_apart
from nnunetv2_slender.guidance.video import recording
from nnunetv2_slender.progress import Progress, no_progress

FILES = ("video.mp4", "camera.yml", "pairs.csv", "truth.csv")


def write_film(scene: Scene, folder: Path, frames: int, seed: int, progress: Progress = no_progress) -> None:
    with staged(*(folder / name for name in FILES)) as (video, camera, pairs, truth):
        camera.write_text(_calibration(scene.lens))
        _write_table(pairs, "x,y,z,u,v", clicks(scene, 8, np.random.default_rng(seed)))
        rows = []
        with recording(video, scene.lens.size, RATE) as record:
            for index in progress(range(frames), "Rendering"):
                picture, hidden = scene.frame(index)
                record(picture)
                rotation, translation = scene.hand.pose(index)
                rows.append([index, hidden, *Rotation.from_matrix(rotation).as_rotvec(), *translation])
        _write_table(truth, "frame,hidden,rx,ry,rz,tx,ty,tz", np.array(rows))


def clicks(scene: Scene, count: int, rng: np.random.Generator) -> np.ndarray:
    """Rows of x, y, z, u, v, well spread over the first frame's organ. u and v each err by 1 pixel RMS."""
    rotation, translation = scene.hand.pose(0)
    pixels = rng.uniform(0.05, 0.95, (1, 2000, 2)) * scene.lens.size
    eye, rays = -translation @ rotation, scene.lens.rays(pixels) @ rotation
    depth, density = scene.organ.cast(eye, rays)
    table = np.concatenate([eye + depth[..., None] * rays, pixels], axis=-1)[density > 0.95]
    if len(table) < count:
        raise SlenderError("The segmentation has no solid organ to film.")
    chosen = table[far_apart(table[:, 3:], count, first=0)]
    chosen[:, 3:] += rng.normal(0, 1, (count, 2))
    return chosen


def _calibration(lens: Lens) -> str:
    storage = cv2.FileStorage(".yml", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    storage.write("image_width", lens.size[0])
    storage.write("image_height", lens.size[1])
    storage.write("camera_matrix", lens.matrix)
    storage.write("distortion_coefficients", np.array([DISTORTION]))
    return storage.releaseAndGetString()


def _write_table(path: Path, header: str, rows: np.ndarray) -> None:
    np.savetxt(path, rows, "%.8g", ",", header=header, comments="")
