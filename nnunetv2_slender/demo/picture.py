"""The demo's picture: a phantom, its label and the prediction."""

from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunetv2_slender.datasets.phantom import LABELS
from nnunetv2_slender.metrics import dice

# In the order of drawing. The organs are translucent, so that the vessels show.
_STYLES = {
    "kidney": ("#b9a89a", 0.45),
    "tumour": ("#f0c830", 0.7),
    "vein": ("#3d9bff", 1),
    "artery": ("#ff4040", 1),
}


def save_picture(image: np.ndarray, label: np.ndarray, prediction: np.ndarray, path: Path) -> None:
    """Three views from the front, through the whole volume."""
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    views = {
        "Phantom CT (brightest voxel)": image.max(axis=1),
        "Label": _project(label),
        "Prediction": _project(prediction),
    }
    for axes, (title, view) in zip(figure.subplots(1, 3), views.items(), strict=True):
        axes.imshow(view, cmap="gray", interpolation="nearest")
        axes.set_title(title)
        axes.set_axis_off()
    scores = {name: dice(prediction == i, label == i) for name, i in LABELS.items()}
    handles = [
        Patch(color=colour, label=f"{name}, Dice {scores[name]:.2f}") for name, (colour, _) in _STYLES.items()
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=110)


def _project(segmentation: np.ndarray) -> np.ndarray:
    view = np.zeros((segmentation.shape[0], segmentation.shape[2], 3))
    for name, (colour, opacity) in _STYLES.items():
        thickness = (segmentation == LABELS[name]).sum(axis=1)
        shade = 0.7 + 0.3 * thickness / max(1, thickness.max())
        alpha = (opacity * (thickness > 0))[..., None]
        view = (1 - alpha) * view + alpha * shade[..., None] * to_rgb(colour)
    return view
