"""Measure `slender mesh` and `slender overlay` on shapes and rendered videos whose truth is known.

python benchmarks/overlay.py [ball] [accuracy] [clicks] [hardships] [speed] [--seeds N ...] [--dir DIR]
"""

import argparse
import contextlib
import io
import itertools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation
from timing import header, row
from timing.commands import slender_with_peak

from nnunetv2_slender.cli import main as slender
from nnunetv2_slender.datasets.images import Geometry, Image, write_image
from nnunetv2_slender.datasets.phantom import LABELS, kidney_phantom
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.guidance.calibration import read_camera
from nnunetv2_slender.guidance.camera import Camera
from nnunetv2_slender.guidance.meshes.files import read_model
from nnunetv2_slender.guidance.meshes.resampling import for_drawing
from nnunetv2_slender.guidance.meshes.segmentation import read_segmentation
from nnunetv2_slender.guidance.overlay import DEFAULT_LIMIT
from nnunetv2_slender.guidance.pairs import Pairs, read_pairs
from nnunetv2_slender.guidance.phantom.film import clicks as simulated_clicks
from nnunetv2_slender.guidance.phantom.organ import Organ
from nnunetv2_slender.guidance.phantom.scene import Scene
from nnunetv2_slender.guidance.registration import register
from nnunetv2_slender.guidance.tracking.tracker import Tracker
from nnunetv2_slender.guidance.video import Video, recording

SEEDS = range(110, 120)  # No setting was chosen on these.
HD = 1280, 720
#: Each picture comes after the number of its true pose, or None if it does not show the organ.
Frames = Iterator[tuple[int | None, np.ndarray]]


