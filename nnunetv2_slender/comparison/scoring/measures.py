"""The figures that a case is scored by, under the names that JSON files and --metric use."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Measure:
    name: str
    kind: Literal["share", "distance", "count"] = "share"

    @property
    def sign(self) -> int:
        """1 if more is better, else -1."""
        return 1 if self.kind == "share" else -1

    def title(self, unit: str) -> str:
        return f"{self.name} ({unit})" if self.kind == "distance" else self.name

    def text(self, value: float, signed: bool = False) -> str:
        digits = {"share": 4, "distance": 2, "count": 1}[self.kind]
        if self.kind == "distance" and 0 < abs(value) < 0.1:  # microscopy in mm
            digits = 1 - math.floor(math.log10(abs(value)))
        return "n/a" if math.isnan(value) else f"{value:{'+' * signed}.{min(digits, 6)}f}"


MEASURES = {
    "dice": Measure("Dice"),
    "iou": Measure("IoU"),
    "hd": Measure("Hausdorff", "distance"),
    "hd95": Measure("HD95", "distance"),
    "avd": Measure("AVD", "distance"),
    "nsd": Measure("Surface Dice"),
    "cldice": Measure("clDice"),
    "betti0_error": Measure("Betti-0 error", "count"),
    "betti1_error": Measure("Betti-1 error", "count"),
    "betti2_error": Measure("Betti-2 error", "count"),
    "accuracy": Measure("Accuracy"),
    "sensitivity": Measure("Sensitivity"),
    "specificity": Measure("Specificity"),
    "precision": Measure("Precision"),
    "auc_roc": Measure("AUC-ROC"),
    "auc_pr": Measure("AUC-PR"),
}
FROM_COUNTS = ("dice", "iou", "accuracy", "sensitivity", "specificity", "precision")
FROM_PROBABILITIES = ("auc_roc", "auc_pr")
