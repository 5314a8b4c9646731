"""Unpacking zip and tar archives into a scratch folder, within limits and never outside it."""

import itertools
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from nnunetv2_slender.datasets.pairing import is_junk
from nnunetv2_slender.errors import SlenderError

MAX_BYTES = 50 * 10**9
MAX_FILES = 200_000
# Encrypted zip members raise RuntimeError, and unknown methods one of its kinds.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)


def is_archive(path: Path) -> bool:
    return path.is_file() and bool(re.search(r"(?i)\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", path.name))


class Unpacker:
    """The limits hold for all its archives together."""

    def __init__(self, scratch: Path):
        self.scratch = scratch
        self.archives: dict[Path, Path] = {}  # by where they were unpacked
        self.bytes = self.files = 0

    def folder_of(self, source: Path) -> Path:
        """A folder or an image itself, or an archive's content without the folders that only wrap it."""
        if not is_archive(source):
            return source
        folder = self.unpack(source)
        while len(inside := list(itertools.islice(folder.iterdir(), 2))) == 1 and inside[0].is_dir():
            folder = inside[0]
        return folder

    def unpack(self, archive: Path) -> Path:
        folder = self.scratch / str(len(self.archives)) / archive.name.partition(".")[0]
        folder.mkdir(parents=True)
        self.archives[folder] = archive
        try:
            with _opened(archive) as members:
                # All are checked before any is written.
                places = [(self._place(archive, name, size), read) for name, size, read in members]
                for parts, read in places:
                    if parts and not any(map(is_junk, parts)):
                        folder.joinpath(*parts[:-1]).mkdir(parents=True, exist_ok=True)
                        with read() as content, folder.joinpath(*parts).open("wb") as file:
                            shutil.copyfileobj(content, file)
        except _DAMAGE as error:
            raise SlenderError(f"Cannot unpack {archive}. It may be damaged or cut short: {error}") from error
        return folder

    def _place(self, archive: Path, name: str, size: int) -> tuple[str, ...]:
        path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
        if path.anchor or any(part == ".." or ":" in part[:2] for part in path.parts):
            raise SlenderError(f"{archive} is refused, because {name!r} would lie outside its folder.")
        self.bytes, self.files = self.bytes + size, self.files + 1
        if self.bytes > MAX_BYTES or self.files > MAX_FILES:
            raise SlenderError(
                f"{archive} unpacks past the limit of {MAX_BYTES / 1e9:g} GB and {MAX_FILES:,} files. "
                "If you trust it, unpack it yourself."
            )
        return path.parts


@contextmanager
def unpacking(parent: Path) -> Iterator[Unpacker]:
    """In `parent`, since the system's temporary folder is often small. Errors name the archives."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".slender-", dir=parent) as scratch:
        unpacker = Unpacker(Path(scratch))
        try:
            yield unpacker
        except SlenderError as error:
            message = str(error)
            for folder, archive in reversed(unpacker.archives.items()):
                message = message.replace(str(folder), str(archive))
            raise SlenderError(message) from error


@contextmanager
def _opened(archive: Path) -> Iterator[Iterator[tuple[str, int, Callable[[], Any]]]]:
    """Each plain file's name, size and opener. Links are never made, so none can lead outside."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            files = (member for member in zipped.infolist() if not member.is_dir())
            yield ((file.filename, file.file_size, partial(zipped.open, file)) for file in files)
    else:
        with tarfile.open(archive) as tar:
            yield ((file.name, file.size, partial(tar.extractfile, file)) for file in tar if file.isfile())
