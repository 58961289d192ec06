"""FreeSurfer's .mgh and .mgz files, through nibabel."""

import math
from pathlib import Path
from typing import IO

import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader, MGHImage

from nnunet_unc.errors import UserError
from nnunet_unc.io.images import gzipped
from nnunet_unc.io.images.base import require_length
from nnunet_unc.io.images.grid import Grid, reverse_axes

ENDINGS = (".mgz", ".mgh")
_HEADER_BYTES = 284
_GEOMETRY_FIELDS = ("delta", "Mdc", "Pxyz_c")


def read_grid(path: Path) -> Grid:
    """Read the geometry from the header."""
    with gzipped.open_for_reading(path) as file:
        header = _read_header(file, path)
    sizes = tuple(int(size) for size in header.get_data_shape())
    if len(sizes) > 3:
        raise UserError(f"{path} holds several volumes. Save one file for each channel.")
    return Grid(sizes[::-1], reverse_axes(header.get_affine().astype(np.float64)), True, path, native=header)


def read_voxels(path: Path) -> np.ndarray:
    """Read the voxels as (z, y, x)."""
    with gzipped.open_for_reading(path) as file:
        header = _read_header(file, path)
        sizes = [int(size) for size in header.get_data_shape()]
        dtype = header.get_data_dtype()
        content = gzipped.read_to_end(file, math.prod(sizes) * dtype.itemsize, path)
    return np.frombuffer(content, dtype, math.prod(sizes)).reshape(sizes[::-1])


def write(path: Path, array: np.ndarray, grid: Grid) -> None:
    """Write `array` (z, y, x). The format has few data types, so other types become int32 or float32."""
    if array.dtype.name not in ("uint8", "int16"):
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32, copy=False)
    image = MGHImage(array.T, reverse_axes(grid.affine))
    if isinstance(grid.native, MGHHeader):
        for field in _GEOMETRY_FIELDS:
            image.header[field] = grid.native[field]
    with gzipped.open_for_writing(path) as file:
        file.write(image.to_bytes())


def _read_header(file: IO[bytes], path: Path) -> MGHHeader:
    """Read the part of the header that stands before the voxels. The part after them holds no geometry."""
    block = file.read(_HEADER_BYTES)
    require_length(path, len(block), _HEADER_BYTES)
    _, footer_offset = MGHHeader.template_dtype.fields["tr"]
    return MGHHeader(block[:footer_offset])
