"""NRRD, MetaImage and GIPL files, through SimpleITK."""

import math
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.affines import voxel_sizes

from nnunet_unc.errors import UserError
from nnunet_unc.io.images import itk_storage
from nnunet_unc.io.images.base import blame_temporary_folder, is_utf8, our_note, temporary_folder
from nnunet_unc.io.images.grid import LPS_TO_RAS, Grid, check_size, reverse_axes

ENDINGS = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd", ".gipl")
ITK_FILE_LOCK = threading.RLock()
"""Held during every ITK call that reads or writes a file.

SimpleITK releases the GIL, but ITK's NIfTI reader keeps the last file name, and its NRRD library the last errors, in
variables that all threads share. Two calls at once can corrupt the heap.
"""
_NOTE_KEY = "nnunet_unc"
_DATA_SUFFIXES = {".mhd": ".zraw", ".nhdr": ".raw.gz"}
"""The ending that ITK gives the compressed data file of a detached header."""


@dataclass(frozen=True)
class ItkGeometry:
    """An image's geometry as ITK holds it: along (x, y) or (x, y, z), in LPS, with the direction row by row."""

    spacing: Sequence[float]
    origin: Sequence[float]
    direction: Sequence[float]

    @classmethod
    def of(cls, grid: Grid) -> "ItkGeometry":
        """Return the geometry of any grid, and without rounding if ITK read it."""
        if isinstance(grid.native, cls):
            return grid.native
        dimensions = 2 if grid.shape[0] == 1 and not grid.physical else 3
        lps = LPS_TO_RAS @ reverse_axes(grid.affine)
        spacing = voxel_sizes(lps)[:dimensions]
        direction = lps[:dimensions, :dimensions] / spacing
        return cls(spacing.tolist(), lps[:dimensions, 3].tolist(), direction.ravel().tolist())

    def image(self, array: np.ndarray) -> sitk.Image:
        """Make an image with this geometry of `array` (z, y, x)."""
        voxels = array if len(self.spacing) == 3 else array[0]
        image = sitk.GetImageFromArray(np.ascontiguousarray(voxels), isVector=False)
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image


def itk_grid(
    shape: Sequence[int], spacing: Sequence[float], origin: Sequence[float], direction: Sequence[float], path: Path
) -> Grid:
    """Make the grid of an array of `shape` (z, y, x) from its geometry as ITK gives it; see `ItkGeometry`."""
    dimensions = len(spacing)
    lps = np.eye(4)
    lps[:dimensions, :dimensions] = np.reshape(direction, (dimensions, dimensions)) * spacing
    lps[:dimensions, 3] = origin
    native = ItkGeometry(spacing, origin, direction)
    return Grid(tuple(shape), reverse_axes(LPS_TO_RAS @ lps), dimensions == 3, path, native=native)


@dataclass(frozen=True)
class ItkHeader:
    """What the header of a file says.

    Attributes:
        grid: The geometry.
        values_per_voxel: More than 1 for colours, vectors and the layers of a Slicer segmentation.
        voxel_bytes: The size of all voxels together, decompressed.
        metadata: The header's other fields by name.
    """

    grid: Grid
    values_per_voxel: int
    voxel_bytes: int
    metadata: dict[str, str]


def read_header(path: Path) -> ItkHeader:
    """Read the header of a 2D or 3D image."""
    reader = sitk.ImageFileReader()
    with readable_path(path) as readable, ITK_FILE_LOCK:
        reader.SetFileName(str(readable))
        reader.ReadImageInformation()
    size = reader.GetSize()
    check_size(size, path)
    if len(size) > 3:
        raise UserError(f"{path} holds several volumes or colours. Save one file for each channel.")
    shape = (1,) * (3 - len(size)) + size[::-1]
    metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if is_utf8(key)}
    grid = itk_grid(shape, reader.GetSpacing(), reader.GetOrigin(), reader.GetDirection(), path)
    values_per_voxel = reader.GetNumberOfComponents()
    value_bytes = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    return ItkHeader(
        grid=replace(grid, note=our_note(metadata.get(_NOTE_KEY, ""))),
        values_per_voxel=values_per_voxel,
        voxel_bytes=math.prod(shape) * values_per_voxel * value_bytes,
        metadata=metadata,
    )


def read_grid(path: Path) -> Grid:
    """Read the geometry of an image that has one value in each voxel."""
    header = read_header(path)
    if header.values_per_voxel > 1:
        raise UserError(f"{path} holds several volumes or colours. Save one file for each channel.")
    return header.grid


def require_whole(path: Path) -> None:
    """Refuse a file that is truncated, or whose compressed voxels are damaged."""
    itk_storage.require_whole(path, read_header(path).voxel_bytes)


def read_voxels(path: Path) -> np.ndarray:
    """Read the voxels as (z, y, x), or as (z, y, x, values) if each has several values."""
    require_whole(path)
    with readable_path(path) as readable, ITK_FILE_LOCK:
        image = sitk.ReadImage(str(readable))
    voxels = sitk.GetArrayFromImage(image)
    return voxels[None] if image.GetDimension() == 2 else voxels


def sidecars(path: Path) -> list[Path]:
    """List the data file that `write` makes for a detached header."""
    suffix = _DATA_SUFFIXES.get(path.suffix.lower())
    return [path.with_suffix(suffix)] if suffix else []


def write(path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
    """Write `array` (z, y, x), compressed. ITK overlooks a full disk, so the file is checked afterwards."""
    image = ItkGeometry.of(grid).image(array)
    if note:
        image.SetMetaData(_NOTE_KEY, note)
    with _writable_path(path) as writable:
        try:
            with ITK_FILE_LOCK:
                sitk.WriteImage(image, str(writable), useCompression=True, compressionLevel=6)
            require_whole(writable)
        except (RuntimeError, UserError) as error:
            raise OSError(
                f"{path} could not be written whole. Check that the disk is not full, that you may write there, and "
                f"that the format can hold {array.dtype}."
            ) from error


@contextmanager
def readable_path(path: Path) -> Iterator[Path]:
    """Yield a path to the file that SimpleITK can take. It aborts the process on a path that is not valid UTF-8."""
    data_files = itk_storage.data_files(path)
    for file in [path, *data_files]:
        file.open("rb").close()  # ITK would report a missing file or permission as an unknown format
    if is_utf8(path):
        yield path
        return
    with temporary_folder(path) as folder:
        link = folder / f"image{path.suffix}"
        with blame_temporary_folder(path):
            link.symlink_to(path.absolute())
            for file in data_files:
                (folder / file.name).symlink_to(file.absolute())
        yield link


@contextmanager
def _writable_path(path: Path) -> Iterator[Path]:
    """Yield a path that SimpleITK can take. What the block writes there ends up at `path`."""
    if is_utf8(path):
        yield path
        return
    with temporary_folder(path) as folder:
        written = folder / f"image{path.suffix}"
        yield written
        for written_data, data in zip(sidecars(written), sidecars(path), strict=True):
            shutil.move(written_data, data)
            written.write_bytes(written.read_bytes().replace(os.fsencode(written_data.name), os.fsencode(data.name)))
        shutil.move(written, path)
