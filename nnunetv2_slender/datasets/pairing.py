"""Finding which label belongs to which image: by name, never by position."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import product
from pathlib import Path

from nnunetv2_slender.datasets.formats import dicom
from nnunetv2_slender.datasets.reading import ENDINGS, ending, stem
from nnunetv2_slender.errors import SlenderError, format_list


def files_by_stem(source: Path) -> dict[str, Path]:
    """The images and DICOM series in a folder, hidden files aside, or the one that `source` is."""
    if not source.exists():
        raise SlenderError(f"{source} does not exist.")
    if not (found := _by_name([*filter(ending, _visible_files(source)), *_dicom_cases(source)])):
        below = " Its subfolders are not searched." * (source.is_dir() and any(_subfolders(source)))
        raise SlenderError(f"{source} holds no image.{below} These are read: {format_list(ENDINGS)}, DICOM.")
    return found


def files_in(source: Path) -> dict[str, Path]:
    """Likewise without DICOM, and a missing or empty folder is no error."""
    return _by_name(filter(ending, _visible_files(source)))


def skipped_files(source: Path, found: Mapping[str, Path]) -> list[Path]:
    """What `files_by_stem` passed over, although users can see it."""
    if source in (used := set(found.values())):
        return []
    return [path for path in (*_visible_files(source), *_subfolders(source)) if path not in used]


def by_channel(files: Mapping[str, Path]) -> dict[str, list[Path]]:
    """The cases, if all files are named as nnU-Net's: CASE_0000, CASE_0001 and so on. Otherwise none."""
    cases: dict[str, list[Path]] = defaultdict(list)
    for name, path in sorted(files.items()):
        case = name[:-5]
        if not case or name != f"{case}_{len(cases[case]):04d}":
            return {}
        cases[case].append(path)
    return dict(cases) if len({len(paths) for paths in cases.values()}) == 1 else {}


def _by_name(paths: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        name = path.resolve().name if path.is_dir() else re.sub(r"(?i)\.dcm$", "", stem(path))
        # macOS and Linux spell accents differently.
        name = unicodedata.normalize("NFC", name)
        if found.setdefault(name, path) != path:
            raise SlenderError(f"{found[name]} and {path} would both be the case {name!r}. Keep one.")
    return found


def _dicom_cases(source: Path) -> list[Path]:
    """Files that are each a series, or else the folder of slices itself. And each subfolder with DICOM."""
    own = [path for path in _visible_files(source) if not ending(path) and dicom.is_dicom(path)]
    if len(own) > 1 and len(dicom.series_in(source)) < len(own):
        return [source]
    return [*own, *filter(dicom.holds_dicom, _subfolders(source))]


def _visible_files(source: Path) -> list[Path]:
    return list(filter(Path.is_file, _visible(source.iterdir() if source.is_dir() else [source])))


def _subfolders(source: Path) -> list[Path]:
    return list(filter(Path.is_dir, _visible(source.iterdir() if source.is_dir() else [])))


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if not is_junk(path.name))


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def pair(images: dict[str, Path], source: Path, kind: str) -> dict[str, Path]:
    """For each image's stem, its file in `source`. Each side may add one constant suffix, such as _mask."""
    others = files_by_stem(source)
    if len(images) == 1 and source in others.values():
        return dict(zip(images, others.values(), strict=True))
    if shared := set(images.values()) & set(others.values()):
        raise SlenderError(
            f"{min(shared)} would be both an image and a {kind}. Keep them in separate folders."
        )
    pairs = {name: others[other] for name, other in match(images, others).values()}
    paired = set(pairs.values())
    lonely_images = [path.name for name, path in images.items() if name not in pairs]
    lonely_others = [path.name for path in others.values() if path not in paired]
    if lonely_images or lonely_others:
        raise SlenderError(
            f"Each image needs a {kind} of the same name, with at most a constant suffix such as _mask.\n"
            f"Images without a {kind}: {format_list(lonely_images) or 'none'}\n"
            f"{kind.capitalize()}s without an image: {format_list(lonely_others) or 'none'}"
        )
    return pairs


def match(stems: Collection[str], others: Collection[str]) -> dict[str, tuple[str, str]]:
    """The stems that belong together, by their common part. The suffixes that pair the most are taken."""

    def matches(suffix: str, other_suffix: str) -> dict[str, tuple[str, str]]:
        cores = [name.removesuffix(suffix) for name in stems if name.endswith(suffix)]
        return {core: (core + suffix, core + other_suffix) for core in cores if core + other_suffix in others}

    # In a lone name, nothing shows that a suffix is constant: case_1 is not case_2.
    several = min(len(stems), len(others)) > 1
    choices = [both for both in product(_suffixes(stems), _suffixes(others)) if several or not all(both)]
    return max((matches(*both) for both in choices), key=len)


def _suffixes(stems: Collection[str]) -> list[str]:
    """No suffix, then those that most stems end with, shortest first."""
    counts = Counter(name[found.start() :] for name in stems for found in re.finditer(r"[ ._-]", name))
    return ["", *sorted((suffix for suffix, count in counts.items() if 2 * count > len(stems)), key=len)]
