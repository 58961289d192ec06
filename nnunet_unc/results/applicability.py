"""What a calibration holds for, and why not. Every column, caveat and verdict that rests on one asks `applicable`."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.file import Bounds, Calibration, MemberCount
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.calibration.recalibration import Recalibration
from nnunet_unc.errors import UserError
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.image_checks.shift_alarm import ShiftResult
from nnunet_unc.results.records import RunRecord
from nnunet_unc.results.result import Result
from nnunet_unc.uncertainty.accessors import MEAN_LOGIT
from nnunet_unc.uncertainty.quantization import SMALLEST_PROBABILITY

logger = logging.getLogger(__name__)


class Limitation(Enum):
    """A way in which a result or a case is not what a calibration was fitted on.

    Attributes:
        NO_CALIBRATION: there is none.
        OUT_OF_FOLD: it was fitted on single folds, and not on their ensemble.
        UNKNOWN_PROVENANCE: the members may have been trained on its cases.
        OTHER_ENSEMBLE: it was fitted on other members, or with other settings.
        UNKNOWN_CHECKPOINTS: the members are stock folders, which seem to be its own but do not record that.
        OTHER_MEMBER_COUNT: so many members have another LSU than the one that `p_real` was fitted on.
        OTHER_OPTIONS: the result's lesion options are not the calibration's.
        NO_DICE_MODEL: it holds no estimate of Dice.
        OTHER_MASKS: it has no such estimate for masks that were made with this threshold and these options.
        NO_PROBABILITY: the result stores no probability of the label.
        REVIEWED: a reader's decisions were applied to the result.
        EDITED: the case's mask was edited by hand.
        ODD_IMAGE: the case's image is unlike those that the model or the calibration knows.
    """

    NO_CALIBRATION = auto()
    OUT_OF_FOLD = auto()
    UNKNOWN_PROVENANCE = auto()
    OTHER_ENSEMBLE = auto()
    UNKNOWN_CHECKPOINTS = auto()
    OTHER_MEMBER_COUNT = auto()
    OTHER_OPTIONS = auto()
    NO_DICE_MODEL = auto()
    OTHER_MASKS = auto()
    NO_PROBABILITY = auto()
    REVIEWED = auto()
    EDITED = auto()
    ODD_IMAGE = auto()


_VOID_BOUNDS = {Limitation.OTHER_ENSEMBLE, Limitation.ODD_IMAGE}
_VOID_INTERVALS = {*_VOID_BOUNDS, Limitation.OTHER_OPTIONS}
_VOID_DICE = {*_VOID_BOUNDS, Limitation.REVIEWED, Limitation.EDITED}
_VOID_P_REAL = {Limitation.OTHER_OPTIONS, Limitation.OTHER_MEMBER_COUNT}


@dataclass(frozen=True)
class Applicability:
    """The parts of a calibration that hold for one label. Each is None if it was not fitted, or does not hold.

    Attributes:
        limitations: why the others do not hold.
        generous: the bounds that give the generous mask.
        intervals: the bounds of the volume and the lesion count of a mask that is made with the calibration.
        case_model: the estimate of Dice, and the scores that `triage` accepts by.
        case_model_intervals: the same bounds, for any mask that `case_model` holds for at the fitted threshold.
        lesion_model: the model of `p_real`.
        keeps_intervals, keeps_dice: whether the columns that an earlier result has from this calibration stay.
    """

    limitations: frozenset[Limitation]
    generous: Bounds | None = None
    intervals: Bounds | None = None
    case_model: CaseModel | None = None
    case_model_intervals: Bounds | None = None
    lesion_model: LesionModel | None = None
    keeps_intervals: bool = False
    keeps_dice: bool = False


def applicable(
    calibration: Calibration | None,
    result: Result,
    label: str,
    *,
    scan: ScanRecord | None = None,
    edited: bool = False,
    members: MemberCount | None = None,
) -> Applicability:
    """Say which parts of a calibration hold for one label of a result, or of one of its cases.

    Args:
        calibration: the result's own, or one that is to judge it.
        scan: what is known of the case's image.
        edited: whether the case's mask was edited by hand.
        members: those that predicted the case. Without them, the answer is for all cases of the result.
    """
    run = result.run
    found = {
        Limitation.NO_CALIBRATION: calibration is None,
        Limitation.NO_PROBABILITY: label not in result.probability_labels,
        Limitation.REVIEWED: run.settings.reviewed,
        Limitation.EDITED: edited,
        Limitation.ODD_IMAGE: bool(image_objections(scan, calibration)),
    }
    if calibration is None:
        return Applicability(frozenset(limitation for limitation, is_found in found.items() if is_found))

    fit = calibration.labels[label]
    case_model = _case_model(calibration, result, label)
    is_own_ensemble = _is_own_ensemble(calibration, run)
    found |= {
        Limitation.OUT_OF_FOLD: calibration.out_of_fold,
        Limitation.UNKNOWN_PROVENANCE: calibration.rests_on == "unknown",
        Limitation.OTHER_ENSEMBLE: not is_own_ensemble,
        Limitation.UNKNOWN_CHECKPOINTS: is_own_ensemble and not run.knows_checkpoints,
        Limitation.OTHER_MEMBER_COUNT: not _has_member_count(calibration, run, members),
        Limitation.OTHER_OPTIONS: result.thresholds.options != calibration.lesion_options,
        Limitation.NO_DICE_MODEL: not fit.case_models,
        Limitation.OTHER_MASKS: case_model is None,
    }
    limitations = frozenset(limitation for limitation, is_found in found.items() if is_found)
    holds = limitations.isdisjoint
    is_at_fitted_threshold = case_model is not None and case_model.threshold == fit.threshold
    return Applicability(
        limitations,
        generous=fit.bounds if fit.bounds and fit.bounds.generous_thresholds and holds(_VOID_BOUNDS) else None,
        intervals=fit.bounds if fit.bounds and fit.bounds.has_intervals and holds(_VOID_INTERVALS) else None,
        case_model=case_model if holds(_VOID_DICE) else None,
        case_model_intervals=fit.bounds if is_at_fitted_threshold and holds(_VOID_DICE) else None,
        lesion_model=fit.lesion_model if holds(_VOID_P_REAL) else None,
        keeps_intervals=Limitation.OTHER_OPTIONS not in limitations,
        keeps_dice=holds(_VOID_DICE),
    )


def _is_own_ensemble(calibration: Calibration, run: RunRecord) -> bool:
    """A checkpoint has the same `ensemble_id` whether or not its mirrors are members, which they are from format 3 on.

    A fit on one member suits both. A fit on the mirrors reads their disagreement, which one member does not have.
    """
    return calibration.ensemble == run.ensemble_id and (calibration.members == 1 or len(run.members) > 1)


def _has_member_count(calibration: Calibration, run: RunRecord, members: MemberCount | None) -> bool:
    """A fit on one member reads only its probability, which a checkpoint also has when its mirrors are members."""
    if members is None and run.settings.out_of_fold:  # each case has only some of the members
        return False
    count = members or run.count_members(range(len(run.members)))
    if calibration.members == 1:
        return count.checkpoints == 1
    return count == (calibration.members, calibration.checkpoints or calibration.members)


def _case_model(calibration: Calibration, result: Result, label: str) -> CaseModel | None:
    """Return the model of the masks that the result's options and raw threshold make, if there is one."""
    options = result.thresholds.options
    if (options.connectivity, options.min_lesion_voxels) != (calibration.connectivity, calibration.min_lesion_voxels):
        return None
    threshold = result.thresholds.raw(label, result.dataset.labels)
    return next((model for model in calibration.labels[label].case_models if model.threshold == threshold), None)


