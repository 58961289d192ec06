"""The formats of nnU-Net's SimpleITK and nibabel readers: images that know their place in the patient."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.images import itk, itk_storage, mgh, nifti
from nnunet_unc.io.images.base import DAMAGED, ImageFormat, blame_temporary_folder, require_finite, temporary_folder
from nnunet_unc.io.images.grid import Grid

NOTED_ENDINGS = (*nifti.ENDINGS, ".nrrd", ".mha")
"""The endings of single files whose header can hold a note."""


def _has_ending(path: Path, endings: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(endings)


class MedicalFormat(ImageFormat):
    """Reads and writes each file by its own ending, so that a file means the same whatever the model's reader."""

    @property
    def mask_endings(self) -> tuple[str, ...]:
        """A mask never passes through nnU-Net's reader, so it may be of any of these formats."""
        return (*nifti.ENDINGS, *itk.ENDINGS, *mgh.ENDINGS)

    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        if _has_ending(path, nifti.ENDINGS):
            nifti.write(path, array, grid, note)
        elif _has_ending(path, mgh.ENDINGS):
            mgh.write(path, array, grid)
        else:
            itk.write(path, array, grid, note)

    def sidecars(self, path: Path) -> list[Path]:
        return itk.sidecars(path)

    def companions(self, path: Path) -> list[Path]:
        with wrap_read_errors(path, DAMAGED):
            return itk_storage.data_files(path)

    @contextmanager
    def opened(self, path: Path) -> Iterator[Path]:
        """nnU-Net gets a checked, decompressed NIfTI-1 copy of a NIfTI file, for the reasons that `nifti` gives."""
        with wrap_read_errors(path, DAMAGED):
            if _has_ending(path, nifti.ENDINGS):
                with temporary_folder(path) as folder:
                    self._copy_nifti(path, folder / "image.nii")
                    yield folder / "image.nii"
            elif _has_ending(path, mgh.ENDINGS):
                mgh.read_voxels(path)  # nibabel would not read up to the checksum
                yield path
            else:
                itk.require_whole(path)
                with itk.readable_path(path) as readable:
                    yield readable

    def _copy_nifti(self, path: Path, copy: Path) -> None:
        grid = self._grid(path)
        voxels = nifti.read_voxels(path)
        self._require_readable_nifti(grid)
        require_finite(voxels, path)
        with blame_temporary_folder(path):
            nifti.write(copy, voxels, grid)

    @abstractmethod
    def _require_readable_nifti(self, grid: Grid) -> None:
        """Refuse a NIfTI file that nnU-Net's reader cannot take."""

    def _grid(self, path: Path) -> Grid:
        if _has_ending(path, nifti.ENDINGS):
            return nifti.read_grid(path, like_itk=isinstance(self, Itk))
        if _has_ending(path, mgh.ENDINGS):
            return mgh.read_grid(path)
        return itk.read_grid(path)

    def _read(self, path: Path) -> np.ndarray:
        if _has_ending(path, nifti.ENDINGS):
            return nifti.read_voxels(path)
        if _has_ending(path, mgh.ENDINGS):
            return mgh.read_voxels(path)
        return itk.read_voxels(path)


class Itk(MedicalFormat):
    """The files of SimpleITKIO and SimpleITKIOWithReorient."""

    endings = (*nifti.ENDINGS, *itk.ENDINGS)

    @contextmanager
    def opened(self, path: Path) -> Iterator[Path]:
        """The block holds the lock that nnU-Net's calls to ITK need."""
        with super().opened(path) as readable, itk.ITK_FILE_LOCK:
            yield readable

    def reader_grid(self, opened: Path, grid: Grid) -> Grid:
        """ITK takes the qform unless the sform is the scanner's, and refuses sheared axes."""
        try:
            return replace(itk.read_grid(opened), path=grid.path)
        except RuntimeError as error:
            if "orthonormal" not in str(error):
                raise
            raise UserError(
                f"{grid.path} has sheared axes (its sform is not orthonormal), which SimpleITK rejects. Resample it to "
                "a rectangular grid or, if the shear is only rounding, replace the sform by the nearest qform."
            ) from error

    def _require_readable_nifti(self, grid: Grid) -> None:
        if max(grid.shape) > nifti.MAX_NIFTI1_SIZE:
            raise UserError(
                f"{grid.path} is too large for NIfTI-1, and SimpleITK cannot read NIfTI-2. Save it as NRRD."
            )


class Nibabel(MedicalFormat):
    """The files of NibabelIO and NibabelIOWithReorient."""

    endings = (*nifti.ENDINGS, *mgh.ENDINGS)

    def _require_readable_nifti(self, grid: Grid) -> None:
        if not grid.physical:
            raise UserError(f"{grid.path} is 2D, but this model's reader takes 3D images. Save it as 3D.")
