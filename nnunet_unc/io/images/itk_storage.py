"""Where the voxels of a NRRD, MetaImage or GIPL file are stored, and whether all of them are there.

ITK does not say which data files a header names. It fills a truncated GIPL file with zeros, and does not read a
compressed stream up to its checksum.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from isal import igzip_lib

from nnunet_unc.errors import DamagedFileError
from nnunet_unc.io.images.base import BLOCK_BYTES, require_length, require_no_excess

_GIPL_HEADER_BYTES = 256
_MAX_HEADER_BYTES = 2**21
_MAX_DATA_FILES = 2**16
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class _Syntax:
    """Patterns for the end of a text header, for its saying that the voxels are deflated, and for its data file."""

    end: bytes
    deflated: bytes
    data_file: bytes


_NRRD = _Syntax(rb"\r?\n\r?\n", rb"(?im)^encoding: *gz", rb"(?im)^data ?file: *(\S.*?)\s*$")
_METAIMAGE = _Syntax(
    rb"(?m)^ *ElementDataFile *=.*\n", rb"(?m)^ *CompressedData *= *[Tt1]", rb"(?m)^ *ElementDataFile *= *(\S.*?)\s*$"
)
_SYNTAX_BY_SUFFIX = {".nrrd": _NRRD, ".nhdr": _NRRD, ".mha": _METAIMAGE, ".mhd": _METAIMAGE}


@dataclass(frozen=True)
class _Storage:
    """The files that hold an image's voxels, the byte at which these start, and whether they are deflated."""

    files: list[Path]
    offset: int
    deflated: bool


def data_files(path: Path) -> list[Path]:
    """List the other files that the header of `path` names as holding its voxels."""
    return [file for file in _storage(path).files if file != path]


def require_whole(path: Path, voxel_bytes: int) -> None:
    """Refuse the faults that ITK overlooks in a file whose decompressed voxels take `voxel_bytes`."""
    if path.suffix.lower() == ".gipl":
        require_length(path, path.stat().st_size, _GIPL_HEADER_BYTES + voxel_bytes)
    storage = _storage(path)
    if storage.deflated:
        unpacked_bytes = sum(_unpacked_size(file, storage.offset, voxel_bytes) for file in storage.files)
        require_length(path, unpacked_bytes, voxel_bytes)


def _unpacked_size(path: Path, offset: int, voxel_bytes: int) -> int:
    """Count the bytes in the gzip or zlib stream that starts at `offset`, and check them against its checksum."""
    size = 0
    with path.open("rb") as file:
        file.seek(offset)
        is_gzip = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        file.seek(offset)
        decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP if is_gzip else igzip_lib.DECOMP_ZLIB)
        while not decompressor.eof:
            compressed = b""
            if decompressor.needs_input:
                compressed = file.read(BLOCK_BYTES)
                if not compressed:
                    raise DamagedFileError(
                        f"{path} is truncated: its compressed voxels end early. Copy or export it again."
                    )
            try:
                size += len(decompressor.decompress(compressed, BLOCK_BYTES))
            except igzip_lib.IsalError as error:
                raise DamagedFileError(f"{path} is damaged ({error}). Copy or export it again.") from error
            require_no_excess(path, size, voxel_bytes)
    return size


def _storage(path: Path) -> _Storage:
    """Find where the voxels are, from the text header of a NRRD or MetaImage file."""
    syntax = _SYNTAX_BY_SUFFIX.get(path.suffix.lower())
    if syntax is None:
        return _Storage([path], 0, deflated=False)
    with path.open("rb") as file:
        start = file.read(_MAX_HEADER_BYTES)
    end = re.search(syntax.end, start)
    header = start[: end.end()] if end else start
    deflated = re.search(syntax.deflated, header) is not None
    data_file = re.search(syntax.data_file, header)
    if data_file is None or data_file[1].upper() == b"LOCAL":
        return _Storage([path], len(header), deflated)
    names = _file_names(os.fsdecode(data_file[1]), start[data_file.end() :])
    return _Storage([path.parent / name for name in names], 0, deflated)


def _file_names(value: str, following_lines: bytes) -> list[str]:
    """Expand a header's data file field, which is a name, LIST, or a pattern with its first, last and step."""
    if value.split()[0] == "LIST":
        return [os.fsdecode(line.strip()) for line in following_lines.splitlines() if line.strip()]
    if pattern := re.fullmatch(r"(.*%[0-9]{0,2}d\S*) (-?[0-9]+) (-?[0-9]+) (-?[0-9]+)( [0-9]+)?", value):
        first, last, step = (int(number) for number in pattern.group(2, 3, 4))
        stop = last + 1 if step > 0 else last - 1
        return [pattern[1] % number for number in range(first, stop, step)[:_MAX_DATA_FILES]]
    return [value]
