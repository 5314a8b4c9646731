"""Predicting many cases. While the network has one, the next is read and the last is written."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.postprocessing.learning import Step
from nnunetv2_slender.prediction.outputs import Outputs
from nnunetv2_slender.prediction.predictor import Predictor, Prepared
from nnunetv2_slender.progress import Progress, no_progress


@dataclass(frozen=True)
class FolderPrediction:
    predictor: Predictor
    outputs: Outputs
    steps: Sequence[Step] = ()
    save_probabilities: bool = False

    def run(self, cases: Sequence[str], progress: Progress = no_progress) -> dict[str, str]:
        """One bad file does not stop the others. Returns why each of those has no mask."""
        failures = {}
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reading = reader.submit(self._prepare, cases[0])
            writing: Future[None] | None = None
            for number, case in enumerate(progress(cases, "Predicting"), 1):
                own = reading
                if number < len(cases):
                    reading = reader.submit(self._prepare, cases[number])
                try:
                    logits = self.predictor.logits(own.result())
                except SlenderError as error:
                    failures[case] = str(error)
                    continue
                if writing:
                    writing.result()
                writing = writer.submit(self._write, case, own.result(), logits)
            if writing:
                writing.result()
        return failures

    def _prepare(self, case: str) -> Prepared:
        return self.predictor.prepare(self.outputs.inputs.read(case))

    def _write(self, case: str, prepared: Prepared, logits: torch.Tensor) -> None:
        image, predictor = prepared.image, self.predictor
        arrays = predictor.resampled(prepared, logits, self.save_probabilities)
        ids, *probabilities = (predictor.restore_orientation(array, image) for array in arrays)
        ids = ids.reshape(image.size)
        spacing = image.geometry.spacing[::-1] if image.geometry else (1.0, 1.0)
        for step in self.steps:
            ids = step.apply(ids, spacing, predictor.trained.labelling)
        self.outputs.write(case, image, ids, probabilities[0] if probabilities else None)
