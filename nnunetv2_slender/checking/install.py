"""Whether everything that a training needs is in place."""

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

from packaging.specifiers import SpecifierSet

from nnunetv2_slender import __version__, directories
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.programs import usable_cores
from nnunetv2_slender.quiet import quietly

NNUNET_VERSIONS = ">=2.8.1,<2.10"


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    #: What to do about it, if something is wrong.
    problem: str | None = None


def findings() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.system()}")
    yield Finding("nnunetv2_slender", __version__)
    nnunet = version("nnunetv2")
    problem = f'nnU-Net {nnunet} is not supported. Run: pip install "nnunetv2{NNUNET_VERSIONS}"'
    is_supported = SpecifierSet(NNUNET_VERSIONS).contains(nnunet, prereleases=True)
    yield Finding("nnU-Net", nnunet, None if is_supported else problem)
    yield Finding("PyTorch", version("torch"))
    yield from map(_folder, directories.VARIABLES)
    yield _trainers()
    yield _device()


def _folder(variable: str) -> Finding:
    try:
        folder = directories.root(variable)
    except SlenderError as error:
        return Finding(variable, "not set", str(error))
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    problem = None
    if not folder.is_absolute():  # nnU-Net expands no ~, and commands run from other folders too.
        problem = f"{variable} must be a whole path, such as {folder.expanduser().absolute()}"
    elif not nearest.is_dir():
        problem = f"{variable} cannot be a folder, because {nearest} is a file."
    elif variable != directories.RAW and not os.access(nearest, os.W_OK):  # Raw data may well be read-only.
        problem = f"{variable} is {folder}, where you may not write."
    return Finding(variable, f"{folder}{' (not made yet)' * (nearest != folder)}", problem)


def _trainers() -> Finding:
    """By the search that nnU-Net's commands make."""
    try:
        from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

        with quietly():
            found = recursive_find_trainer_class_by_name("nnUNetTrainerCMR")
    except Exception as error:
        problem = f"nnU-Net does not find our trainers. Install the plugin again with pip. ({error})"
        return Finding("Trainers", "not found", problem)
    return Finding("Trainers", f"nnU-Net finds {found.__name__} in {found.__module__}")


def _device() -> Finding:
    import psutil
    import torch

    from nnunetv2_slender.devices import best_device

    host = f"{usable_cores()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
    if (device := best_device()) != "cuda":
        return Finding("Device", f"{device} ({host}). Give nnUNetv2_train -device {device}")
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return Finding(
        "Device", f"cuda ({', '.join(f'{g.name}, {g.total_memory / 1e9:.0f} GB' for g in gpus)}; {host})"
    )
