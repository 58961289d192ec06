"""The four kinds of image file that nnU-Net reads, in the order the file stores them and in any data type.

nnU-Net's own `write_seg` casts to integers, so it cannot write maps.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import SimpleITK as sitk
import tifffile

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io import nifti
from nnunet_unc.io.files import read_json, write_json
from nnunet_unc.io.grid import Grid, alignment, check_size

_DAMAGED = "Check that it opens in a viewer, and copy or export it again."
_NIFTI = (".nii.gz", ".nii")
_REVERSED = [2, 1, 0, 3]
_NOTE_KEYS = ("ITK_FileNotes", "nnunet_unc")  # in NIfTI, and in other files
NOTED_ENDINGS = (*_NIFTI, ".nrrd", ".mha")
"""Files whose header can hold a note."""


def _ours(*notes: str) -> str:
    return next((note for note in notes if note.startswith("nnunet-unc ")), "")


class ImageFormat(ABC):
    endings: tuple[str, ...]
    colour = False
    """Whether one file may hold several channels."""

    def grid(self, path: Path) -> Grid:
        """The geometry, from the header alone."""
        with wrap_read_errors(path, _DAMAGED):
            grid = self._grid(path)
        check_size(grid.shape, path)
        if not np.isfinite(grid.affine).all() or np.linalg.matrix_rank(grid.affine[:3, :3]) < 3:
            raise UserError(f"{path} has no usable spacing or direction in its header. Correct the header.")
        return grid

    @contextmanager
    def opened(self, path: Path) -> Iterator[Path]:
        """Yield a path from which a library can safely read the image. Call `grid` first: it checks the size."""
        with wrap_read_errors(path, _DAMAGED):
            if path.name.lower().endswith(_NIFTI):
                with nifti.unpacked(path) as plain:
                    yield plain
            else:
                yield path

    def read(self, path: Path, like: Grid) -> np.ndarray:
        """The voxels of `path`, aligned by its header to `like`."""
        frame = alignment(self.grid(path), like)
        with self.opened(path) as safe:
            array = self._read(safe)
        if array.shape != frame.full_shape:
            raise UserError(f"{path} has several values in each voxel. Save it with one channel.")
        return frame.view(array)

    def read_grey(self, path: Path, like: Grid) -> np.ndarray:
        """As `read`, for display: a colour picture becomes its brightness."""
        return self.read(path, like)

    def map_ending(self, ending: str) -> str:
        """The ending for maps that go with images of `ending`."""
        return ending

    def sidecars(self, path: Path) -> list[Path]:
        """Other files that `write` makes for `path`."""
        return []

    def companions(self, path: Path) -> list[Path]:
        """List the other files from which the voxels or the geometry of the existing image `path` come."""
        return []

    def outside_file(self, grid: Grid) -> list[float]:
        """The geometry that the image file itself does not hold, so that its checksum misses it."""
        return []

    @abstractmethod
    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None: ...

    @abstractmethod
    def _grid(self, path: Path) -> Grid: ...

    @abstractmethod
    def _read(self, path: Path) -> np.ndarray: ...


def itk_grid(
    shape: Sequence[int], spacing: Sequence[float], origin: Sequence[float], direction: Sequence[float], path: Path
) -> Grid:
    n = len(spacing)
    lps = np.eye(4)
    lps[:n, :n] = np.reshape(direction, (n, n)) * spacing
    lps[:n, 3] = origin
    affine = (np.diag([-1, -1, 1, 1]) @ lps)[:, _REVERSED]
    return Grid(tuple(shape), affine, n == 3, path, (spacing, origin, direction))


def nibabel_affine(affine: np.ndarray, header: nibabel.Nifti1Header) -> np.ndarray:
    """One of nibabel's affines as a `Grid` holds it."""
    millimetres = {"meter": 1000, "micron": 0.001}.get(header.get_xyzt_units()[0], 1)
    return np.diag([millimetres] * 3 + [1]) @ affine[:, _REVERSED]


