"""Where each file of a result folder lies."""

import re
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.io.dataset import Dataset
from nnunet_unc.io.files import listing
from nnunet_unc.uncertainty.prediction import MEAN_LOGIT

NUMBERED_MAPS = ("lesions", "candidates")
"""The maps that hold component numbers."""
GENEROUS = "generous"
RAW_PROBABILITY = "raw_probability"
"""The probability before a calibration changed it."""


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
