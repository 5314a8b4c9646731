"""Made-up datasets and results, laid out as nnU-Net leaves them. test_cv.py has real ones."""

import json

import numpy as np
from PIL import Image

DATASET = "Dataset007_Lines"
CASES = [f"case_{i:02d}" for i in range(10)]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def label(lost=0):
    """Two bars of 40 by 3 pixels, less `lost` columns each."""
    pixels = np.zeros((32, 48), np.uint8)
    pixels[6:9, 4 + lost : 44], pixels[20:23, 4 + lost : 44] = 1, 2
    return pixels


def dice_after(lost):
    return 2 * (40 - lost) / (80 - lost)


def probabilities(mask, classes=3, seed=0):
    """Noisy, but largest where the mask says."""
    logits = np.random.default_rng(seed).random((classes, *mask.shape))
    logits += np.arange(classes).reshape(-1, *[1] * mask.ndim) == mask
    return (np.exp(logits) / np.exp(logits).sum(axis=0)).astype(np.float32)


class Results:
    def __init__(self, workspace, cases=CASES, names=("artery", "vein")):
        self.cases, self.raw, self.directory = cases, workspace.raw / DATASET, workspace.results / DATASET
        self.splits = [cases[fold::5] for fold in range(5)]
        write_json(self.raw / "dataset.json", {"labels": {"background": 0, names[0]: 1, names[1]: 2}})
        splits = [{"train": sorted({*cases} - {*own}), "val": own} for own in self.splits]
        write_json(workspace.preprocessed / DATASET / "splits_final.json", splits)
        for case in cases:
            save(self.raw / "labelsTr" / f"{case}.png", label())
            save(self.raw / "imagesTr" / f"{case}_0000.png", 90 * label())

    def add(self, trainer, lost, folds=range(5), splits=None, plans="nnUNetPlans", npz=False):
        """`lost` is a number for all cases, or one for each."""
        run = self.directory / f"{trainer}__{plans}__2d"
        lost = dict(zip(self.cases, np.broadcast_to(lost, len(self.cases)), strict=True))
        for fold in folds:
            folder = run / f"fold_{fold}" / "validation"
            write_json(folder / "summary.json", {})
            for case in self.cases if fold == "all" else (splits or self.splits)[fold]:
                save(folder / f"{case}.png", mask := label(lost[case]))
                if npz:
                    np.savez_compressed(folder / f"{case}.npz", probabilities=probabilities(mask[None]))
        return run


def write_log(fold, epochs, day=1, ending=""):
    lines = []
    for epoch in epochs:
        lines += [f"Epoch {epoch}", f"Loss terms: dice -0.5, ce 0.2, contour 0.9, beta {epoch / 100}"]
        lines += [
            f"train_loss {-epoch / 10}",
            "val_loss -0.4",
            "Pseudo dice [np.float32(0.5), np.float32(nan), 0.7]",
        ]
        lines += [f"Epoch time: {day}.5 s"]
    text = "".join(f"2027-01-01 10:00:00.000001: {line} \n" for line in [*lines, *ending.splitlines()])
    (fold / f"training_log_2027_1_{day}_10_00_00.txt").write_text(text)
