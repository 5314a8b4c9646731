"""Converting any folder of images with a folder of their labels."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_slender.datasets.archives import unpacking
from nnunetv2_slender.datasets.case_tables import CaseTable
from nnunetv2_slender.datasets.colour_tables import colour_coding
from nnunetv2_slender.datasets.images import check_aligned
from nnunetv2_slender.datasets.labels import LabelCoding, find_coding
from nnunetv2_slender.datasets.masks import read_fov
from nnunetv2_slender.datasets.pairing import by_channel, files_by_stem, match, pair, skipped_files
from nnunetv2_slender.datasets.reading import read_input, stem
from nnunetv2_slender.datasets.spacings import Spacings
from nnunetv2_slender.datasets.splits import held_out
from nnunetv2_slender.datasets.writer import Case, Conversion, DatasetWriter
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.progress import Progress, no_progress


@dataclass(frozen=True)
class PairsOptions:
    """The options of `slender convert pairs`, under the same names."""

    fov: Path | None = None
    threshold: float | None = None
    labels: Mapping[str, float] | None = None
    colours: Path | None = None
    channels: Sequence[str] | None = None
    spacing: Sequence[str] | None = None
    unit: str | None = None
    group: re.Pattern[str] | None = None
    groups: Path | None = None
    test: Collection[str] = ()
    hold_out: float | None = None
    seed: int = 0


def convert_pairs(
    images: Path, labels: Path, folder: Path, options: PairsOptions, progress: Progress = no_progress
) -> Conversion:
    """Each source is a folder, an archive or one case."""
    with unpacking(folder.parent) as unpacker, DatasetWriter(folder, options.channels) as writer:
        images, labels = unpacker.folder_of(images), unpacker.folder_of(labels)
        found = {source: files_by_stem(source) for source in (images, labels)}
        cases = _cases(found[images], found[labels])
        firsts = {name: paths[0] for name, paths in cases.items()}
        label_files = pair(firsts, labels, "label")
        fov_files = pair(firsts, unpacker.folder_of(options.fov), "field-of-view mask") if options.fov else {}
        spacings = Spacings(options.spacing, options.unit, cases)
        groups = _groups(cases, options)
        test = _test_cases(groups, options)
        coding = _coding(label_files.values(), options, progress)

        for name in progress(cases, "Converting"):
            image, label = read_input(cases[name]), coding.read(label_files[name])
            check_aligned(firsts[name], image, label_files[name], label)
            if fov := read_fov(fov_files[name]) if fov_files else None:
                check_aligned(firsts[name], image, fov_files[name], fov)
            image = spacings.applied(name, firsts[name], image)
            writer.add(Case(name, image, label, fov, groups[name], name in test))

        skipped = [path.name for source, files in found.items() for path in skipped_files(source, files)]
        notes = (
            [f"Skipped, as they are not images we read: {format_list(skipped, most=8)}"] if skipped else []
        )
        if options.group and (missed := [name for name in cases if not options.group.search(name)]):
            notes.append(f"--group misses these, so each is a group by itself: {format_list(missed, most=8)}")
        # So that prediction does not trust such headers either.
        remark = {"spacing_overrides_headers": True} if spacings.overrides_headers else {}
        return Conversion(writer.finish(coding.labels, spacings.unit, **remark), coding.describe(), notes)


def _cases(images: Mapping[str, Path], labels: Mapping[str, Path]) -> dict[str, list[Path]]:
    """Each case's files. Numbered files are channels only if the labels are named after what they share."""
    grouped = by_channel(images)
    if grouped and len(grouped) == len(labels) == len(match(grouped, labels)) and not by_channel(labels):
        return grouped
    return {name: [path] for name, path in images.items()}


def _coding(paths: Collection[Path], options: PairsOptions, progress: Progress) -> LabelCoding:
    if options.colours is None:
        return find_coding(progress(paths, "Reading labels"), options.labels, options.threshold)
    if options.labels or options.threshold is not None:
        raise SlenderError("--colours names the classes itself. Leave out --labels and --threshold.")
    return colour_coding(options.colours, progress(paths, "Reading labels"))


def _groups(cases: Collection[str], options: PairsOptions) -> dict[str, str]:
    """A case that the pattern misses is a group by itself."""
    matched = {}
    if options.groups is not None:
        for name, (text, place) in CaseTable.read(options.groups, cases, ["group"]).cells("group").items():
            if not text:  # as under a spreadsheet's merged cell
                raise SlenderError(f"{place} is empty. Give each case its group, or else its own name.")
            matched[name] = text
    elif options.group is not None:
        part = min(1, options.group.groups)  # the first pair of parentheses, or else the whole match
        matched = {
            name: found[part] for name in cases if (found := options.group.search(name)) and found[part]
        }
        if not matched:
            raise SlenderError(f"--group matches none of the cases: {format_list(cases)}.")
    # Two spellings of one name must not part a person's scans.
    spellings: dict[str, str] = {}
    for name, text in matched.items():
        key = "".join(unicodedata.normalize("NFKC", text).casefold().split())
        matched[name] = spellings.setdefault(key, text)
    return {name: name for name in cases} | matched


def _test_cases(groups: Mapping[str, str], options: PairsOptions) -> set[str]:
    if options.hold_out is not None:
        return held_out(groups, options.hold_out, options.seed)
    test = {name if name in groups else stem(Path(name)) for name in options.test}
    if unknown := sorted(test - groups.keys()):
        raise SlenderError(f"--test names {format_list(unknown)}, but the cases are: {format_list(groups)}.")
    test_groups = {groups[name] for name in test}
    if leaking := [name for name, group in groups.items() if group in test_groups and name not in test]:
        raise SlenderError(
            f"These cases share a group with a test case, so add them to --test: {format_list(leaking)}."
        )
    return test
