"""A result's images on disk: written and read within their boxes, and shared between results that have the same."""

import os
import shutil
import stat
from pathlib import Path

from nnunet_unc.io.formats import nifti
from nnunet_unc.io.grid import Grid, alignment
from nnunet_unc.results.layout import Layout
from nnunet_unc.results.records import BoxRecord
from nnunet_unc.uncertainty.boxed_map import BoxedMap

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def write_map(layout: Layout, path: Path, boxed: BoxedMap, grid: Grid) -> None:
    """Write a map or a mask on the whole of `grid`, in the format that the ending of `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name.lower().endswith(nifti.PACKED_ENDING):
        nifti.write_box(path, boxed.values, boxed.box, boxed.outside, grid)
    else:
        layout.dataset.reader.format.write(path, boxed.dense(), grid)


def read_map(layout: Layout, path: Path, recorded: BoxRecord | None, grid: Grid) -> BoxedMap:
    """Read a map on `grid`. If a box was `recorded` for it, the caller has checked that the file is as written."""
    image_format = layout.dataset.reader.format
    if recorded is None:
        return BoxedMap.whole(image_format.read(path, grid))
    if path.name.lower().endswith(nifti.PACKED_ENDING) and alignment(image_format.grid(path), grid).keeps_order:
        values = nifti.read_box(path, recorded.box)
    else:
        values = image_format.read(path, grid)[recorded.box].copy()
    return BoxedMap(grid.shape, recorded.box, values, recorded.outside)


def share_file(source: Path, target: Path) -> None:
    """Give `target` the content of `source` without storing it again, or copy it where that is not possible.

    The two become hard links, so either can be deleted or replaced without the other. Writing into one would change
    both, so the file becomes read-only. Windows cannot replace a read-only file, and so gets a copy.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.name == "posix":
        try:
            target.hardlink_to(source.resolve())
            target.chmod(target.stat().st_mode & ~_WRITABLE)
        except OSError:  # the source is on another disk or belongs to another user, or the disk has no links
            target.unlink(missing_ok=True)
        else:
            return
    shutil.copyfile(source, target)
