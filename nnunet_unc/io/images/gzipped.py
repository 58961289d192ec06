"""Files that may be compressed with gzip as a whole. ISA-L does the compression, several times faster than zlib."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

from isal import igzip, isal_zlib
from zlib_ng import zlib_ng

from nnunet_unc.io.images.base import BLOCK_BYTES, require_length, require_no_excess

_COMPRESSED_SUFFIXES = (".gz", ".mgz")
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
"""It names the method, which is deflate, and no file, time or operating system."""
_LAST_BLOCK = b"\x03\x00"
_WITHOUT_HEADER = -zlib_ng.MAX_WBITS


def open_for_reading(path: Path) -> IO[bytes]:
    """Open a file, and decompress it on the way if its ending says that it is compressed."""
    return igzip.open(path) if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.open("rb")


@contextmanager
def open_for_writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a new file, and compress it if its ending asks for that. It records neither its name nor the time."""
    with path.open("wb") as file:
        if path.suffix.lower() in _COMPRESSED_SUFFIXES:
            with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressing:
                yield compressing
        else:
            yield file


class SplicedGzip:
    """Writes one gzip stream from stretches that are compressed apart, so that a repeated one is compressed once.

    Args:
        file: a new file. Call `finish` before closing it.
        thorough: whether zlib-ng does the compression. That saves a third of the bytes, but takes five times as long.
    """

    def __init__(self, file: IO[bytes], *, thorough: bool) -> None:
        self._file = file
        self._thorough = thorough
        self._checksum = 0
        self._length = 0
        file.write(_GZIP_HEADER)

    def write(self, blocks: Iterable[bytes | memoryview]) -> None:
        """Append consecutive blocks of bytes."""
        library, level = (zlib_ng, 5) if self._thorough else (isal_zlib, 1)
        packer = library.compressobj(level, wbits=_WITHOUT_HEADER)
        for block in blocks:
            self._file.write(packer.compress(block))
            self._checksum = isal_zlib.crc32(block, self._checksum)
            self._length += len(block)
        self._file.write(packer.flush(library.Z_SYNC_FLUSH))  # which ends at a whole byte, and leaves the stream open

    def repeat(self, value: bytes, count: int) -> None:
        """Append the bytes of one value `count` times, in stretches whose lengths are powers of 2."""
        while count:
            values = min(2 ** (count.bit_length() - 1), BLOCK_BYTES // len(value))
            compressed, checksum = _compressed_repeats(value, values)
            self._file.write(compressed)
            self._checksum = isal_zlib.crc32_combine(self._checksum, checksum, values * len(value))
            self._length += values * len(value)
            count -= values

    def finish(self) -> None:
        """End the stream."""
        self._file.write(_LAST_BLOCK + struct.pack("<II", self._checksum, self._length % 2**32))


@lru_cache(maxsize=256)
def _compressed_repeats(value: bytes, count: int) -> tuple[bytes, int]:
    """Return the compressed stretch in which a value is repeated, and the checksum of the decompressed one."""
    stretch = value * count
    packer = zlib_ng.compressobj(wbits=_WITHOUT_HEADER)
    return packer.compress(stretch) + packer.flush(zlib_ng.Z_SYNC_FLUSH), isal_zlib.crc32(stretch)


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
