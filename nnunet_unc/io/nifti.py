"""Unpacking and packing NIfTI files.

ITK fills a truncated NIfTI with zeros and says nothing, and takes the voxels of `a.nii.gz` from an `a.nii` that lies
beside it. Unpacking to a private file first rules out both, and ISA-L packs floats over ten times faster than ITK.
"""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nibabel
from isal import igzip

from nnunet_unc.errors import DamagedFileError, UserError

_BLOCK = 2**22
_MAX_SPARE_BYTES = 2**28
"""Header extensions before the voxels, or padding after them."""


def require_length(path: Path, found: int, needed: int) -> None:
    if found < needed:
        raise DamagedFileError(f"{path} is truncated: it holds {found:,} of {needed:,} bytes. Copy or export it again.")


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yield an uncompressed file that is known to hold all of the voxels of `path`."""
    voxels = nibabel.load(path).dataobj
    needed = min(voxels.offset, _MAX_SPARE_BYTES) + math.prod(voxels.shape) * voxels.dtype.itemsize
    if path.suffix.lower() != ".gz":
        require_length(path, path.stat().st_size, needed)
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "image.nii")
        with igzip.open(path) as source, plain.open("wb") as target:
            while block := source.read(_BLOCK):  # to the end, where the checksum is
                target.write(block)
                if target.tell() > needed + _MAX_SPARE_BYTES:
                    raise UserError(f"{path} holds far more data than its header describes. Export it again.")
        require_length(path, plain.stat().st_size, needed)
        yield plain


@contextmanager
def packing(path: Path) -> Iterator[Path]:
    """Yield the path to write an uncompressed NIfTI to, so that it ends up at `path`."""
    if path.suffix != ".gz":
        yield path
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        plain = Path(folder, "image.nii")
        yield plain
        with (
            plain.open("rb") as source,
            path.open("wb") as target,
            igzip.IGzipFile("", "wb", 1, target, mtime=0) as packed,
        ):
            shutil.copyfileobj(source, packed, _BLOCK)
