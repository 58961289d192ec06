"""Where each file of a result folder lies, and how its maps are written and read."""

import os
import re
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import DamagedFileError, wrap_read_errors
from nnunet_unc.io.files import listing, sha256
from nnunet_unc.io.images import nifti
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.results.records import REPAIR, CaseRecord
from nnunet_unc.uncertainty.accessors import MEAN_LOGIT

NUMBERED_MAPS = ("lesions", "candidates")
"""The maps that hold component numbers."""
GENEROUS = "generous"


def file_name(label: str) -> str:
    """Turn a label into one path component for any system, by percent-encoding the characters that cannot be in it."""
    return re.sub(r'[%/\\:*?"<>|\x00-\x1f]|^\.|[. ]$', lambda match: f"%{ord(match[0]):02X}", label) or "%"


@dataclass(frozen=True)
class Layout:
    """The paths within a result folder, or within the staging folder of one of its cases."""

    folder: Path
    dataset: Dataset

    def name_of(self, path: Path) -> str:
        """Return a path within the folder as records hold it."""
        return path.relative_to(self.folder).as_posix()

    def with_sidecars(self, image: Path) -> list[Path]:
        """List an image file and the files that its format keeps beside it."""
        return [image, *self.dataset.reader.format.sidecars(image)]

    def mask_path(self, case: str) -> Path:
        """Return the path of a case's mask, which is where nnU-Net would put it."""
        return self.folder / f"{case}{self.dataset.ending}"

    def map_path(self, kind: str, label: str, case: str) -> Path:
        """Return the path of a map. Exclusive labels share one entropy map and one of mutual information."""
        owner = self.dataset.labels.owner(kind, label)
        folder = self.folder / "members" / kind if kind == MEAN_LOGIT else self.folder / kind
        if owner is not None:
            folder /= file_name(owner)
        return folder / f"{case}{self.dataset.reader.format.map_ending(self.dataset.ending)}"

    def members_path(self, case: str) -> Path:
        """Return the path of the members' sparse probabilities for a case."""
        return self.folder / "members" / f"{case}.npz"

    def record_path(self, case: str) -> Path:
        """Return the path of a case's record, which is written last and so says that the case is finished."""
        return self.folder / "members" / f"{case}.json"

    def started_cases(self) -> list[str]:
        """List the cases that have any file here. Their members' probabilities are the first to appear."""
        folder = self.folder / "members"
        if not folder.is_dir():
            return []
        return sorted({path.stem for path in listing(folder) if path.suffix in (".npz", ".json")})


_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def write_map(layout: Layout, path: Path, boxed: BoxedMap, grid: Grid) -> None:
    """Write a map or a mask on the whole of `grid`, in the format that the ending of `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name.lower().endswith(nifti.COMPRESSED_ENDING):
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
    image_format = layout.dataset.reader.format
    recorded = record.boxes.get(layout.name_of(path))
    if recorded is None:
        return BoxedMap.whole(image_format.read(path, grid))
    if path.name.lower().endswith(nifti.COMPRESSED_ENDING):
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
