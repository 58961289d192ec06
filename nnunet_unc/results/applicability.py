"""What a calibration holds for, and why not. Every column, caveat and verdict that rests on one asks `applicable`."""

import logging
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.file import Bounds, Calibration, MemberCount
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.calibration.lsu_model import LsuModel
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
        OUT_OF_FOLD: it was fitted on single folds by a release that fitted no error model on them.
        AVERAGED_LOGITS: its scores are of single folds, and the result's probability hides where the folds disagree.
        UNKNOWN_PROVENANCE: the members may have been trained on its cases.
        OTHER_ENSEMBLE: it was fitted on other members, or with other settings.
        UNKNOWN_CHECKPOINTS: the members are stock folders, which seem to be its own but do not record that.
        OTHER_MEMBER_COUNT: so many members have another LSU than the one that `p_real` was fitted on.
        OTHER_OPTIONS: the result's lesion options are not the calibration's.
        DROPPED_LESIONS: the result was made with --max-false-share.
        MASKED: the result has only the lesions within an ROI, and the calibration's cases had all.
        UNMASKED: it is the other way round.
        NO_DICE_MODEL: it holds no estimate of Dice.
        OTHER_MASKS: it has no such estimate for masks that were made with this threshold and these options.
        NO_PROBABILITY: the result stores no probability of the label.
        REVIEWED: a reader's decisions were applied to the result.
        EDITED: the case's mask was edited by hand.
        ODD_IMAGE: the case's image is unlike those that the model or the calibration knows.
    """

    NO_CALIBRATION = auto()
    OUT_OF_FOLD = auto()
    AVERAGED_LOGITS = auto()
    UNKNOWN_PROVENANCE = auto()
    OTHER_ENSEMBLE = auto()
    UNKNOWN_CHECKPOINTS = auto()
    OTHER_MEMBER_COUNT = auto()
    OTHER_OPTIONS = auto()
    DROPPED_LESIONS = auto()
    MASKED = auto()
    UNMASKED = auto()
    NO_DICE_MODEL = auto()
    OTHER_MASKS = auto()
    NO_PROBABILITY = auto()
    REVIEWED = auto()
    EDITED = auto()
    ODD_IMAGE = auto()


_VOID_BOUNDS = {Limitation.OTHER_ENSEMBLE, Limitation.ODD_IMAGE, Limitation.MASKED, Limitation.UNMASKED}
_OTHER_LESIONS = {Limitation.OTHER_OPTIONS, Limitation.DROPPED_LESIONS, Limitation.MASKED, Limitation.UNMASKED}
_VOID_INTERVALS = _VOID_BOUNDS | _OTHER_LESIONS
_VOID_DICE = {*_VOID_BOUNDS, Limitation.DROPPED_LESIONS, Limitation.REVIEWED, Limitation.EDITED}
_VOID_P_REAL = {Limitation.OTHER_OPTIONS, Limitation.OTHER_MEMBER_COUNT, Limitation.UNMASKED}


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
    lesion_model: LesionModel | LsuModel | None = None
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
    folds = calibration.training_model if calibration.out_of_fold else None
    is_own_ensemble = _is_own_ensemble(calibration, result)
    knows_checkpoints = bool(folds.checkpoints and run.checkpoints) if folds else run.knows_checkpoints
    has_member_count = isinstance(fit.lesion_model, LesionModel) or _has_member_count(calibration, run, members)
    options = result.thresholds.options
    found |= {
        Limitation.OUT_OF_FOLD: calibration.out_of_fold and folds is None,
        Limitation.AVERAGED_LOGITS: folds is not None and _averages_logits_of_folds(run),
        Limitation.UNKNOWN_PROVENANCE: calibration.rests_on == "unknown",
        Limitation.OTHER_ENSEMBLE: not is_own_ensemble,
        Limitation.UNKNOWN_CHECKPOINTS: is_own_ensemble and not knows_checkpoints,
        Limitation.OTHER_MEMBER_COUNT: not has_member_count,
        Limitation.OTHER_OPTIONS: replace(options, max_false_share=None) != calibration.lesion_options,
        Limitation.DROPPED_LESIONS: options.max_false_share is not None,
        Limitation.MASKED: run.settings.masked and not calibration.masked,
        Limitation.UNMASKED: calibration.masked and not run.settings.masked,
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
        keeps_intervals=holds(_OTHER_LESIONS),
        keeps_dice=holds(_VOID_DICE),
    )


def _is_own_ensemble(calibration: Calibration, result: Result) -> bool:
    """A checkpoint has the same `ensemble_id` whether or not its mirrors are members, which they are from format 3 on.

    A fit on one member suits both. A fit on the mirrors reads their disagreement, which one member does not have.
    """
    run = result.run
    if calibration.out_of_fold and (folds := calibration.training_model):
        return folds.has_weights(run.checkpoints, result.dataset) and folds.has_settings(dict(run.settings))
    return calibration.ensemble == run.ensemble_id and (calibration.members == 1 or len(run.members) > 1)


def _averages_logits_of_folds(run: RunRecord) -> bool:
    """One folder of stock nnU-Net does not say how many folds it holds, and by default those are all."""
    if run.settings.out_of_fold:
        return False
    if not run.knows_checkpoints and len(run.members) == 1:
        return True
    return run.settings.average == "logits" and len({member.fold_id for member in run.members}) > 1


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
    limitations = {each for label in result.labels for each in applicable(calibration, result, label).limitations}
    yield from _ensemble_caveats(calibration, limitations)
    yield from _mask_caveats(calibration, limitations)
    models = {label: calibration.labels[label].lesion_model for label in result.labels}
    if Limitation.DROPPED_LESIONS in limitations and (whole := [label for label in models if not models[label]]):
        but = ", except with a region around them" if result.dataset.labels.regions else ""
        yield (
            f"Its calibration has no p_real for {', '.join(whole)}, so --max-false-share drops none of those "
            f"lesions{but}."
        )


def _ensemble_caveats(calibration: Calibration, limitations: Set[Limitation]) -> Iterator[str]:
    has_bounds = any(fit.bounds for fit in calibration.labels.values())
    if calibration.needs_mean_logits:
        yield (
            "Its calibration was fitted on out-of-fold predictions, so it is applied to the mean of the members' "
            "logits. One that is fitted on held-out patients suits an ensemble better."
        )
    elif calibration.out_of_fold:
        yield "Its calibration was fitted on out-of-fold predictions, and leaves the probabilities as they are."
    if Limitation.OUT_OF_FOLD in limitations:
        return
    if Limitation.OTHER_ENSEMBLE in limitations and calibration.out_of_fold:
        yield (
            "Its calibration was fitted on the folds of other checkpoints, or with other settings, and may fit these "
            "less well. The expected Dice is left out."
        )
    elif Limitation.OTHER_ENSEMBLE in limitations:
        consequence = " The conformal bounds do not hold here and are left out." if has_bounds else ""
        yield (
            f"Its calibration was fitted on another ensemble, or other settings, with {calibration.members} member(s) "
            f"and may fit these less well.{consequence}"
        )
    elif calibration.out_of_fold and Limitation.UNKNOWN_CHECKPOINTS in limitations:
        yield (
            "Stock folders do not record their checkpoints. p_real and the expected Dice hold only if these are the "
            "ones that the calibration was fitted with."
        )
    elif has_bounds and Limitation.UNKNOWN_CHECKPOINTS in limitations:
        yield (
            "Stock folders do not record their checkpoints. The conformal bounds hold only if these are the "
            "ones that the calibration was fitted with."
        )


def _mask_caveats(calibration: Calibration, limitations: Set[Limitation]) -> Iterator[str]:
    bounds = [fit.bounds for fit in calibration.labels.values() if fit.bounds]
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
        elif Limitation.OTHER_MEMBER_COUNT in limitations and _has_lsu_model(calibration):
            views = f" from {calibration.checkpoints} checkpoint(s)" if calibration.checkpoints else ""
            yield f"p_real was fitted for {calibration.members} member(s){views}, and is left out for other numbers."
    if Limitation.DROPPED_LESIONS in limitations:
        basis = "the cross-validation of the training cases" if calibration.out_of_fold else "held-out patients"
        yield (
            f"Its share of false lesions is an average over many scans, and rests on {basis}. Its masks have no "
            "expected Dice and no intervals."
        )
    if Limitation.MASKED in limitations:
        yield (
            "It was made with --mask and its calibration's cases were not, so it has no expected Dice and no bounds. "
            "To get them, calibrate on a result that was made with --mask."
        )
    if Limitation.UNMASKED in limitations:
        yield "Its calibration's cases were made with --mask and it was not, so it has no p_real, Dice or bounds."


def _has_lsu_model(calibration: Calibration) -> bool:
    return any(isinstance(fit.lesion_model, LsuModel) for fit in calibration.labels.values())


def require_false_share(result: Result) -> None:
    """Raise `UserError` if a result is to be made with a --max-false-share that its calibration cannot keep."""
    share = result.thresholds.options.max_false_share
    calibration = result.run.settings.calibration
    if share is None:
        return
    if result.probability_labels != list(result.dataset.labels.names):
        raise UserError("--max-false-share needs the probability of every label. Leave --maps and --labels out.")
    fitted = {label: fit.lesion_model for label, fit in calibration.labels.items()} if calibration else {}
    models = {label: model for label, model in fitted.items() if isinstance(model, LesionModel)}
    if not models:
        raise UserError(
            "--max-false-share needs a calibration with p_real, from this release. Run `nnunet-unc calibrate` on the "
            "training cases out of fold or on held-out cases, and apply that to the raw result with --calibration."
        )
    for label, model in models.items():
        holds = applicable(calibration, result, label)
        if holds.lesion_model is None or Limitation.OTHER_ENSEMBLE in holds.limitations:
            raise UserError(
                "--max-false-share holds only for lesions that are made as those of the calibration were. Use the "
                "same checkpoints, flags of `predict` and lesion options, and --mask if its cases had one."
            )
        if not model.limits:
            raise UserError(
                f"The calibration supports no --max-false-share for {label}. It takes lesions of cases that are known "
                "to be held out or out of fold; if they are held out, calibrate with --held-out."
            )
        if model.threshold(share) is None:
            raise UserError(
                f"The calibration's lesions of {label} support no --max-false-share below {model.limits[0].share:g}. "
                "Allow that share, or calibrate on more patients."
            )


def as_applicable_to(result: Result, calibration: Calibration) -> Calibration:
    """Return the calibration, without the parts that need mean logits if the result lacks those."""
    has_fold_model = calibration.training_model is not None
    if not (calibration.needs_mean_logits or has_fold_model) or _has_mean_logits(result):
        return calibration
    left_out: dict[str, object] = {"lesion_model": None, "case_models": ()} if has_fold_model else {}
    if calibration.needs_mean_logits:
        left_out["recalibration"] = Recalibration()
    logger.warning(
        "The calibration was fitted out of fold, so it needs the mean of the members' logits, which %s did not store. "
        "%s To calibrate them, run `predict` or `combine` again.",
        result.folder,
        "The probabilities stay as they are." if calibration.needs_mean_logits else "Its lesions get no p_real.",
    )
    labels = {label: fit.model_copy(update=left_out) for label, fit in calibration.labels.items()}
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
