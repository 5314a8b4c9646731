"""The papers' datasets, as their publishers name the files and as papers split them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class PublishedCase:
    """Its files are given by their stems, or by folder and stem."""

    name: str
    is_test: bool
    image: str
    label: str
    second_observer: str | None = None
    fov: str | None = None
    person: str | None = None


@dataclass(frozen=True)
class PublishedSet:
    name: str
    cases: Sequence[PublishedCase]
    credit: Mapping[str, str]
    labels: Mapping[str, int] = field(default_factory=lambda: {"vessel": 1})
    channels: Sequence[str] | None = None
    #: For deriving a field of view: the red around the lit disc, at most, as a share of the brightest.
    surround: float | None = None
    #: A challenge keeps its test labels to itself.
    may_lack_test_labels: bool = False


def _chase(child: int, eye: str) -> PublishedCase:
    name = f"Image_{child:02d}{eye}"
    return PublishedCase(name, child > 10, name, f"{name}_1stHO", f"{name}_2ndHO", person=name[:-1])


def _stare(number: int) -> PublishedCase:
    name = f"im{number:04d}"
    return PublishedCase(name, number <= 5, name, f"{name}.ah", f"{name}.vk")


def _drive(number: int) -> PublishedCase:
    is_test = number <= 20
    name = f"{number:02d}_{'test' if is_test else 'training'}"
    return PublishedCase(name, is_test, name, f"{name[:2]}_manual1", f"{name[:2]}_manual2", f"{name}_mask")


_STARE_NUMBERS = (1, 2, 3, 4, 5, 44, 77, 81, 82, 139, 162, 163, 235, 236, 239, 240, 255, 291, 319, 324)

SETS = {
    "chase": PublishedSet(
        "CHASE_DB1",
        [_chase(child, eye) for child in range(1, 15) for eye in "LR"],
        {
            "citation": "Fraz et al. 2012, IEEE Transactions on Biomedical Engineering 59(9)",
            "licence": "CC BY 4.0",
        },
        surround=0.04,
    ),
    "stare": PublishedSet(
        "STARE",
        [_stare(number) for number in _STARE_NUMBERS],
        {"citation": "Hoover et al. 2000, IEEE Transactions on Medical Imaging 19(3)"},
        surround=0.17,
    ),
    "drive": PublishedSet(
        "DRIVE",
        [_drive(number) for number in range(1, 41)],
        {"citation": "Staal et al. 2004, IEEE Transactions on Medical Imaging 23(4)"},
        may_lack_test_labels=True,
    ),
    "kipa22": PublishedSet(
        "KiPA22",
        [PublishedCase(str(n), n >= 70, f"image/{n}", f"label/{n}") for n in range(100)],
        {"citation": "The Kidney Parsing Challenge 2022"},
        labels={"vein": 1, "kidney": 2, "artery": 3, "tumour": 4},
        channels=["CT"],
        may_lack_test_labels=True,
    ),
}
