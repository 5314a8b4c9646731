"""The folder of predictions: masks that one can see and overlays, under the images' names."""

import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from nnunetv2_slender import directories
from nnunetv2_slender.colours import class_colours
from nnunetv2_slender.comparison.scoring.cases import PROBABILITY_SUFFIXES, PROPERTIES_SUFFIXES
from nnunetv2_slender.datasets.images import Image, write_image
from nnunetv2_slender.datasets.reading import NIFTI_ENDINGS, ending
from nnunetv2_slender.datasets.rewriting import write_like
from nnunetv2_slender.drawing.overlay import overlay
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.prediction.inputs import Inputs


class Outputs:
    def __init__(self, folder: Path, inputs: Inputs):
        self.directory, self.inputs = folder, inputs
        self.overlays = folder / "overlays"
        self.classes = inputs.trained.labelling.classes
        if folder.is_file():
            raise SlenderError(f"{folder} is a file. Give -o a folder.")
        sources = {paths[0].absolute().parent for paths in inputs.cases.values()}
        if any(
            own.is_dir() and own.samefile(source) for own in (folder, self.overlays) for source in sources
        ):
            raise SlenderError(f"The images lie in {folder}. Give -o another folder.")
        if (path := folder / "dataset.json").exists():
            content = directories.read_json(path)
            if not isinstance(content, dict) or content.get("labels") != inputs.trained.description["labels"]:
                raise SlenderError(f"{path} has other labels than the model. Give -o another folder.")

    def mask(self, case: str) -> Path:
        return self.directory / f"{case}{'.nii.gz' if self.inputs.is_volume else '.png'}"

    def taken(self, cases: Collection[str]) -> list[str]:
        return [case for case in cases if self.mask(case).exists()]

    def write(self, case: str, image: Image, ids: np.ndarray, probabilities: np.ndarray | None) -> None:
        """The mask appears last, so a case that has one is whole."""
        self.overlays.mkdir(parents=True, exist_ok=True)
        if not (self.directory / "dataset.json").exists():  # The other commands take names and unit from it.
            shutil.copyfile(
                self.inputs.trained.run.directory / "dataset.json", self.directory / "dataset.json"
            )
        with tempfile.TemporaryDirectory(prefix=".slender-", dir=self.directory) as name:
            staging, mask = Path(name), self.mask(case)
            overlay(image, ids, self.classes).save(staging / "overlay", "PNG", compress_level=1)
            (staging / "overlay").replace(self.overlays / f"{case}.png")
            if mask.exists() or (self.directory / f"{case}.npz").exists():
                # The files of an earlier prediction would be scored with this mask.
                for suffix in (*PROBABILITY_SUFFIXES, *PROPERTIES_SUFFIXES):
                    (self.directory / f"{case}{suffix}").unlink(missing_ok=True)
            if probabilities is not None:
                np.savez_compressed(staging / "all.npz", probabilities=np.ascontiguousarray(probabilities))
                (staging / "all.npz").replace(self.directory / f"{case}.npz")
            self._write_mask(case, image, ids, staging / mask.name)
            (staging / mask.name).replace(mask)

    def _write_mask(self, case: str, image: Image, ids: np.ndarray, path: Path) -> None:
        source = self.inputs.cases[case][0]
        if ending(source) in NIFTI_ENDINGS and case not in self.inputs.spacings.given:
            write_like(ids, source, path)
        elif image.is_volume or ids.dtype != np.uint8:
            write_image(Image(ids[..., None], image.geometry), path)
        elif list(self.classes.values()) == [[1]]:
            write_image(Image(255 * ids[..., None]), path)
        else:  # The ids are the palette's numbers, so programs read them and viewers show colours.
            palette = np.zeros((256, 3), np.uint8)
            for name, colour in class_colours(self.classes).items():
                palette[self.classes[name]] = colour
            write_image(Image(ids[..., None], palette=palette), path)
