"""A result's images on disk: written and read within their boxes, and shared between results that have the same."""

import os
import shutil
import stat
from pathlib import Path

from nnunet_unc.errors import DamagedFileError, wrap_read_errors
from nnunet_unc.io.files import sha256
from nnunet_unc.io.formats import nifti
from nnunet_unc.io.grid import Grid
from nnunet_unc.results.layout import Layout
from nnunet_unc.results.records import REPAIR, CaseRecord
from nnunet_unc.uncertainty.boxed_map import BoxedMap

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def write_map(layout: Layout, path: Path, boxed: BoxedMap, grid: Grid) -> None:
    """Write a map or a mask on the whole of `grid`, in the format that the ending of `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name.lower().endswith(nifti.PACKED_ENDING):
        nifti.write_box(path, boxed.values, boxed.box, boxed.outside, grid)
    else:
        layout.dataset.reader.format.write(path, boxed.dense(), grid)


def require_as_written(layout: Layout, path: Path, record: CaseRecord) -> None:
    """Raise `DamagedFileError` unless a file has the checksum that is on record for it. Format 1 has none."""
    checksum = record.checksums.get(layout.name_of(path))
    if checksum and checksum != sha256(path):
        raise DamagedFileError(f"{path} was changed or damaged after it was written. {REPAIR}")


def read_map(layout: Layout, path: Path, record: CaseRecord, grid: Grid) -> BoxedMap:
    """Read a map of the case that has this record, and that was written on `grid`."""
    for file in layout.with_sidecars(path):
        require_as_written(layout, file, record)
    image_format, recorded = layout.dataset.reader.format, record.boxes.get(layout.name_of(path))
    if recorded is None:
        return BoxedMap.whole(image_format.read(path, grid))
    if path.name.lower().endswith(nifti.PACKED_ENDING):
        with wrap_read_errors(path, REPAIR):
            values = nifti.read_box(path, recorded.box)
    else:
        values = image_format.read(path, grid)[recorded.box].copy()
    return BoxedMap(grid.shape, recorded.box, values, recorded.outside)


def share_file(source: Path, target: Path) -> None:
    """Give `target` the content of `source` without storing it again where that is safe, and else by copying.

    The two become hard links, so either can be deleted or replaced without the other. Writing into one would change
    both, so the file becomes read-only. That does not stop the user root, and Windows cannot replace a read-only file,
    so both get a copy.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.name == "posix" and os.geteuid() != 0:
        try:
            target.hardlink_to(source.resolve())
            target.chmod(target.stat().st_mode & ~_WRITABLE)
        except OSError:  # the source is on another disk or belongs to another user, or the disk has no links
            target.unlink(missing_ok=True)
        else:
            return
    shutil.copyfile(source, target)
