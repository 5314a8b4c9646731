"""From a segmentation to an overlay on video, as in section 4.3 of Liu et al. 2025. For research only."""

import os

from nnunetv2_slender.errors import SlenderError

# Our messages say what OpenCV's and FFmpeg's would.
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")

try:
    import cv2  # noqa: F401
    import trimesh  # noqa: F401
except ImportError as error:
    raise SlenderError(
        f"This needs OpenCV and trimesh, of the extra [guidance] ({error}). "
        "Run: pip install opencv-python-headless trimesh"
    ) from error
