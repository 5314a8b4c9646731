"""Spotting a misspelt or unfair trainer at once, from source files, since importing them is slow."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

import nnunetv2

import nnunetv2_slender
from nnunetv2_slender.planning.settings import PLANS_KEY


def known_trainers() -> dict[str, bool]:
    """The classes defined where nnU-Net looks, and whether each is its own. Generated ones are missed."""
    own = [Path(folder, "training", "nnUNetTrainer") for folder in nnunetv2.__path__]
    others = [Path(folder) for folder in os.environ.get("nnUNet_extTrainer", "").split(os.pathsep) if folder]
    return {
        name.decode(): folder in own
        for folder in (Path(nnunetv2_slender.__path__[0], "trainers"), *others, *own)
        for path in folder.rglob("*.py")
        for name in re.findall(rb"^class (\w+)", path.read_bytes(), re.MULTILINE)
    }


def trainer_remark(name: str, known: dict[str, bool], plans: dict[str, Any]) -> str | None:
    if name not in known:
        guesses = difflib.get_close_matches(name, known, n=1) or [k for k in known if k.endswith(name)]
        return f"No trainer {name} was found." + (f" Did you mean {guesses[0]}?" if guesses else "")
    if known[name] and PLANS_KEY in plans:
        return (
            f"{name} keeps its own schedule, whatever slender plan has set. "
            "nnUNetTrainerBaseline is the stock network on your schedule."
        )
    return None
