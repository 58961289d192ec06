"""Files that may be packed with gzip as a whole. ISA-L does the packing, several times faster than zlib."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from isal import igzip

from nnunet_unc.io.formats.base import BLOCK_BYTES, require_length, require_no_excess

_PACKED_SUFFIXES = (".gz", ".mgz")


def open_for_reading(path: Path) -> IO[bytes]:
    """Open a file, and unpack it on the way if its ending says that it is packed."""
    return igzip.open(path) if path.suffix.lower() in _PACKED_SUFFIXES else path.open("rb")


@contextmanager
def open_for_writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a new file, and pack it on the way if its ending asks for that. It records neither its name nor the time."""
    with path.open("wb") as file:
        if path.suffix.lower() in _PACKED_SUFFIXES:
            with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packing:
                yield packing
        else:
            yield file


def read_to_end(file: IO[bytes], needed_bytes: int, path: Path) -> bytearray:
    """Read the rest of a file, up to gzip's checksum, and refuse it unless that is about `needed_bytes`.

    Memory grows with what the file really holds, and not with what its header claims.
    """
    content = bytearray()
    while block := file.read(BLOCK_BYTES):
        content += block
        require_no_excess(path, len(content), needed_bytes)
    require_length(path, len(content), needed_bytes)
    return content
