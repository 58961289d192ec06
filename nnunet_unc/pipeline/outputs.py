"""Which maps a result gets, for which labels, and how its masks are made."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.labels import ROI
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.pipeline.roi import RoiFolder
from nnunet_unc.results.layout import GENEROUS
from nnunet_unc.uncertainty.accessors import MAPS, MEAN_LOGIT, RAW_PROBABILITY

_CHOICES = (*MAPS, "lesions")


@dataclass(frozen=True)
class Outputs:
    """Which kinds of map are written, for which labels, and how they are calibrated and turned into masks.

    Attributes:
        maps: the kinds that the user chose, of `MAPS` and "lesions".
        labels: the labels that get maps and tables.
        roi: the user's masks, within which the lesions must lie.
    """

    maps: list[str]
    labels: list[str]
    thresholds: Thresholds
    calibration: Calibration | None
    roi: RoiFolder | None = None

    @classmethod
    def choose(
        cls,
        dataset: Dataset,
        maps: Sequence[str] | None,
        labels: Sequence[str] | None,
        lesions: LesionOptions | None,
        calibration: Calibration | StrPath | None,
        mask: Path | None,
    ) -> "Outputs":
        """Check a user's choices against the dataset's labels. None means all maps, all labels or the defaults."""
        scheme = dataset.labels
        if unknown := set(maps or ()) - set(_CHOICES):
            raise UserError(f"There is no map {unknown.pop()!r}. Choose from: {', '.join(_CHOICES)}.")
        indices = sorted({scheme.index(label) for label in labels or scheme.names})
        fitted = calibration if isinstance(calibration, Calibration | None) else Calibration.read(Path(calibration))
        options = lesions or (fitted.lesion_options if fitted else LesionOptions())
        kinds = [kind for kind in _CHOICES if maps is None or kind in maps]
        names = [scheme.names[index] for index in indices]
        roi = RoiFolder.find(mask, dataset) if mask else None
        return cls(kinds, names, Thresholds.of(options, scheme, fitted), fitted, roi)

    @property
    def settings(self) -> dict[str, Any]:
        """These choices as fields of `RunSettings`."""
        options = asdict(self.thresholds.options)
        settings = {"maps": self.maps, "labels": self.labels, **options, "calibration": self.calibration}
        return settings | {"masked": True} if self.roi else settings

    @property
    def map_kinds(self) -> list[str]:
        """The kinds of map that are written where a case has them. Two that `apply` needs go with the probability."""
        kinds = [kind for kind in MAPS if kind in self.maps]
        if "probability" in kinds:
            kinds += [RAW_PROBABILITY, MEAN_LOGIT]
        return [*kinds, GENEROUS, ROI]
