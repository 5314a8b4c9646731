"""Telling whether a file has changed. By its content, because copying alters times or keeps them."""

import hashlib
import zipfile
import zlib
from pathlib import Path

from nnunetv2_slender.datasets.pairing import files_in
from nnunetv2_slender.workspace.checkpoints import PTH, SAFETENSORS


def digest(path: Path) -> str:
    if path.suffix in (".npz", PTH) and zipfile.is_zipfile(path):
        # These are large, and list a checksum for each of their members.
        with zipfile.ZipFile(path) as archive:
            members = [(member.CRC, member.file_size) for member in archive.infolist()]
        return hashlib.sha256(repr(members).encode()).hexdigest()
    with path.open("rb") as file:
        if path.suffix == SAFETENSORS:  # These are large too, but store no checksum.
            checksum = 0
            while chunk := file.read(2**20):
                checksum = zlib.crc32(chunk, checksum)
            return f"crc32:{checksum:08x}:{file.tell()}"
        return hashlib.file_digest(file, "sha256").hexdigest()


def digests(folder: Path) -> dict[str, str]:
    """Of the images in it, by their stems."""
    return {name: digest(path) for name, path in files_in(folder).items()}
