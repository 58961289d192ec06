"""NIfTI-1 and NIfTI-2 files. nibabel reads and writes the header, and ISA-L compresses the voxels.

ITK is not used for them, whatever the model's reader. It fills a truncated file with zeros, turns NaN into 0, takes the
voxels of `a.nii.gz` from an `a.nii` beside it, keeps only one of sform and qform, and compresses ten times more slowly.
"""

import io
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from nibabel import Nifti1Header, Nifti2Header
from nibabel.affines import voxel_sizes
from nibabel.volumeutils import apply_read_scaling

from nnunet_unc.errors import UserError
from nnunet_unc.io.images import gzipped
from nnunet_unc.io.images.base import BLOCK_BYTES, is_invertible, our_note, require_no_excess
from nnunet_unc.io.images.grid import Box, Grid, box_shape, check_size, reverse_axes, same_position

COMPRESSED_ENDING = ".nii.gz"
ENDINGS = (COMPRESSED_ENDING, ".nii")
MAX_NIFTI1_SIZE = 2**15 - 1
"""The most voxels that NIfTI-1 allows along an axis."""
_MAX_THOROUGH_VOXELS = 2**21
"""A map of up to this many voxels is compressed thoroughly, which takes a few hundredths of a second."""
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_SPATIAL_UNIT_BITS = 0b111
_MILLIMETRES_BY_UNIT = {1: 1000.0, 3: 0.001}
"""The codes of metre and micron. Any other code is taken for millimetres."""
_NEVER_LOG = logging.CRITICAL + 1


def read_grid(path: Path, *, like_itk: bool) -> Grid:
    """Read the geometry from the header.

    Args:
        path: A .nii or .nii.gz file.
        like_itk: Whether a header with neither sform nor qform is placed as ITK places it, or as nibabel does.
    """
    with gzipped.open_for_reading(path) as file:
        header = _read_header(file)
    sizes = [int(size) for size in header.get_data_shape()]
    if math.prod(sizes[3:]) != 1 or header.get_data_dtype().kind not in "iuf":
        check_size(tuple(sizes), path)
        raise UserError(f"{path} holds several volumes or colours. Save one file for each channel.")
    grid = _geometry(header.binaryblock, like_itk=like_itk)
    return replace(grid, affine=grid.affine.copy(), path=path)


@lru_cache(maxsize=256)
def _geometry(block: bytes, *, like_itk: bool) -> Grid:
    """Work out a header's grid, without a path. That takes longer than reading a small scan, so it is remembered."""
    header = _read_header(io.BytesIO(block))
    shape = _array_shape(header)
    physical = len(header.get_data_shape()) >= 3
    unit = _MILLIMETRES_BY_UNIT.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS, 1.0)
    repaired = _repaired(header)
    pixdim = repaired["pixdim"][1:4].astype(np.float64)

    affines = _affines(repaired, np.copysign(pixdim, header["pixdim"][1:4]), like_itk=like_itk)
    if not physical:
        affines = [_in_plane(affine, pixdim) for affine in affines]
    affine, *others = (reverse_axes(np.diag([unit, unit, unit, 1]) @ affine) for affine in affines)
    if not is_invertible(affine):  # a broken sform leaves the qform
        affine = next((other for other in others if is_invertible(other)), affine)
    others = [other for other in others if is_invertible(other) and not same_position(affine, other, shape)]

    stated_size = unit * pixdim[::-1]
    scaled = physical and not np.allclose(voxel_sizes(affine), stated_size, rtol=1e-3, atol=0)
    return Grid(
        shape,
        affine,
        physical,
        Path(),
        native=header,
        note=our_note(header["descrip"].item().decode("latin-1")),
        other_affines=tuple(others),
        voxel_size=tuple(stated_size.tolist()) if scaled else None,
    )


def read_voxels(path: Path) -> np.ndarray:
    """Read the voxels as (z, y, x), with the header's slope and intercept applied."""
    with gzipped.open_for_reading(path) as file:
        header = _read_header(file)
        shape = _array_shape(header)
        dtype = header.get_data_dtype()
        offset = max(header.get_data_offset(), header.single_vox_offset)
        require_no_excess(path, offset, 0)
        file.seek(offset)
        content = gzipped.read_to_end(file, math.prod(shape) * dtype.itemsize, path)
    voxels = np.frombuffer(content, dtype, math.prod(shape)).reshape(shape)
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope, intercept) == (1, 0):
        return voxels
    return apply_read_scaling(voxels, slope, intercept).astype(np.float32)


def read_box(path: Path, box: Box) -> np.ndarray:
    """Read the voxels (z, y, x) within a box, from a file that `write_box` wrote and that is known to be unchanged."""
    with gzipped.open_for_reading(path) as file:
        header = _read_header(file)
        plane_shape = _array_shape(header)[1:]
        dtype = header.get_data_dtype()
        plane_bytes = math.prod(plane_shape) * dtype.itemsize
        voxels = np.empty(box_shape(box), dtype.newbyteorder("="))
        file.seek(header.get_data_offset() + box[0].start * plane_bytes)
        for planes in _blocks(voxels, plane_bytes):
            planes[...] = np.frombuffer(file.read(len(planes) * plane_bytes), dtype).reshape(-1, *plane_shape)[
                :, *box[1:]
            ]
    return voxels


