"""Stock nnU-Net's CASE.npz: one array `probabilities` of shape (heads, z, y, x), streamed a head at a time."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from nnunet_unc.errors import UserError, wrap_read_errors

_ENTRY = "probabilities.npy"
_REMEDY = "Predict the case again with --save_probabilities."
_ROUNDING = 1e-3


def checksum(path: Path) -> str:
    """The CRC that the archive keeps of its voxels, which costs no pass over them."""
    with wrap_read_errors(path, _REMEDY), zipfile.ZipFile(path) as archive:
        return f"crc32:{archive.getinfo(_ENTRY).CRC:08x}"


def read_heads(path: Path, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield each head as float32. The header must promise `shape` before anything is allocated."""
    with wrap_read_errors(path, _REMEDY), zipfile.ZipFile(path) as archive, archive.open(_ENTRY) as file:
        if archive.getinfo(_ENTRY).compress_type == zipfile.ZIP_DEFLATED:
            # Unpacking is most of the time of `combine`, and zipfile offers no choice of library. It checks the CRC.
            vars(file)["_decompressor"] = isal_zlib.decompressobj(-15)
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        found, fortran, dtype = read_header(file)
        if found != shape or dtype.kind != "f":
            raise UserError(
                f"{path} holds {dtype} of shape {found}, but its mask and labels call for floats of shape {shape}. "
                + _REMEDY
            )

        def take(count: int) -> np.ndarray:
            values = np.empty(count, dtype)
            buffer = values.view(np.uint8).data
            for start in range(0, len(buffer), 2**20):
                block = buffer[start : start + 2**20]
                block[:] = file.read(len(block))
            return values.astype(np.float32, copy=False)

        voxels = math.prod(shape[1:])
        heads = (take(voxels).reshape(shape[1:]) for _ in range(shape[0]))
        for head in take(math.prod(shape)).reshape(shape, order="F") if fortran else heads:
            low, high = head.min(), head.max()
            if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
                raise UserError(f"{path} holds values from {low:g} to {high:g}, which are no probabilities. {_REMEDY}")
            yield head.clip(0, 1) if low < 0 or high > 1 else head


def write_heads(path: Path, heads: Iterable[np.ndarray], shape: tuple[int, ...]) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(_ENTRY, "w", force_zip64=True) as file,
    ):
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for head in heads:
            for plane in head:
                file.write(plane.astype("<f4").tobytes())
