"""Stock nnU-Net's CASE.npz, which holds one array `probabilities` of shape (heads, z, y, x).

A head is one output channel of the network: a class, the background included, or a region. Heads are streamed one at
a time, so that memory does not grow with their number.
"""

import io
import math
import struct
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.lib import format as npy

from nnunet_unc.errors import UserError, wrap_read_errors

_ENTRY = "probabilities.npy"
_REMEDY = "Predict the case again with --save_probabilities."
_ROUNDING = 1e-3
"""How far outside 0 to 1 a probability may lie before it is refused."""
_BLOCK_BYTES = 2**20
_LOCAL_HEADER = struct.Struct("<26xHH")
"""What stands before each entry of a ZIP file. It ends with the lengths of the name and extra field that follow it."""
_header_lock = threading.Lock()
"""NumPy parses a header with `ast`, which raises SystemError in Python 3.11 if two threads are in it at once."""


def checksum(path: Path) -> str:
    """Return the CRC that the archive keeps of its probabilities, which costs no pass over them."""
    with wrap_read_errors(path, _REMEDY), zipfile.ZipFile(path) as archive:
        return f"crc32:{archive.getinfo(_ENTRY).CRC:08x}"


def read_shape(path: Path) -> tuple[int, ...]:
    """Return the shape of the probabilities, normally (heads, z, y, x), without decompressing them."""
    with _open_probabilities(path) as file:
        shape, _, _ = read_npy_header(file)
    return shape


def read_heads(path: Path, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Read the probabilities one head at a time.

    Args:
        path: The .npz file.
        shape: The (heads, z, y, x) that it must have. This is checked before anything is allocated.

    Yields:
        Each head as float32 of shape (z, y, x), from 0 to 1. The CRC is checked before the last one is yielded.
    """
    with _open_probabilities(path) as file:
        stored_shape, fortran_order, dtype = read_npy_header(file)
        if stored_shape != shape or dtype.kind != "f":
            raise UserError(
                f"{path} holds {dtype} of shape {stored_shape}, but its mask and labels call for floats of shape "
                f"{shape}. {_REMEDY}"
            )
        heads: Iterable[np.ndarray]
        if fortran_order:  # the heads are interleaved, so all must be read at once
            heads = _read_values(file, math.prod(shape), dtype).reshape(shape, order="F")
        else:
            heads = (_read_values(file, math.prod(shape[1:]), dtype).reshape(shape[1:]) for _ in range(shape[0]))
        for head in heads:
            low = head.min()
            high = head.max()
            if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
                raise UserError(f"{path} holds values from {low:g} to {high:g}, which are no probabilities. {_REMEDY}")
            yield head.clip(0, 1) if low < 0 or high > 1 else head


def write_heads(path: Path, heads: Iterable[np.ndarray], shape: tuple[int, ...]) -> None:
    """Write `heads`, each of shape (z, y, x), as one float32 array of `shape` (heads, z, y, x)."""
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(_ENTRY, "w", force_zip64=True) as file,
    ):
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for head in heads:
            for plane in head:
                file.write(plane.astype("<f4").tobytes())


class _DeflatedEntry(io.BufferedIOBase):
    """A deflated entry of a ZIP file, decompressed by ISA-L and checked against its CRC.

    Decompressing is most of the time that `combine` takes, and zipfile can only use the slower zlib.
    """

    def __init__(self, archive: IO[bytes], entry: zipfile.ZipInfo) -> None:
        archive.seek(entry.header_offset)
        archive.seek(sum(_LOCAL_HEADER.unpack(archive.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
        self._archive = archive
        self._entry = entry
        self._decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
        self._bytes_left = entry.file_size
        self._crc = 0

    def read(self, size: int | None = -1) -> bytes:
        """Return the next `size` bytes, or as many as are left."""
        wanted = self._bytes_left if size is None or size < 0 else min(size, self._bytes_left)
        blocks = []
        while wanted:
            compressed = b""
            if self._decompressor.needs_input:
                compressed = self._archive.read(_BLOCK_BYTES)
                if not compressed:
                    raise EOFError("The file ends within its probabilities")
            block = self._decompressor.decompress(compressed, wanted)
            self._crc = isal_zlib.crc32(block, self._crc)
            self._bytes_left -= len(block)
            wanted -= len(block)
            blocks.append(block)
        if not self._bytes_left and self._crc != self._entry.CRC:
            raise zipfile.BadZipFile(f"Bad CRC-32 for {self._entry.filename}")
        return b"".join(blocks)


@contextmanager
def _open_probabilities(path: Path) -> Iterator[IO[bytes] | _DeflatedEntry]:
    """Open the .npy file within the archive."""
    with wrap_read_errors(path, _REMEDY), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entry = archive.getinfo(_ENTRY)
        deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        with _DeflatedEntry(file, entry) if deflated else archive.open(entry) as stream:
            yield stream


def read_npy_header(file: IO[bytes] | _DeflatedEntry) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the header of a .npy file, and return the shape, whether the order is Fortran's, and the data type."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    with _header_lock:
        return read(file)


def _read_values(file: IO[bytes] | _DeflatedEntry, count: int, dtype: np.dtype) -> np.ndarray:
    """Read the next `count` values of type `dtype`, and return them as float32."""
    values = np.empty(count, dtype)
    buffer = values.view(np.uint8).data
    for start in range(0, len(buffer), _BLOCK_BYTES):
        block = buffer[start : start + _BLOCK_BYTES]
        block[:] = file.read(len(block))
    return values.astype(np.float32, copy=False)
