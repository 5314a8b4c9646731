"""Time the surface distances against MONAI's, and measure `slender evaluate` on large inputs.

SLENDER_DATA=... python benchmarks/metrics.py [distances] [scale]
"""

import argparse
import os
import tempfile
import timeit
import warnings
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from scipy import ndimage
from timing.commands import slender_with_peak

from nnunetv2_slender.datasets.images import Geometry, Image, write_image
from nnunetv2_slender.datasets.reading import read_image
from nnunetv2_slender.metrics import surface_distances

DATA = Path(os.environ["SLENDER_DATA"])
LARGE = (600, 512, 512)


def read_mask(name: str) -> np.ndarray:
    return np.ascontiguousarray(read_image(DATA / name).pixels[..., 0] > 0)


def organ(shape: tuple[int, ...], radii: tuple[float, ...], seed: int) -> np.ndarray:
    """An ellipsoid with a wavy wall, which differs with the seed."""
    z, y, x = (
        ((axis - size / 2) / radius).astype(np.float32)
        for axis, size, radius in zip(np.indices(shape, sparse=True), shape, radii, strict=True)
    )
    return z**2 + y**2 + x**2 < 1 + 0.1 * np.sin(5 * z + seed) * np.sin(4 * y + 2 * seed) * np.cos(6 * x)


def like_a_prediction(mask: np.ndarray) -> np.ndarray:
    """Shifted by a voxel, and without its thinnest branches."""
    return np.roll(ndimage.uniform_filter(mask.astype(np.float32), 3) > 0.4, 1, axis=-1)


def distances() -> None:
    import torch

    from nnunetv2_slender.architectures.rivals.monai import import_monai

    compute_hausdorff_distance = import_monai("metrics").compute_hausdorff_distance
    warnings.simplefilter("ignore", FutureWarning)
    brain = read_mask("masks3d/brain_mra.nii.gz")
    spacing = read_image(DATA / "masks3d/brain_mra.nii.gz").geometry.spacing[::-1]
    stack = read_mask("vesselNN/labels/" + min(path.name for path in (DATA / "vesselNN/labels").iterdir()))
    kidney = organ((198, 150, 150), (80, 45, 38), 0)
    inputs = {
        "Brain vessels": (like_a_prediction(brain), brain, spacing),
        "A kidney-sized organ": (organ(kidney.shape, (80, 45, 38), 1), kidney, (0.63,) * 3),
        "The same, predicted 12 voxels off": (np.roll(kidney, 12, axis=1), kidney, (0.63,) * 3),
        "A liver-sized organ": (
            *(organ((200, 512, 512), (60, 120, 150), seed) for seed in (0, 1)),
            (1.5, 0.7, 0.7),
        ),
        "Dense vessels in microscopy": (like_a_prediction(stack), stack, (5, 2, 2)),
        "A retina's two observers": (
            *(read_mask(f"CHASE_DB1/Image_11L_{n}HO.png") for n in ("2nd", "1st")),
            (1, 1),
        ),
    }

    def ours(prediction: np.ndarray, reference: np.ndarray, spacing: tuple[float, ...]) -> float:
        return surface_distances(prediction, reference, spacing).hd95

    def monai(prediction: np.ndarray, reference: np.ndarray, spacing: tuple[float, ...]) -> float:
        masks = (torch.from_numpy(mask)[None, None] for mask in (prediction, reference))
        return compute_hausdorff_distance(
            *masks, include_background=True, percentile=95, spacing=spacing
        ).item()

    print("| Masks | Size | HD95 (ours, MONAI) | Ours | MONAI | Ratio |\n|---|---|---|---|---|---|")
    for name, case in inputs.items():
        values = ", ".join(f"{function(*case):.3f}" for function in (ours, monai))
        own, peer = (min(timeit.repeat(partial(f, *case), number=1, repeat=3)) for f in (ours, monai))
        size = "x".join(map(str, case[0].shape))
        print(f"| {name} | {size} | {values} | {own:.3f} s | {peer:.3f} s | {peer / own:.1f}x |", flush=True)


def write_case(folder: Path, name: str, prediction: np.ndarray, reference: np.ndarray) -> None:
    """With probabilities as nnU-Net saves them, written a class at a time."""
    geometry, ending = (Geometry((0.7, 0.7, 1.0)), ".nii.gz") if reference.ndim == 3 else (None, ".png")
    for side, mask in (("predictions", prediction), ("references", reference)):
        (folder / side).mkdir(exist_ok=True)
        write_image(Image(mask.astype(np.uint8)[..., None], geometry), folder / side / f"{name}{ending}")
    classes = int(reference.max()) + 1
    header = {"descr": "<f4", "fortran_order": False, "shape": (classes, *reference.shape)}
    random = np.random.default_rng(0)
    with (
        zipfile.ZipFile(
            folder / "predictions" / f"{name}.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as file,
    ):
        npy.write_array_header_1_0(file, header)
        for label in range(classes):
            for part in np.array_split(prediction, 8):
                file.write(np.abs((part == label) - random.random(part.shape, np.float32) ** 8 / 2).tobytes())


def measure(title: str, folder: Path) -> None:
    seconds, peak, output = slender_with_peak(["evaluate", "predictions", "references"], folder)
    assert "AUC-ROC" in output
    print(f"| {title} | {seconds:.1f} s | {peak / 1e9:.2f} GB |", flush=True)


def scale() -> None:
    print("| `slender evaluate`, with probabilities | Time | Peak memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_case(folder, "0", *(read_mask(f"CHASE_DB1/Image_11L_{n}HO.png") for n in ("2nd", "1st")))
        originals, done = list(folder.glob("*/0.*")), 1
        for count in (1, 50, 500):
            for i in range(done, done := count):
                for path in originals:
                    os.link(path, path.with_stem(str(i)))
            measure(f"{count} fundus image{'s' * (count > 1)}", folder)

    brain = read_mask("masks3d/brain_mra.nii.gz")
    vessels = np.tile(brain, (4, 2, 2))[tuple(map(slice, LARGE))]
    reference = np.where(vessels, np.uint8(2), organ(LARGE, (90, 120, 150), 0))
    predictions = {
        "an organ, and vessels throughout": np.where(
            like_a_prediction(vessels), np.uint8(2), organ(LARGE, (90, 120, 150), 1)
        ),
        "predicted as pure noise": np.random.default_rng(0).integers(0, 3, LARGE, np.uint8),
    }
    for title, prediction in predictions.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_case(Path(scratch), "0", prediction, reference)
            measure(f"512x512x600, {title}", Path(scratch))


def main() -> None:
    parts = {"distances": distances, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=list(parts), metavar="PART", help="distances or scale (both)"
    )
    for name in parser.parse_args().parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
