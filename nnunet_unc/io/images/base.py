"""What every image format offers, and the checks and working copies that all of them share."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.errors import DamagedFileError, UserError, cause_of, wrap_read_errors
from nnunet_unc.io.images.grid import Grid, alignment, check_size

DAMAGED = "Check that it opens in a viewer, and copy or export it again."
BLOCK_BYTES = 2**22
MAX_SPARE_BYTES = 2**28
"""How much a file may hold besides its voxels: header extensions before them, or padding after them."""


class ImageFormat(ABC):
    """Reads and writes the files of one family of nnU-Net's readers.

    Attributes:
        endings: The endings, in lower case, of the images that these readers take.
        colour: Whether one file may hold several channels.
    """

    endings: tuple[str, ...]
    colour = False

    @property
    def mask_endings(self) -> tuple[str, ...]:
        """The endings that a user's masks may have."""
        return self.endings

    def grid(self, path: Path) -> Grid:
        """Read the geometry from the header alone, and refuse one that is too large or degenerate."""
        with wrap_read_errors(path, DAMAGED):
            grid = self._grid(path)
        check_size(grid.shape, path)
        if not is_invertible(grid.affine):
            raise UserError(f"{path} has no usable spacing or direction in its header. Correct the header.")
        return grid

    def read(self, path: Path, like: Grid) -> np.ndarray:
        """Read an image, a map or a mask. A file that is truncated or holds NaN or infinity is refused.

        Args:
            path: A file with one value in each voxel.
            like: A grid that covers the same voxels, in any axis order.

        Returns:
            The voxels in the file's data type and in the axis order of `like`, of shape `like.shape`.
        """
        voxels = self._read_aligned(path, like)
        require_finite(voxels, path)
        return voxels

    def read_grey(self, path: Path, like: Grid) -> np.ndarray:
        """Read an image for display. As `read`, but colours become their brightness and NaN is let through."""
        return self._read_aligned(path, like)

    @abstractmethod
    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        """Write an image in the format that the ending of `path` names, with the `sidecars` that this needs.

        Args:
            path: The file to write.
            array: The voxels, of shape `grid.shape`. Their data type is kept.
            grid: The geometry, which a viewer then finds exactly as in the file that `grid` was read from.
            note: Text for the header, which comes back as `Grid.note`. Only `NOTED_ENDINGS` can hold one.

        Raises:
            OSError: If the file was not written whole.
        """

    @contextmanager
    def opened(self, path: Path) -> Iterator[Path]:
        """Yield a path from which nnU-Net's reader can safely read the image, and blame `path` if the block raises.

        Call `grid` first, since that checks the size.
        """
        with wrap_read_errors(path, DAMAGED):
            yield path

    def reader_grid(self, opened: Path, grid: Grid) -> Grid:
        """Return `grid` with the one affine that nnU-Net's reader takes from the file that `opened` yielded."""
        return replace(grid, other_affines=())

    def map_ending(self, ending: str) -> str:
        """Return the ending of the floating-point maps that go with images of `ending`."""
        return ending

    def sidecars(self, path: Path) -> list[Path]:
        """List the other files that `write` makes for `path`."""
        return []

    def companions(self, path: Path) -> list[Path]:
        """List the other files from which the voxels or the geometry of the existing image `path` come."""
        return []

    def _read_aligned(self, path: Path, like: Grid) -> np.ndarray:
        to_like = alignment(self.grid(path), like)
        with wrap_read_errors(path, DAMAGED):
            voxels = self._read(path)
        if voxels.shape != to_like.full_shape:
            raise UserError(f"{path} has several values in each voxel. Save it with one channel.")
        return to_like.view(voxels.astype(voxels.dtype.newbyteorder("="), copy=False))

    @abstractmethod
    def _grid(self, path: Path) -> Grid:
        """Read the geometry, without the checks of `grid`."""

    @abstractmethod
    def _read(self, path: Path) -> np.ndarray:
        """Read the voxels as (z, y, x) in the file's order, and raise if any are missing."""


def is_invertible(affine: np.ndarray) -> bool:
    """Tell whether a 4 x 4 affine is finite and gives each voxel a place of its own."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def require_finite(voxels: np.ndarray, path: Path) -> None:
    """Refuse voxels among which are NaN or infinity."""
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        raise UserError(f"{path} holds NaN or infinite values. Replace them in a copy, usually by 0.")


def require_length(path: Path, present_bytes: int, needed_bytes: int) -> None:
    """Refuse a file that holds fewer bytes than its header describes."""
    if present_bytes < needed_bytes:
        raise DamagedFileError(
            f"{path} is truncated: it holds {present_bytes:,} of {needed_bytes:,} bytes. Copy or export it again."
        )


def require_no_excess(path: Path, present_bytes: int, needed_bytes: int) -> None:
    """Refuse a compressed file that decompresses to far more than its header describes."""
    if present_bytes > needed_bytes + MAX_SPARE_BYTES:
        raise UserError(f"{path} holds far more data than its header describes. Export it again.")


def our_note(text: str) -> str:
    """Return the description of a header if nnunet-unc wrote it, and otherwise the empty string."""
    return text if text.startswith("nnunet-unc ") else ""


@contextmanager
def blame_temporary_folder(path: Path) -> Iterator[None]:
    """Blame the temporary folder, and not `path`, if the block fails to make a working copy of `path` there."""
    try:
        yield
    except OSError as error:
        folder = tempfile.tempdir or "for this process"  # None if Python found no folder that it can write to
        raise UserError(
            f"The temporary folder {folder} is full, missing or closed to you ({cause_of(error)}), and is needed to "
            f"work on {path}. Free some space there, or name another folder in the environment variable TMPDIR."
        ) from error


@contextmanager
def temporary_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder for work on `path`. SimpleITK can take its name."""
    with blame_temporary_folder(path):
        temporary = tempfile.TemporaryDirectory()
    with temporary as folder:
        if not is_utf8(folder):
            raise UserError(f"SimpleITK cannot use the temporary folder {folder}. Set TMPDIR to a name in UTF-8.")
        yield Path(folder)


def is_utf8(text: str | Path) -> bool:
    """Tell whether a name was valid UTF-8. Python holds any other byte of a name as a lone surrogate."""
    return re.search(r"[\ud800-\udfff]", str(text)) is None