def image_shift(scan: ScanRecord | None, calibration: Calibration | None) -> ShiftResult | None:
    """Compare an image with those of a calibration. Returns None if that cannot be told."""
    if scan is None or calibration is None or calibration.shift_alarm is None:
        return None
    return calibration.shift_alarm.judge_scan(scan.features)


def image_objections(scan: ScanRecord | None, calibration: Calibration | None) -> list[str]:
    """Say in sentences why no guarantee covers an image. There are none for an ordinary or an unchecked one."""
    sentences = [problem.message for problem in scan.findings] if scan else []
    shift = image_shift(scan, calibration)
    if shift and shift.alarm:
        sentences.append(
            f"The image is unlike those of the calibration in its {', and in its '.join(shift.aspects)}. "
            f"About {shift.false_alarm_rate:.0%} of ordinary scans raise this alarm too."
        )
    return sentences


def caveats(result: Result) -> Iterator[str]:
    """Say in sentences where a result uses its calibration beyond what that was fitted for."""
    calibration = result.run.settings.calibration
    if calibration is None:
        return
    limitations = applicable(calibration, result, result.labels[0]).limitations  # those below are alike for all labels
    bounds = [fit.bounds for fit in calibration.labels.values() if fit.bounds]
    if calibration.needs_mean_logits:
        yield (
            "Its calibration was fitted on out-of-fold predictions, so it is applied to the mean of the members' "
            "logits. One that is fitted on held-out patients suits an ensemble better."
        )
    elif Limitation.OUT_OF_FOLD in limitations:
        yield "Its calibration was fitted on out-of-fold predictions, and leaves the probabilities as they are."
    elif Limitation.OTHER_ENSEMBLE in limitations:
        consequence = " The conformal bounds do not hold here and are left out." if bounds else ""
        yield (
            f"Its calibration was fitted on another ensemble, or other settings, with {calibration.members} member(s) "
            f"and may fit these less well.{consequence}"
        )
    elif bounds and Limitation.UNKNOWN_CHECKPOINTS in limitations:
        yield (
            "Stock folders do not record their checkpoints. The conformal bounds hold only if these are the "
            "ones that the calibration was fitted with."
        )
    if Limitation.OTHER_ENSEMBLE not in limitations:
        if Limitation.OTHER_OPTIONS in limitations and any(each.has_intervals for each in bounds):
            yield (
                "The lesion options are not those of its calibration, so the intervals for the volume and the number "
                "of lesions are left out."
            )
        if any(0 < threshold < SMALLEST_PROBABILITY for each in bounds for threshold in each.generous_thresholds):
            yield (
                "Its generous mask begins at a lower probability than is stored now, and so is the whole image. "
                "Fit the calibration again."
            )
    if any(fit.lesion_model for fit in calibration.labels.values()):
        if Limitation.OTHER_OPTIONS in limitations:
            yield "The lesion options are not those of its calibration, so p_real is left out."
        elif Limitation.OTHER_MEMBER_COUNT in limitations:
            views = f" from {calibration.checkpoints} checkpoint(s)" if calibration.checkpoints else ""
            yield f"p_real was fitted for {calibration.members} member(s){views}, and is left out for other numbers."


def as_applicable_to(result: Result, calibration: Calibration) -> Calibration:
    """Return the calibration, without its recalibrations if those need mean logits that the result lacks."""
    if not calibration.needs_mean_logits or _has_mean_logits(result):
        return calibration
    logger.warning(
        "The calibration was fitted out of fold, so it needs the mean of the members' logits, which %s did not store. "
        "The probabilities stay as they are. To calibrate them, run `predict` or `combine` again.",
        result.folder,
    )
    unchanged = {"recalibration": Recalibration()}
    labels = {label: fit.model_copy(update=unchanged) for label, fit in calibration.labels.items()}
    return calibration.model_copy(update={"labels": labels})


def _has_mean_logits(result: Result) -> bool:
    if (
        result.run.settings.average == "logits"
        or result.run.count_members(range(len(result.run.members))).checkpoints == 1
    ):
        return True
    for name in result.cases:
        with suppress(UserError):  # an unfinished case fails later, and the others go on
            case = result.case(name)
            if case.checkpoints > 1 and not case.has(MEAN_LOGIT, result.labels[0]):
                return False
    return True
