"""The calibration file: the parts that `calibrate` fitted, and what they were fitted on."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError, model_validator

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.conformal import Limits, MaskSize, volume_columns
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.calibration.recalibration import Recalibration
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD
from nnunet_unc.errors import UserError, later_format
from nnunet_unc.image_checks.shift_alarm import ShiftAlarm
from nnunet_unc.io.files import StrPath, digest, read_json
from nnunet_unc.io.json_model import Part, Share
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.settings import PROBABILITY_OPTIONS

FORMAT = 3
_REMEDY = "Make it again with `nnunet-unc calibrate`."
_SHAPING = (*PROBABILITY_OPTIONS, "out_of_fold", "fast")
"""The settings that shape a probability. Results of formats 1 and 2 have `fast`, where later ones have `passes`."""


def ensemble_id(ensemble: str, settings: Mapping[str, Any]) -> str:
    """Return a hash of the members and of every setting that shapes their probability.

    A setting that is off does not enter it, so a new setting leaves the hashes in stored calibrations valid.
    """
    return digest([ensemble, {key: settings[key] for key in _SHAPING if settings.get(key)}])


def case_marks(case: str, checksums: list[str]) -> set[str]:
    """Return short hashes of a case's name and of its input files, by which it is known again without being named."""
    return {digest(mark)[:12] for mark in (case, checksums) if mark}


class MemberCount(NamedTuple):
    """The number of a case's members, and of the checkpoints or dropout samples that they are of.

    The two differ where members are views of one checkpoint, which disagree less than checkpoints do.
    """

    members: int
    checkpoints: int


class Bounds(Part):
    """The conformal bounds of one label. Each is None if the patients did not support it.

    Attributes:
        level: the share that they hold at, such as 0.9.
        non_empty, empty: the limits of the intervals for the volume and the number of lesions, for each kind of mask.
        generous_threshold: the raw probability from which on a voxel is in the generous mask.
        volume_factor: format 1 had this in place of the limits; see `format_1_volume_interval`.
    """

    level: Share
    non_empty: Limits | None = None
    empty: Limits | None = None
    generous_threshold: Share | None = None
    volume_factor: NonNegativeFloat | None = None

    @property
    def has_intervals(self) -> bool:
        """Whether any mask gets an interval."""
        return any(part is not None for part in (self.non_empty, self.empty, self.volume_factor))

    def interval_columns(self, size: MaskSize, voxel_ml: float) -> dict[str, float]:
        """Return the intervals of a mask as columns of cases.csv. They are NaN if its kind of mask has no limits."""
        limits = self.non_empty if size.voxels else self.empty
        low, high = size.volume_interval(limits.volume) if limits else (math.nan, math.nan)
        fewest, most = size.lesion_interval(limits.lesions) if limits else (math.nan, math.nan)
        return volume_columns(low, high, voxel_ml) | {"lesions_low": fewest, "lesions_high": most}


class LabelCalibration(Part):
    """What was fitted for one label.

    Attributes:
        recalibration: the map from the raw probability to the new one.
        threshold: on the raw probability, or None with several exclusive classes.
        lesion_model: gives `p_real`, if there is one.
        bounds: the conformal bounds, if there are any.
        case_models: the Dice to expect of the masks at `threshold` and, if that was moved, of those before it was.
        cross_validation: the scores behind each choice, for the reader.
    """

    recalibration: Recalibration
    threshold: Share | None
    lesion_model: LesionModel | None = None
    bounds: Bounds | None = None
    case_models: tuple[CaseModel, ...] = ()
    cross_validation: dict[str, float] = Field(default_factory=dict)

    @property
    def moves_threshold(self) -> bool:
        """Whether the mask has another threshold than without a calibration."""
        return self.threshold not in (None, DEFAULT_THRESHOLD)

    @property
    def changes_probability(self) -> bool:
        """Whether the probability is recalibrated at all."""
        return self.recalibration.method != "none"