def quietly(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        slender([*map(str, arguments), "--overwrite"])


class Case:
    """A phantom with its mesh and its video."""

    def __init__(self, scratch: Path, seed: int, size: int = 64):
        self.seed, self.directory = seed, (folder := scratch / f"{seed}_{size}")
        if not (folder / "truth.csv").exists():
            folder.mkdir(exist_ok=True)
            write_image(kidney_phantom(seed, size).label, folder / "label.nii.gz")
            (folder / "dataset.json").write_text(json.dumps({"labels": LABELS}))
            quietly("mesh", folder / "label.nii.gz", "-o", folder / "kidney.glb")
            quietly("film", folder / "label.nii.gz", "-o", folder, "--seed", seed)
        self.label = label = read_segmentation(folder / "label.nii.gz")
        self.tumour = label.origin + label.axes @ np.argwhere(label.mask("tumour")).mean(axis=0)[::-1]
        self.model = for_drawing(read_model([folder / "kidney.glb"]))
        self.camera = read_camera(folder / "camera.yml", HD)[0]
        self.limit = DEFAULT_LIMIT * self.model.size
        truth, self.true_places = self.table("truth.csv")
        self.hidden = truth["hidden"]

    def table(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A table of poses, and where each puts the tumour before the camera."""
        table = np.genfromtxt(self.directory / name, delimiter=",", names=True)
        rvecs, tvecs = (np.column_stack([table[kind + axis] for axis in "xyz"]) for kind in "rt")
        return table, Rotation.from_rotvec(np.nan_to_num(rvecs)).apply(self.tumour) + tvecs

    def scene(self, contrast: float = 1) -> Scene:
        return Scene(Organ(self.label), HD, self.seed, contrast)

    def command(self, video: str = "video.mp4") -> list[str]:
        names = "kidney.glb", video, "camera.yml", "pairs.csv", "overlay.mp4"
        mesh, video, camera, pairs, target = (str(self.directory / name) for name in names)
        return ["overlay", mesh, video, "--camera", camera, "--pairs", pairs, "-o", target, "--overwrite"]


def ball(scratch: Path, seeds: Sequence[int]) -> None:
    spacing, radius, shape, results = np.array([0.6, 0.8, 2]), 10, (15, 36, 44), []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        direction, origin = Rotation.random(random_state=rng).as_matrix(), rng.uniform(-500, 500, 3)
        places = np.stack(np.indices(shape)[::-1], axis=-1) * spacing @ direction.T + origin
        centre = places.mean(axis=(0, 1, 2)) + rng.uniform(-1, 1, 3)
        voxels = (np.linalg.norm(places - centre, axis=-1, keepdims=True) < radius).astype(np.uint8)
        geometry = Geometry(*(tuple(each.ravel().tolist()) for each in (spacing, origin, direction)))
        write_image(Image(voxels, geometry), scratch / "ball.nii.gz")
        quietly("mesh", scratch / "ball.nii.gz", "-o", scratch / "ball.stl")
        mesh = trimesh.load_mesh(scratch / "ball.stl")
        shift = np.linalg.norm(mesh.center_mass - centre)
        off = np.abs(np.linalg.norm(mesh.vertices - centre, axis=1) - radius)
        volume = abs(mesh.volume / (4 / 3 * np.pi * radius**3) - 1)
        results.append([not mesh.is_volume, shift, volume, off.mean(), off.max()])
    print(
        "Worst of the balls: open {:.0f}, centre {:.3f} mm, volume {:.2%}, surface {:.2f} mm on average "
        "and {:.2f} mm at most".format(*np.max(results, axis=0))
    )


def accuracy(scratch: Path, seeds: Sequence[int]) -> None:
    errors, hidden, ratios = [], [], []
    for case in (Case(scratch, seed) for seed in seeds):
        quietly(*case.command())
        poses, places = case.table("overlay_poses.csv")
        errors.append(np.linalg.norm(places - case.true_places, axis=1))
        ratios.append(errors[-1] / poses["uncertainty"])
        hidden.append(case.hidden)
    errors, hidden = np.array(errors), np.array(hidden)
    header("Error at the tumour", "Median of the videos", "Worst")
    for name, own in ("First", errors[:, 0]), ("300th", errors[:, -1]), ("Worst", np.nanmax(errors, axis=1)):
        row(f"{name} frame", f"{np.median(own):.2f} mm", f"{own.max():.2f} mm")
    print(f"\nError over uncertainty: median {np.nanmedian(ratios):.1f}, at most {np.nanmax(ratios):.1f}\n")
    header("Share of the organ that is hidden", "Frames", "Reported lost")
    bands = np.digitize(hidden, [1e-9, 0.5, 1])
    for band, name in enumerate(["None", "Under half", "Half or more", "All"]):
        row(name, np.sum(bands == band), np.isnan(errors[bands == band]).sum())


def clicks(scratch: Path, seeds: Sequence[int]) -> None:
    # The number of pairs, one pair's slip in pixels, and the scale of all pixels.
    kinds = {f"{count}": (count, 0, 1.0) for count in (4, 6, 8)}
    kinds |= {f"{count}, one of them 30 pixels off": (count, 30, 1.0) for count in (4, 6, 8)}
    kinds["8, clicked on a picture of half the size"] = 8, 0, 0.5
    kinds["8, clicked on a picture of 0.8 times the size"] = 8, 0, 0.8
    errors = defaultdict(list)
    for case in (Case(scratch, seed) for seed in seeds):
        scene, rng = case.scene(), np.random.default_rng(case.seed)
        for (name, (count, slip, scale)), _ in itertools.product(kinds.items(), range(10)):
            table, angle = simulated_clicks(scene, count, rng), rng.uniform(0, 2 * np.pi)
            table[rng.integers(count), 3:] += slip * np.array([np.cos(angle), np.sin(angle)])
            pairs = Pairs(table[:, :3].copy(), scale * table[:, 3:], list(range(count)))
            try:
                pose = register(case.model, case.camera, pairs, case.limit)[0].pose
                errors[name].append(np.linalg.norm(pose.apply(case.tumour) - case.true_places[0]))
            except SlenderError:
                errors[name].append(np.nan)
    header("Pairs", "Refused", "Under 1 mm", "Median", "Worst")
    for name, own in errors.items():
        row(name, f"{np.isnan(own).sum()} of {len(own)}", np.less(own, 1).sum(), *median_and_worst(own))


def median_and_worst(errors: list[float]) -> list[str]:
    known = [error for error in errors if not np.isnan(error)]
    return [f"{figure(known):.2f} mm" if known else "" for figure in (np.median, np.max)]


def harder(case: Case, stranger: Case) -> Iterator[tuple[str, Camera, Frames]]:
    """Each hardship's name, calibration and frames."""
    frames, rng = list(Video(case.directory / "video.mp4")), np.random.default_rng(case.seed)
    camera, (width, height) = case.camera, HD
    clouds = cv2.resize(rng.uniform(0.3, 0.85, (6, 10)).astype(np.float32), HD, interpolation=cv2.INTER_CUBIC)
    cloth = cv2.resize(rng.integers(60, 200, (90, 160, 3), np.uint8), HD)
    rim = cv2.circle(np.zeros_like(frames[0]), (width // 2, height // 2), 380, (255,) * 3, cv2.FILLED)

    def changed(change: Callable[[np.ndarray, int], np.ndarray]) -> Frames:
        return ((i, change(frame, i)) for i, frame in enumerate(frames))

    def swell(i: int) -> float:
        return np.sin(np.pi * i / 100) ** 2

    def blurred(frame: np.ndarray, i: int) -> np.ndarray:
        return cv2.blur(frame, (1 + 2 * round(12 * swell(i)), 3))

    def captioned(frame: np.ndarray, _: int) -> np.ndarray:
        frame = frame & rim
        for y, colour in (240, (255, 255, 255)), (360, (60, 220, 60)), (480, (130, 130, 130)):
            cv2.putText(frame, "REC 00:12:34 LIGHT 80", (340, y), cv2.FONT_HERSHEY_SIMPLEX, 1.5, colour, 3)
        return frame

    def smoky(frame: np.ndarray, i: int) -> np.ndarray:
        smoke = np.roll(clouds, 6 * i, axis=1) * np.float32(swell(i))
        return cv2.blendLinear(frame, np.full_like(frame, 200), 1 - smoke, smoke)

    def crept_over(frame: np.ndarray, i: int) -> np.ndarray:
        edge = round(0.9 * width * np.sin(np.pi * i / 300))
        return np.hstack([cloth[:, width - edge :], frame[:, edge:]])

    def zoomed(frame: np.ndarray, i: int) -> np.ndarray:
        zoom = cv2.getRotationMatrix2D(camera.matrix[:2, 2], 0, 1 + 0.1 * i / 300)
        return cv2.warpAffine(frame, zoom, HD)

    def rendered(contrast: float) -> Frames:
        scene = case.scene(contrast)
        return ((i, scene.frame(i)[0]) for i in range(300))

    cuts = [0, *(start + i for start in rng.permutation(range(0, 300, 10)) for i in range(10))]
    strangers = ((None, frame) for frame in Video(stranger.directory / "video.mp4"))
    yield "A jump cut every 10 frames", camera, ((i, frames[i]) for i in cuts)
    yield "Five times as fast", camera, ((i, frames[i]) for i in range(0, 300, 5))
    yield "A cut to another kidney", camera, itertools.chain([(0, frames[0])], strangers)
    yield "Blur of up to 25 pixels", camera, changed(blurred)
    yield "Drifting smoke", camera, changed(smoky)
    yield "A cloth creeps over and back", camera, changed(crept_over)
    yield "A round image, with text on it", camera, changed(captioned)
    yield "A third of the texture", camera, rendered(1 / 3)
    yield "No texture", camera, rendered(0)
    yield "The lens zooms by 10%", camera, changed(zoomed)
    longer = replace(camera, matrix=camera.matrix @ np.diag([1.05, 1.05, 1]))
    yield "Focal length stated 5% too long", longer, enumerate(frames)
    yield "Distortion stated as none", replace(camera, distortion=np.zeros(5)), enumerate(frames)


def followed(case: Case, camera: Camera, frames: Frames) -> Iterator[float]:
    """For each frame after the first, the error at the tumour in mm. Infinite if there is no such organ."""
    _, start = next(frames)
    first, roles, _ = register(case.model, camera, read_pairs(case.directory / "pairs.csv"), case.limit)
    tracker = Tracker(roles, camera, start, first, case.limit)
    for index, frame in frames:
        if not (fix := tracker.follow(frame)):
            yield np.nan
        elif index is None:
            yield np.inf
        else:
            yield np.linalg.norm(fix.pose.apply(case.tumour) - case.true_places[index])


def hardships(scratch: Path, seeds: Sequence[int]) -> None:
    errors, refusals = defaultdict(list), defaultdict(int)
    for seed in seeds[:5]:
        case = Case(scratch, seed)
        for name, camera, frames in harder(case, Case(scratch, seed + 1)):
            try:
                errors[name].extend(followed(case, camera, frames))
            except SlenderError:
                refusals[name] += 1
    header("Hardship", "Videos refused", "Frames drawn", "Median", "Worst")
    for name, own in errors.items():
        row(name, refusals[name], f"{np.sum(~np.isnan(own))} of {len(own)}", *median_and_worst(own))


def speed(scratch: Path, seeds: Sequence[int]) -> None:
    header("Triangles", "Frames", "Frames a second", "With start-up", "Peak memory")
    for size, repeats in ((64, 1), (64, 8), (192, 1)):
        case = Case(scratch, seeds[0], size)
        if not (video := case.directory / f"{repeats}_times.mp4").exists():
            with recording(video, HD, 25) as record:
                for frame in itertools.chain(*(Video(case.directory / "video.mp4") for _ in range(repeats))):
                    record(frame)
        seconds, peak, output = slender_with_peak(case.command(video.name))
        [(frames, rate)] = re.findall(r"of (\d+) frames, at (\d+)", output)
        triangles = len(read_model([case.directory / "kidney.glb"]).faces)
        row(f"{triangles:,}", frames, rate, f"{int(frames) / seconds:.0f}", f"{peak / 1e6:.0f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (ball, accuracy, clicks, hardships, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, metavar="N", help="(110 to 119)")
    parser.add_argument("--dir", type=Path, help="keep the videos there, for the next run")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := args.dir or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for name in args.parts or parts:
            parts[name](scratch, args.seeds)
            print()


if __name__ == "__main__":
    main()
