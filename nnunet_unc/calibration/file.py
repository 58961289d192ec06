"""The calibration file: the parts that `calibrate` fitted, and what they were fitted on."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError, model_validator

from nnunet_unc.calibration.bounds.intervals import Limits, MaskSize, volume_columns
from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.calibration.lsu_model import LsuModel
from nnunet_unc.calibration.recalibration import Recalibration
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD
from nnunet_unc.calibration.training_model import TrainingModel
from nnunet_unc.errors import UserError, later_format
from nnunet_unc.image_checks.shift_alarm import ShiftAlarm
from nnunet_unc.io.files import StrPath, digest, read_json
from nnunet_unc.io.json_model import Part, Share
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.settings import PROBABILITY_OPTIONS

FORMAT = 5
RestsOn = Literal["held_out", "declared_held_out", "out_of_fold", "unknown"]
_MARK_DIGITS = 12
_REMEDY = "Make it again with `nnunet-unc calibrate`."
_SHAPING = (*PROBABILITY_OPTIONS, "out_of_fold", "fast")
"""The settings that shape a probability. Results of formats 1 and 2 have `fast`, where later ones have `passes`."""


def ensemble_id(ensemble: str, settings: Mapping[str, Any]) -> str:
    """Return a hash of the members and of every setting that shapes their probability.

    A setting that is off does not enter it, so a new setting leaves the hashes in stored calibrations valid.
    """
    return digest([ensemble, {key: settings[key] for key in _SHAPING if settings.get(key)}])


def case_marks(groups: Iterable[Sequence[str]]) -> set[str]:
    """Return a short hash of each group of checksums of a case's files, by which the case is known again.

    Its name gets none: a name is often a record number, which can be found from its hash by trying all numbers.
    """
    return {digest(checksums)[:_MARK_DIGITS] for checksums in groups if checksums}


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
        generous_threshold: the raw probability from which on a voxel is in the generous mask, if the mask is not empty.
        empty_generous_threshold: the same for an empty mask.
        volume_factor: format 1 had this in place of the limits; see `format_1_volume_interval`.
    """

    level: Share
    non_empty: Limits | None = None
    empty: Limits | None = None
    generous_threshold: Share | None = None
    empty_generous_threshold: Share | None = None
    volume_factor: NonNegativeFloat | None = None

    @property
    def has_intervals(self) -> bool:
        """Whether any mask gets an interval."""
        return any(part is not None for part in (self.non_empty, self.empty, self.volume_factor))

    @property
    def generous_thresholds(self) -> list[float]:
        """Those of both kinds of mask, as far as they exist."""
        return [each for each in (self.generous_threshold, self.empty_generous_threshold) if each is not None]

    def interval_columns(self, size: MaskSize, voxel_ml: float) -> dict[str, float]:
        """Return the intervals of a mask as columns of cases.csv. They are NaN if its kind of mask has no limits."""
        limits = (self.non_empty if size.voxels else self.empty) or Limits()
        low, high = limits.volume_interval(size)
        fewest, most = limits.lesion_interval(size)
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
    lesion_model: LesionModel | LsuModel | None = None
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

    def from_format_3(self) -> "LabelCalibration":
        """Up to format 3, empty and non-empty masks shared the generous mask's threshold."""
        if self.bounds is None:
            return self
        bounds = self.bounds.model_copy(update={"empty_generous_threshold": self.bounds.generous_threshold})
        return self.model_copy(update={"bounds": bounds})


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
        rests_on: what is known of the cases. `held_out`: the splits show that no member was trained on them.
            `declared_held_out`: the user said so. `out_of_fold`: see above. `unknown`: nothing, so there are no bounds.
            Formats 1 to 3 did not record this, and have None.
        patients: the number of patients. With both kinds of case, these and the fields above are the held-out ones'.
        training_patients: the number of training patients, whose out-of-fold cases fitted the error model.
        training_model: the model whose folds predicted those. Formats 1 to 4 have none, and no error model of them.
        masked: whether its cases had only the lesions within an ROI.
        connectivity: that of the lesions that it was fitted on.
        min_lesion_voxels: the smallest size of those lesions.
        label_values: the mask values that belong to each label.
        labels: what was fitted for each label.
        fitted_on: short hashes of the cases' files, by which `report` knows them again.
        shift_alarm: tells an image that is unlike those of the cases, if there were enough of them.
    """

    format: int = FORMAT
    version: str
    ensemble: str
    members: int
    checkpoints: int | None = None
    out_of_fold: bool
    rests_on: RestsOn | None = None
    patients: int
    training_patients: int = 0
    training_model: TrainingModel | None = None
    masked: bool = False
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
        if calibration.format < 4:
            labels = {label: fit.from_format_3() for label, fit in calibration.labels.items()}
            calibration = calibration.model_copy(update={"labels": labels})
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
        return levels[0] if levels and not self.out_of_fold else None

    def require_labels(self, labels: LabelScheme) -> None:
        """Raise `UserError` unless it was fitted for these labels."""
        if self.label_values != dict(zip(labels.names, labels.values, strict=True)):
            raise UserError(
                f"The calibration is for the labels {self.label_values}, but the model has {labels.names} "
                f"with the values {labels.values}. Use a calibration of this dataset."
            )

    def was_fitted_on(self, case: str, groups: Iterable[Sequence[str]]) -> bool:
        """Say whether a case with any of these groups of checksums was among those fitted on.

        Calibrations of releases up to 0.3.1 also know a case by its name.
        """
        return not {digest(case)[:_MARK_DIGITS], *case_marks(groups)}.isdisjoint(self.fitted_on)
