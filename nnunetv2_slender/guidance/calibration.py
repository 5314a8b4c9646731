"""Reading a calibration as OpenCV's FileStorage writes it, in YAML, XML or JSON."""

import re
from pathlib import Path

import cv2
import numpy as np

from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.guidance.camera import Camera

MAX_BYTES = 10**7
# The names in OpenCV's samples and tutorials, whatever their case and underscores.
_MATRIX = ("camera_matrix", "intrinsic_matrix", "K", "mtx")
_DISTORTION = ("distortion_coefficients", "dist_coeffs", "dist_coeff", "distortion", "D", "dist")


def read_camera(path: Path, size: tuple[int, int]) -> tuple[Camera, list[str]]:
    """The camera for frames of that size, and notes for the user."""
    entries = _read_entries(path)
    matrix, distortion = (_required(path, entries, names) for names in (_MATRIX, _DISTORTION))
    if any(entries.get("fisheyemodel", [])):
        raise SlenderError(f"{path} is of a fisheye model. Calibrate with cv2.calibrateCamera.")
    if (
        len(matrix) != 9
        or min(matrix[[0, 4]]) <= 0
        or not np.allclose(matrix[[1, 3, 6, 7, 8]], [0] * 4 + [1])
    ):
        raise SlenderError(f"In {path}, the camera matrix is not of the form fx 0 cx, 0 fy cy, 0 0 1.")
    if len(distortion) not in (4, 5, 8, 12, 14):
        raise SlenderError(f"{path} has {len(distortion)} distortion coefficients, not 4, 5, 8, 12 or 14.")

    stated = [*entries.get("imagewidth", []), *entries.get("imageheight", [])]
    stated = stated or entries.get("imagesize") or entries.get("cameraresolution") or list(size)
    if len(stated) != 2 or not all(1 <= side < 10**6 for side in stated):
        raise SlenderError(f"In {path}, the image size is not two numbers, a width and a height.")
    width, height = map(int, stated)
    sizes = f"{path} is for frames of {width}x{height}, and the video's are {size[0]}x{size[1]}"
    if abs(height * size[0] / width - size[1]) > 1:
        raise SlenderError(f"{sizes}. Calibrate the camera as it recorded.")
    camera = Camera(matrix.reshape(3, 3), distortion, (width, height)).resized(size)
    if np.abs(camera.matrix[:2, 2] / size - 0.5).max() > 0.15:
        raise SlenderError(
            f"{path} puts the optical axis at pixel ({matrix[2]:.0f}, {matrix[5]:.0f}), far from the middle "
            f"of {width}x{height}. If it is for another size, state image_width and image_height in it."
        )
    return camera, [] if (width, height) == size else [f"{sizes}. They are taken as scaled, not cropped."]


def _required(path: Path, entries: dict[str, list[float]], names: tuple[str, ...]) -> np.ndarray:
    found = next((entries[key] for key in map(_key, names) if entries.get(key)), None)
    if found is None:
        raise SlenderError(f"{path} has no numbers under any of the names {format_list(names)}.")
    if not np.isfinite(found).all():
        raise SlenderError(f"In {path}, {names[0]} holds values that are not finite numbers.")
    return np.array(found)


def _read_entries(path: Path) -> dict[str, list[float]]:
    if path.stat().st_size > MAX_BYTES:
        raise SlenderError(f"{path} is past the limit of {MAX_BYTES // 10**6} MB for a calibration.")
    text = path.read_text("utf-8-sig", "replace").strip()
    try:
        storage = cv2.FileStorage(text + "\n", cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        names = storage.root().keys()
        entries = {_key(name): _numbers(storage.getNode(name)) for name in names}
    except (cv2.error, SystemError) as error:
        fault = re.search(r"\((\d+)\): (.+?)\W*$", str(error.__cause__ or error))
        where = f", line {fault[1]}: {fault[2]}" if fault else ""
        raise SlenderError(
            f"Cannot read {path}{where}. A calibration is UTF-8 text in YAML, XML or JSON, "
            "as cv2.FileStorage writes it. From another program, JSON is the safest."
        ) from error
    if storage.getNode("distortion_model").string() in ("equidistant", "fisheye"):  # as ROS says it
        entries["fisheyemodel"] = [1]
    return entries


def _numbers(node: cv2.FileNode) -> list[float]:
    """Of a matrix, of nested lists or of one value, row by row."""
    if node.isMap():
        return _numbers(node.getNode("data"))
    if node.isSeq():
        return [number for i in range(node.size()) for number in _numbers(node.at(i))]
    if node.isInt() or node.isReal():
        return [node.real()]
    return [] if node.empty() else [np.nan]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