def write(path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
    """Write `array` (z, y, x) with the geometry of `grid`, and with a note in the header."""
    header = _new_header(array.shape, array.dtype, grid)
    header["descrip"] = note
    with gzipped.open_for_writing(path) as file:
        header.write_to(file)
        for planes in _blocks(array, array[0].nbytes):
            file.write(np.ascontiguousarray(planes, header.get_data_dtype()).data.cast("B"))


def write_box(path: Path, values: np.ndarray, box: Box, outside: float, grid: Grid) -> None:
    """Write a .nii.gz file of the whole `grid`, which has `values` (z, y, x) within `box` and `outside` elsewhere.

    The planes before and after the box take next to no time.
    """
    header = _new_header(grid.shape, values.dtype, grid)
    header_bytes = io.BytesIO()
    header.write_to(header_bytes)
    fill = np.array(outside, header.get_data_dtype())
    plane_voxels = math.prod(grid.shape[1:])

    def whole_planes() -> Iterator[memoryview]:
        blocks = _blocks(values, plane_voxels * fill.nbytes)
        buffer = np.full((max(map(len, blocks), default=0), *grid.shape[1:]), fill)
        for planes in blocks:
            buffer[: len(planes), *box[1:]] = planes
            yield buffer[: len(planes)].data.cast("B")

    with path.open("wb") as file:
        stream = gzipped.SplicedGzip(file, thorough=math.prod(grid.shape) <= _MAX_THOROUGH_VOXELS)
        stream.write([header_bytes.getvalue()])
        stream.repeat(fill.tobytes(), box[0].start * plane_voxels)
        stream.write(whole_planes())
        stream.repeat(fill.tobytes(), (grid.shape[0] - box[0].stop) * plane_voxels)
        stream.finish()


def _blocks(array: np.ndarray, plane_bytes: int) -> list[np.ndarray]:
    """Cut an array (z, y, x) into views of a few planes, of which each takes `plane_bytes` in the file."""
    step = max(1, BLOCK_BYTES // plane_bytes)
    return [array[start : start + step] for start in range(0, len(array), step)]


def _new_header(shape: tuple[int, ...], dtype: np.dtype, grid: Grid) -> Nifti1Header:
    """Make a header with the sform, qform, voxel size and unit of the one that `grid` came from.

    No other field of that header is copied, since it may name the patient. It is NIfTI-1, which all software reads,
    unless `shape` (z, y, x) is too large for that.
    """
    header = Nifti1Header() if max(shape) <= MAX_NIFTI1_SIZE else Nifti2Header()
    is_2d = not grid.physical and shape[0] == 1
    header.set_data_shape(shape[:0:-1] if is_2d else shape[::-1])
    header.set_data_dtype(dtype.newbyteorder("="))
    header.set_data_offset(header.single_vox_offset)
    if isinstance(grid.native, Nifti1Header):
        for field in _GEOMETRY_FIELDS:
            header[field] = grid.native[field]
        header["pixdim"][:4] = grid.native["pixdim"][:4]
        header["xyzt_units"] = grid.native["xyzt_units"] & _SPATIAL_UNIT_BITS
    else:
        header.set_qform(reverse_axes(grid.affine), "scanner")
        header.set_sform(reverse_axes(grid.affine), "scanner")
        header.set_xyzt_units("mm")
    return header


def _read_header(file: IO[bytes]) -> Nifti1Header:
    """Read the header as it is stored. nibabel's class for NIfTI-2 is a subclass of that for NIfTI-1."""
    for header_class in (Nifti1Header, Nifti2Header):
        file.seek(0)
        block = file.read(header_class.sizeof_hdr)
        if header_class.may_contain_header(block):
            return header_class(block, check=False)
    raise ValueError("it does not start with a whole NIfTI header")


def _array_shape(header: Nifti1Header) -> tuple[int, ...]:
    """Return the sizes along (z, y, x). An axis that the image does not have has the size 1."""
    sizes = [*header.get_data_shape(), 1, 1]
    return tuple(int(size) for size in reversed(sizes[:3]))


def _repaired(header: Nifti1Header) -> Nifti1Header:
    """Return a copy with the repairs that nibabel makes on loading, such as to a voxel size that is not positive."""
    silent = logging.Logger(__name__, _NEVER_LOG)
    repaired = header.copy()
    repaired.check_fix(logger=silent, error_level=_NEVER_LOG)
    return repaired


def _affines(header: Nifti1Header, signed_pixdim: np.ndarray, *, like_itk: bool) -> list[np.ndarray]:
    """List the affines from (x, y, z) that software may take from a header, with the one that counts first."""
    forms = []
    if header["sform_code"]:
        forms.append(header.get_sform())
    if header["qform_code"]:
        try:
            forms.append(header.get_qform())
        except ValueError:  # its quaternion is no rotation, which matters only if there is no sform
            if not forms:
                raise
    if not forms:
        as_itk = np.diag([*(signed_pixdim * [-1, -1, 1]), 1])
        as_nibabel = header.get_base_affine()
        return [as_itk, as_nibabel] if like_itk else [as_nibabel, as_itk]
    # ITK takes the directions from one of the forms, but always the voxel size from pixdim.
    rescaled = [form @ np.diag([*(signed_pixdim / voxel_sizes(form)), 1]) for form in forms if is_invertible(form)]
    return [*forms, *rescaled]


def _in_plane(affine: np.ndarray, pixdim: np.ndarray) -> np.ndarray:
    """Drop the third dimension from the affine of a 2D image, as ITK does."""
    flat = np.eye(4)
    lengths = np.linalg.norm(affine[:2, :2], axis=0)
    flat[:2, :2] = affine[:2, :2] * pixdim[:2] / np.where(lengths > 0, lengths, 1)
    flat[:2, 3] = affine[:2, 3]
    return flat
