"""Which maps and columns a result gets, and what its calibration holds for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.file import Calibration, MemberCount
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.pipeline.recalibrated import Recalibrated
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.layout import GENEROUS, RAW_PROBABILITY
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import RunRecord
from nnunet_unc.results.rounded import RoundedMaps
from nnunet_unc.uncertainty.prediction import MAPS, MEAN_LOGIT, Prediction
from nnunet_unc.uncertainty.quantization import SMALLEST_PROBABILITY

_CHOICES = (*MAPS, "lesions")


@dataclass(frozen=True)
class Outputs:
    """Which kinds of map are written, for which labels, and how they are calibrated and turned into masks.

    Attributes:
        maps: the kinds that the user chose, of `MAPS` and "lesions".
        labels: the labels that get maps and tables.
    """

    maps: list[str]
    labels: list[str]
    thresholds: Thresholds
    calibration: Calibration | None

    @classmethod
    def choose(
        cls,
        scheme: LabelScheme,
        maps: Sequence[str] | None,
        labels: Sequence[str] | None,
        lesions: LesionOptions | None,
        calibration: Calibration | StrPath | None,
    ) -> "Outputs":
        """Check a user's choices against the dataset's labels. None means all maps, all labels or the defaults."""
        if unknown := set(maps or ()) - set(_CHOICES):
            raise UserError(f"There is no map {unknown.pop()!r}. Choose from: {', '.join(_CHOICES)}.")
        indices = sorted({scheme.index(label) for label in labels or scheme.names})
        fitted = calibration if isinstance(calibration, Calibration | None) else Calibration.read(Path(calibration))
        options = lesions or (fitted.lesion_options if fitted else LesionOptions())
        kinds = [kind for kind in _CHOICES if maps is None or kind in maps]
        return cls(kinds, [scheme.names[index] for index in indices], Thresholds.of(options, scheme, fitted), fitted)

    @property
    def settings(self) -> dict[str, Any]:
        """These choices as fields of `RunSettings`."""
        options = asdict(self.thresholds.options)
        return {"maps": self.maps, "labels": self.labels, **options, "calibration": self.calibration}

    @property
    def map_kinds(self) -> list[str]:
        """The kinds of map that are written where a case has them. Two that `apply` needs go with the probability."""
        kinds = [kind for kind in MAPS if kind in self.maps]
        if "probability" in kinds:
            kinds += [RAW_PROBABILITY, MEAN_LOGIT]
        return [*kinds, GENEROUS]

    @property
    def has_fitted_options(self) -> bool:
        """Whether the lesion options are those that the calibration was fitted with."""
        return self.calibration is not None and self.thresholds.options == self.calibration.lesion_options

    def lesion_model(self, label: str, members: MemberCount) -> LesionModel | None:
        """Return the model of `p_real`, unless the lesion options or the members change what LSU means."""
        if self.calibration is None or not self.has_fitted_options or not self.calibration.suits_lesions_of(members):
            return None
        return self.calibration.labels[label].lesion_model

    def case_model(self, label: str, scheme: LabelScheme) -> CaseModel | None:
        """Return the calibration's model of the Dice of these masks, if it has one."""
        if self.calibration is None:
            return None
        return self.calibration.case_model(label, self.thresholds.options, self.thresholds.raw(label, scheme))

    def bounds_hold(self, run: RunRecord, scan: ScanRecord | None) -> bool:
        """Say whether the calibration is of this ensemble, and nothing shows the image to be unlike its own."""
        if self.calibration is None or not run.is_ensemble_of(self.calibration):
            return False
        return scan is None or not scan.objections(self.calibration)

    def as_stored(self, source: Prediction | CaseResult, grid: Grid, *, is_calibrated: bool, bounded: bool) -> CaseMaps:
        """Return a case's maps as the result is to hold them: rounded, and then changed by the calibration.

        Args:
            source: the maps. Those that another result has stored stay as they are.
            is_calibrated: whether the calibration is in them already.
            bounded: whether its bounds hold for the case.
        """
        maps: CaseMaps
        if isinstance(source, CaseResult):
            maps = RoundedMaps(source, source.prediction) if source.prediction else source
        else:
            maps = RoundedMaps(source, source)
        if self.calibration is None or is_calibrated:
            return maps
        return Recalibrated(maps, self.calibration, grid, bounded=bounded)

    def caveats(self, run: RunRecord) -> list[str]:
        """Say in sentences where `run` uses the calibration beyond what it was fitted for."""
        if (fitted := self.calibration) is None:
            return []
        caveats = []
        bounds = [fit.bounds for fit in fitted.labels.values() if fit.bounds]
        bounds_hold = bool(bounds) and run.is_ensemble_of(fitted)
        if fitted.needs_mean_logits:
            caveats.append(
                "Its calibration was fitted on out-of-fold predictions, so it is applied to the mean of the members' "
                "logits. One that is fitted on held-out patients suits an ensemble better."
            )
        elif fitted.out_of_fold:
            caveats.append(
                "Its calibration was fitted on out-of-fold predictions, and leaves the probabilities as they are."
            )
        elif not run.is_ensemble_of(fitted):
            caveat = (
                f"Its calibration was fitted on another ensemble, or other settings, with {fitted.members} member(s) "
                "and may fit these less well."
            )
            caveats.append(f"{caveat} The conformal bounds do not hold here and are left out." if bounds else caveat)
        elif bounds_hold and not run.knows_checkpoints:
            caveats.append(
                "Stock folders do not record their checkpoints. The conformal bounds hold only if these are the "
                "ones that the calibration was fitted with."
            )
        if bounds_hold and not self.has_fitted_options and any(each.has_intervals for each in bounds):
            caveats.append(
                "The lesion options are not those of its calibration, so the intervals for the volume and the number "
                "of lesions are left out."
            )
        if bounds_hold and any(0 < (each.generous_threshold or 0) < SMALLEST_PROBABILITY for each in bounds):
            caveats.append(
                "Its generous mask begins at a lower probability than is stored now, and so is the whole image. "
                "Fit the calibration again."
            )
        if any(fit.lesion_model for fit in fitted.labels.values()):
            if not self.has_fitted_options:
                caveats.append("The lesion options are not those of its calibration, so p_real is left out.")
            elif run.settings.out_of_fold or not fitted.suits_lesions_of(run.count_members(range(len(run.members)))):
                views = f" from {fitted.checkpoints} checkpoint(s)" if fitted.checkpoints else ""
                caveats.append(
                    f"p_real was fitted for {fitted.members} member(s){views}, and is left out for other numbers."
                )
        return caveats