class Calibration(Part):
    """The content of a calibration file. `calibrate` returns one, and `Calibration.read` opens one.

    Attributes:
        format: the number of the file format.
        version: the release of nnunet-unc that fitted it.
        ensemble: a hash of the members and settings that it was fitted on. Its bounds hold only for that ensemble.
        members: the number of members that predicted a case.
        checkpoints: the number of checkpoints or dropout samples that those members are of. Formats 1 and 2 have
            none, since their members were never single views.
        out_of_fold: whether each case was predicted only by the folds that did not see it. The recalibration then
            applies to the mean of an ensemble's logits, which is on the scale of a single fold.
        patients: the number of patients.
        connectivity: that of the lesions that it was fitted on.
        min_lesion_voxels: the smallest size of those lesions.
        label_values: the mask values that belong to each label.
        labels: what was fitted for each label.
        fitted_on: short hashes of the cases' names and files, by which `report` knows them again.
        shift_alarm: tells an image that is unlike those of the cases, if there were enough of them.
    """

    format: int = FORMAT
    version: str
    ensemble: str
    members: int
    checkpoints: int | None = None
    out_of_fold: bool
    patients: int
    connectivity: Literal[6, 18, 26]
    min_lesion_voxels: PositiveInt
    label_values: dict[str, tuple[int, ...]]
    labels: dict[str, LabelCalibration]
    fitted_on: tuple[str, ...]
    shift_alarm: ShiftAlarm | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if set(self.labels) != set(self.label_values):
            raise ValueError("labels and label_values must name the same labels")
        return self

    @classmethod
    def read(cls, path: StrPath) -> "Calibration":
        """Read a calibration file of this format or an earlier one. Raises `UserError` if it is none."""
        return cls.parse(read_json(Path(path), _REMEDY), Path(path))

    @classmethod
    def parse(cls, content: Any, path: Path) -> "Calibration":
        """Do the same for the JSON data of a file. Error messages name `path`."""
        if isinstance(content, dict) and "fitted_on" in content and content.get("format") not in range(1, FORMAT + 1):
            raise later_format(path, content.get("format"), FORMAT)
        try:
            calibration = cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
            raise UserError(f"{path} is no calibration file ({cause}). {_REMEDY}") from None
        if calibration.format == 1:
            calibration = calibration._from_format_1()
        return calibration.model_copy(update={"format": FORMAT})

    def _from_format_1(self) -> "Calibration":
        """Format 1 has the same fields, but gave an out-of-fold fit a `p_real`, which does not suit an ensemble."""
        labels = self.labels
        if self.out_of_fold:
            labels = {label: fit.model_copy(update={"lesion_model": None}) for label, fit in labels.items()}
        return self.model_copy(update={"labels": labels})

    @property
    def lesion_options(self) -> LesionOptions:
        """The options that its thresholds, `p_real` and intervals belong to."""
        return LesionOptions(None, self.connectivity, self.min_lesion_voxels)

    @property
    def needs_mean_logits(self) -> bool:
        """Whether it changes any probability, and does so from the mean of the members' logits."""
        return self.out_of_fold and any(fit.changes_probability for fit in self.labels.values())

    @property
    def level(self) -> float | None:
        """The share of new cases that its bounds hold for, or None if it has no bounds of any kind."""
        levels = [part.level for fit in self.labels.values() for part in (fit.bounds, *fit.case_models) if part]
        return levels[0] if levels else None

    def require_labels(self, labels: LabelScheme) -> None:
        """Raise `UserError` unless it was fitted for these labels."""
        if self.label_values != dict(zip(labels.names, labels.values, strict=True)):
            raise UserError(
                f"The calibration is for the labels {self.label_values}, but the model has {labels.names} "
                f"with the values {labels.values}. Use a calibration of this dataset."
            )

    def was_fitted_on(self, case: str, checksums: list[str]) -> bool:
        """Say whether a case of this name, or with these checksums of its input files, was among those fitted on."""
        return not case_marks(case, checksums).isdisjoint(self.fitted_on)
