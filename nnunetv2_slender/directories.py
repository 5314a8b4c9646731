"""nnU-Net's three folders and the JSON files in them, without the seconds that importing nnU-Net takes."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnunetv2_slender.errors import SlenderError, format_list

RAW, PREPROCESSED, RESULTS = VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
_SECONDS_OF_PATIENCE = 60


def root(variable: str) -> Path:
    """The folder that one of nnU-Net's variables names."""
    if not os.environ.get(variable):
        raise SlenderError(
            f"{variable} is not set. Point it at a folder of your choice:\n"
            f'  sh:          export {variable}="$HOME/nnunet/{variable}"\n'
            f'  PowerShell:  $Env:{variable} = "$HOME/nnunet/{variable}"'
        )
    return Path(os.environ[variable])


def find_datasets(dataset: str, variables: tuple[str, ...] = VARIABLES) -> list[Path]:
    """The folders of a dataset, given by id or full name, under those of `variables` that are set."""
    prefix = f"Dataset{int(dataset):03d}" if dataset.isdecimal() else None
    return [
        folder
        for variable in variables
        if os.environ.get(variable)
        for folder in sorted(root(variable).glob("Dataset*"))
        if folder.is_dir() and (folder.name == dataset or folder.name.partition("_")[0] == prefix)
    ]


def raw_dataset(dataset: str) -> Path:
    return _only(dataset, RAW)


def preprocessed_dataset(dataset: str) -> Path:
    """The one folder that holds a dataset's plans."""
    root(PREPROCESSED)
    if not find_datasets(dataset, (PREPROCESSED,)) and (raw := find_datasets(dataset, (RAW,))):
        raise SlenderError(f"{raw[0].name} is not preprocessed yet. Run:\n  {preprocess_command(raw[0])}")
    return _only(dataset, PREPROCESSED)


def _only(dataset: str, variable: str) -> Path:
    parent, found = root(variable), find_datasets(dataset, (variable,))
    if len(found) > 1:
        raise SlenderError(f"Several datasets have id {dataset}: {format_list(found)}. Give one by its name.")
    if not found:
        choices = format_list(folder.name for folder in sorted(parent.glob("Dataset*"))) or "none"
        raise SlenderError(f"There is no dataset {dataset} in {parent}. Datasets there: {choices}.")
    return found[0]


def dataset_id(folder: Path) -> str:
    return folder.name.partition("_")[0].removeprefix("Dataset").lstrip("0") or "0"


def preprocess_command(folder: Path) -> str:
    return f"nnUNetv2_plan_and_preprocess -d {dataset_id(folder)} --verify_dataset_integrity"


def preprocess_plans_command(folder: Path, plans: str, configuration: str) -> str:
    return f"nnUNetv2_preprocess -d {dataset_id(folder)} -plans_name {plans} -c {configuration}"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except UnicodeDecodeError:
        raise SlenderError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except ValueError as error:
        raise SlenderError(f"{path} is not valid JSON: {error}") from error


def write_json(path: Path, content: object) -> None:
    write_atomically(path, (json.dumps(content, indent=4) + "\n").encode())


def write_atomically(path: Path, content: bytes | Callable[[str], object]) -> None:
    """The file takes its place only once it is all on the disk. A function writes it under a given name."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        content(str(partial)) if callable(content) else partial.write_bytes(content)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        for _ in range(_SECONDS_OF_PATIENCE):
            with contextlib.suppress(PermissionError):  # Windows refuses while another program reads it.
                partial.replace(path)
                return
            time.sleep(1)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
