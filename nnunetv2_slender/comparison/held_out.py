"""A run's predictions of the test images, and the record of what `slender cv` made them from."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from nnunetv2_slender import directories
from nnunetv2_slender.comparison.digests import digest, digests
from nnunetv2_slender.comparison.runs import Run
from nnunetv2_slender.comparison.scoring.cases import PROPERTIES_SUFFIXES
from nnunetv2_slender.datasets.pairing import files_in

_NAME = ".slender.json"


@dataclass(frozen=True)
class Record:
    """Digests of files, by their names."""

    checkpoints: dict[str, str]
    inputs: dict[str, str]
    #: Empty until all are predicted.
    masks: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, run: Run) -> Record | None:
        """None unless the masks in the folder are ours. Users may fill it themselves."""
        if not (path := run.test_directory / _NAME).exists():
            return None
        record, masks = cls(**directories.read_json(path)), digests(run.test_directory)
        if not record.masks or masks == record.masks:
            return record
        some_were_deleted = masks.items() <= record.masks.items()
        return replace(record, masks={}) if some_were_deleted else None

    def write(self, run: Run) -> None:
        run.test_directory.mkdir(parents=True, exist_ok=True)
        directories.write_json(run.test_directory / _NAME, asdict(self))

    def is_outdated(self, run: Run) -> bool:
        """Deleting checkpoints to save space does not outdate their predictions."""
        checkpoints = {run.fold(name).checkpoint: used for name, used in self.checkpoints.items()}
        return any(path.exists() and digest(path) != used for path, used in checkpoints.items())

    def own_files(self, run: Run) -> list[Path]:
        cases = {name.rpartition("_")[0] for name in self.inputs}  # less the channel
        masks = [path for case, path in files_in(run.test_directory).items() if case in cases]
        suffixes = (".npz", *PROPERTIES_SUFFIXES)
        return masks + [run.test_directory / f"{case}{suffix}" for case in cases for suffix in suffixes]