class Itk(ImageFormat):
    endings = (*_NIFTI, ".nrrd", ".mha", ".gipl")

    def _grid(self, path: Path) -> Grid:
        header = sitk.ImageFileReader()
        header.SetFileName(str(path))
        try:
            header.ReadImageInformation()
        except RuntimeError as error:
            if "orthonormal" not in str(error):
                raise
            raise UserError(
                f"{path} has sheared axes (its sform is not orthonormal), which SimpleITK rejects. Resample it to a "
                "rectangular grid or, if the shear is only rounding, replace the sform by the nearest qform."
            ) from error
        size = header.GetSize()
        if len(size) > 3 or header.GetNumberOfComponents() > 1:
            check_size(size, path)
            raise UserError(f"{path} holds several volumes or colours. Save one file for each channel.")
        if path.suffix.lower() == ".gipl":  # ITK pads these with zeros too
            voxel_bytes = sitk.Image([1, 1], header.GetPixelID()).GetSizeOfPixelComponent()
            nifti.require_length(path, path.stat().st_size, 256 + math.prod(size) * voxel_bytes)
        shape = (1,) * (3 - len(size)) + size[::-1]
        grid = itk_grid(shape, header.GetSpacing(), header.GetOrigin(), header.GetDirection(), path)
        notes = [header.GetMetaData(key) for key in _NOTE_KEYS if header.HasMetaDataKey(key)]
        return replace(grid, note=_ours(*notes))

    def _read(self, path: Path) -> np.ndarray:
        array = sitk.GetArrayFromImage(sitk.ReadImage(str(path)))
        return array[None] if array.ndim == 2 else array

    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        spacing, origin, direction = grid.native
        image = sitk.GetImageFromArray(np.ascontiguousarray(array if len(spacing) == 3 else array[0]), isVector=False)
        image.SetSpacing(spacing)
        image.SetOrigin(origin)
        image.SetDirection(direction)
        if note:
            image.SetMetaData(_NOTE_KEYS[not path.name.endswith(_NIFTI)], note)
        with nifti.packing(path) as plain:
            sitk.WriteImage(image, str(plain), useCompression=plain.suffix != ".nii", compressionLevel=1)
            if plain.suffix in (".nii", ".gipl") and plain.stat().st_size < array.nbytes:
                raise OSError(f"{path} was cut short while it was written. Is the disk full?")


class Nibabel(ImageFormat):
    endings = _NIFTI

    def _grid(self, path: Path) -> Grid:
        image = nibabel.load(path)
        if image.ndim != 3:
            raise UserError(f"{path} has shape {image.shape}, but this model's reader takes 3D images. Save it as 3D.")
        note = _ours(image.header["descrip"].item().decode("latin-1"))
        shape = tuple(int(size) for size in image.shape[::-1])
        return Grid(shape, nibabel_affine(image.affine, image.header), True, path, image.header, note)

    def _read(self, path: Path) -> np.ndarray:
        return np.asarray(nibabel.load(path, mmap=False).dataobj).T

    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        image = nibabel.Nifti1Image(array.T, None)  # geometry only: other fields may name the patient
        image.header.set_qform(*grid.native.get_qform(coded=True))
        image.header.set_sform(*grid.native.get_sform(coded=True))
        image.header.set_zooms(grid.native.get_zooms())
        image.header.set_xyzt_units(grid.native.get_xyzt_units()[0])
        image.header["descrip"] = note
        with nifti.packing(path) as plain:
            nibabel.save(image, plain)


class TiffStack(ImageFormat):
    """3D TIFF. nnU-Net keeps the spacing, which has no unit, in CASE.json; it is no part of the grid's identity."""

    endings = (".tif", ".tiff")

    def sidecars(self, path: Path) -> list[Path]:
        return [path.with_suffix(".json")]

    def outside_file(self, grid: Grid) -> list[float]:
        return list(grid.native)

    def companions(self, path: Path) -> list[Path]:
        sidecars = [*self.sidecars(path), path.with_name(re.sub(r"_[0-9]{4}$", "", path.stem) + ".json")]
        return [sidecar for sidecar in sidecars if sidecar.is_file()][:1]

    @staticmethod
    def array_shape(path: Path) -> tuple[int, ...]:
        """Return the shape of the array in any TIFF file."""
        with wrap_read_errors(path, _DAMAGED), tifffile.TiffFile(path) as file:
            return tuple(file.series[0].shape)

    def _grid(self, path: Path) -> Grid:
        shape = self.array_shape(path)
        if len(shape) != 3:
            raise UserError(f"{path} has shape {shape}, but this model's reader takes 3D stacks. Save it as one.")
        spacing = next((read_json(sidecar)["spacing"] for sidecar in self.companions(path)), [1, 1, 1])
        return Grid(shape, np.eye(4)[:, _REVERSED], False, path, spacing)

    def _read(self, path: Path) -> np.ndarray:
        return tifffile.imread(path)

    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        tifffile.imwrite(path, array, compression="zlib", photometric="minisblack")
        write_json(self.sidecars(path)[0], {"spacing": grid.native})


class Picture(ImageFormat):
    endings = (".png", ".bmp", ".tif")
    colour = True

    def map_ending(self, ending: str) -> str:
        return ".tif"

    def read_grey(self, path: Path, like: Grid) -> np.ndarray:
        alignment(self.grid(path), like)
        with self.opened(path), PIL.Image.open(path) as picture:
            return np.asarray(picture.convert("F"))[None]

    def _grid(self, path: Path) -> Grid:
        with PIL.Image.open(path) as picture:
            return Grid((1, picture.height, picture.width), np.eye(4)[:, _REVERSED], False, path)

    def _read(self, path: Path) -> np.ndarray:
        with PIL.Image.open(path) as picture:
            array = np.asarray(picture)
        if array.ndim == 3 and (array[..., :3] == array[..., :1]).all():  # grey, saved as colour
            array = array[..., 0]
        return array[None]

    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        if path.suffix == ".tif":
            tifffile.imwrite(path, array[0], compression="zlib")
        else:
            PIL.Image.fromarray(np.ascontiguousarray(array[0])).save(path)
