"""The picking page: one file that needs no network, no server and no GPU."""

import base64

import cv2
import jinja2
import numpy as np

from nnunetv2_slender.guidance import pairs
from nnunetv2_slender.guidance.meshes.model import Model


def as_html(model: Model, picture: np.ndarray, frame: int, title: str, earlier: pairs.Pairs | None) -> str:
    """`picture` is the video's frame of that number. The page starts with the `earlier` pairs."""
    centre = model.vertices.mean(axis=0)
    surfaces = [
        {
            "colour": surface.colour,
            "vertices": _base64((surface.vertices - centre).astype("<f4")),
            "normals": _base64(surface.normals.astype("<f4")),
            "faces": _base64(surface.faces.astype("<u4")),
        }
        for surface in model.surfaces
    ]
    data = {
        "surfaces": surfaces,
        "centre": centre.tolist(),
        "size": model.size,
        "frame": frame,
        "pairs": np.hstack([earlier.points, earlier.pixels]).tolist() if earlier else [],
        "fewest": pairs.FEWEST_PAIRS,
        "most": pairs.MOST_PAIRS,
        "thinnest": pairs.THINNEST,
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    png = _base64(cv2.imencode(".png", picture)[1])
    return environment.get_template("page.html").render(title=title, model=model, png=png, data=data)


def _base64(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
