"""Scoring anyone's folder of predictions against a folder of references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_slender.comparison.scoring.cases import CaseFiles, Protocol
from nnunetv2_slender.comparison.scoring.evaluation import Evaluation, evaluate
from nnunetv2_slender.comparison.scoring.labelling import Labelling, read_description
from nnunetv2_slender.datasets.pairing import files_by_stem, match
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.progress import Progress, no_progress


@dataclass(frozen=True)
class FolderOptions:
    """The options of `slender evaluate`, under the same names."""

    fov: Path | None = None
    labels: Mapping[str, int] | None = None
    threshold: float | None = None
    spacing: Sequence[float] | None = None
    unit: str | None = None
    tolerance: float | None = None


def evaluate_folder(
    predictions: Path, references: Path, options: FolderOptions, progress: Progress = no_progress
) -> Evaluation:
    files, unpredicted = _pair(predictions, references, options.fov)
    notes = []
    if unpredicted:
        notes.append(
            f"{len(unpredicted)} references have no prediction, and are left out: "
            f"{format_list(unpredicted, 5)}."
        )
    described = _find_description(files[0])
    description = read_description(described) if described else {}
    if labels := options.labels or description.get("labels"):
        labelling = Labelling.named(labels, options.threshold)
    elif options.threshold is not None:
        labelling = Labelling({"1": [1]}, threshold=options.threshold)
    else:
        sides = [case.prediction for case in files], [case.reference for case in files]
        labelling = Labelling.found_in(*(progress(side, "Reading labels") for side in sides))

    # A dataset's "px" says that it has no spacing, so it is not the unit of one given now.
    stated = None if options.spacing and description.get("unit") == "px" else description.get("unit")
    protocol = Protocol(labelling, options.unit or stated, options.spacing, options.tolerance)
    evaluation = evaluate(files, protocol, progress)
    if evaluation.unit == "voxels":
        notes.append("No file states a spacing. Give --spacing Z Y X for true distances.")
    fov = references.with_name(references.name.replace("labels", "fov")) if references.name else references
    if options.fov is None and fov != references and fov.is_dir():
        notes.append(f"All pixels are scored. For those in the field of view, add --fov {fov}")
    evaluation.notes[:0] = notes
    return evaluation


def _pair(predictions: Path, references: Path, fov: Path | None) -> tuple[list[CaseFiles], list[str]]:
    """The cases, and the references without a prediction. One fold has only some of a dataset's cases."""
    predicted = files_by_stem(predictions)
    pairs = _partners(predicted, predictions, references, "reference")
    views = _partners(predicted, predictions, fov, "field-of-view mask") if fov else {}
    files = [
        CaseFiles(case, predicted[name], reference, views[name][1] if fov else None)
        for name, (case, reference) in pairs.items()
    ]
    used = {case.reference for case in files}
    return files, [name for name, path in files_by_stem(references).items() if path not in used]


def _partners(
    predicted: dict[str, Path], predictions: Path, source: Path, kind: str
) -> dict[str, tuple[str, Path]]:
    """For each prediction's stem, its case's name and its file in `source`."""
    others = files_by_stem(source)
    if predictions.is_file() and source.is_file():
        return {next(iter(predicted)): (next(iter(others)), source)}
    pairs = {name: (case, others[other]) for case, (name, other) in match(predicted, others).items()}
    if lonely := [path.name for name, path in predicted.items() if name not in pairs]:
        unused = sorted(path.name for path in {*others.values()} - {path for _, path in pairs.values()})
        raise SlenderError(
            f"Each prediction needs a {kind} of the same name, but for a constant suffix such as _mask.\n"
            f"Predictions without a {kind}: {format_list(lonely)}\n"
            f"{kind.capitalize()}s without a prediction: {format_list(unused) or 'none'}"
        )
    return pairs


def _find_description(case: CaseFiles) -> Path | None:
    """nnU-Net keeps a dataset.json above its labels, beside its predictions, and two above a fold's."""
    references, predictions = case.reference.absolute().parent, case.prediction.absolute().parent
    places = [references, references.parent, predictions]
    if predictions.name == "validation":
        places.append(predictions.parent.parent)
    return next(filter(Path.is_file, (place / "dataset.json" for place in places)), None)
