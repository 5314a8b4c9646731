"""The classes that a dataset.json's labels define, as nnU-Net reads them."""

import re
from collections.abc import Mapping
from typing import Any

from nnunetv2_slender.errors import SlenderError

_SYNONYMS = {
    "parenchyma": "kidney",
    "kidneys": "kidney",
    "tumor": "tumour",
    "tumors": "tumour",
    "tumours": "tumour",
    "arteries": "artery",
    "veins": "vein",
}


def foreground_classes(labels: Mapping[str, Any]) -> dict[str, list[int]]:
    """Each label's or region's ids, in the order of the network's foreground outputs."""
    ids = {name: label_ids(name, value) for name, value in labels.items()}
    classes = {name: members for name, members in ids.items() if name != "ignore" and any(members)}
    if not classes:
        raise SlenderError("dataset.json has no label besides the background.")
    if any(len(members) > 1 for members in ids.values()):
        return classes  # regions keep the file's order
    by_id = {members[0]: name for name, members in classes.items()}
    return {by_id[i]: [i] for i in sorted(by_id)}


def label_ids(name: str, value: Any) -> list[int]:
    try:
        return [int(i) for i in (value if isinstance(value, list | tuple) else [value])]
    except TypeError, ValueError, OverflowError:
        raise SlenderError(f"In dataset.json, the label {name!r} is {value!r}, not a whole number.") from None


def structure(name: str) -> str:
    """Reduce names such as "Renal_Vein" or "kidney tumor" to kidney, tumour, artery or vein."""
    core = re.sub(r"^(renal|kidney)[\s_-]+", "", name.strip().casefold())
    return _SYNONYMS.get(core, core)
