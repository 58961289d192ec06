"""Fitting the parts of one label's calibration that describe its masks, once their threshold is known."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from nnunet_unc.calibration.bounds.generous import RiskCurve, fit_generous_threshold
from nnunet_unc.calibration.bounds.intervals import Limits, SizeError, fit_limits, without_uninformative
from nnunet_unc.calibration.case_model import ScoredCase
from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.file import Bounds, LabelCalibration
from nnunet_unc.calibration.fitting import LabelFit
from nnunet_unc.calibration.lesion_model import fit_lesion_model
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD
from nnunet_unc.errors import NotFittedError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskSummary:
    """The mask of one label in one case as the calibration will make it, against its reference.

    Attributes:
        lesions: the `lesion_features` of its lesions, and whether each `is_real`.
        candidates: the same for the components of a low probability that the mask does not touch.
        size: for the intervals.
        risk: for the generous mask, or None if the reference is empty.
        scored: for the estimate of Dice.
        is_fully_annotated: False if the reference has the ignore label.
    """

    patient: str
    lesions: pd.DataFrame
    candidates: pd.DataFrame
    size: SizeError
    risk: RiskCurve | None
    scored: ScoredCase
    is_fully_annotated: bool = True


def with_lesion_model(
    fit: LabelFit, training: Sequence[MaskSummary], others: Sequence[MaskSummary], *, is_held_out: bool
) -> LabelCalibration:
    """Add the model of `p_real` to a fit, or say why it is left out.

    Args:
        training: out-of-fold cases, on which the model is fitted if they are enough.
        others: the other cases, on which it is fitted otherwise.
        is_held_out: whether those are known to be held out. Only then do they set the limits of --max-false-share.
    """
    with _optional(f"p_real of {fit.label}", logging.INFO):
        try:
            unspent = [case for case in others if case.patient not in fit.tuning_patients]
            held_out = _findings(unspent, "lesions") if unspent and is_held_out else None
            model, scores = fit_lesion_model(
                _findings(training, "lesions"), _findings(training, "candidates"), held_out
            )
        except NotFittedError:
            model, scores = fit_lesion_model(_findings(others, "lesions"), _findings(others, "candidates"))
            model = model if is_held_out else model.model_copy(update={"limits": ()})
        additions = {"lesion_model": model, "cross_validation": fit.calibration.cross_validation | scores}
        return fit.calibration.model_copy(update=additions)
    return fit.calibration


def _findings(cases: Sequence[MaskSummary], kind: Literal["lesions", "candidates"]) -> pd.DataFrame:
    tables = [getattr(case, kind).assign(patient=case.patient) for case in cases]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["is_real", "patient"])


def fit_bounds(fit: LabelFit, cases: Sequence[MaskSummary], level: float) -> Bounds | None:
    """Fit the intervals and the generous mask of a label. Returns None if the cases support none of them."""
    parts = {
        "non_empty": _fit_intervals(fit, cases, level, is_empty=False),
        "generous_threshold": _fit_generous_mask(fit, cases, level, is_empty=False),
        "empty": _fit_intervals(fit, cases, level, is_empty=True),
        "empty_generous_threshold": _fit_generous_mask(fit, cases, level, is_empty=True),
    }
    return Bounds.model_validate({"level": level} | parts) if any(part is not None for part in parts.values()) else None


def _fit_intervals(fit: LabelFit, cases: Sequence[MaskSummary], level: float, *, is_empty: bool) -> Limits | None:
    cohort = [case.size for case in cases if case.patient not in fit.tuning_patients]
    sizes = [size for size in cohort if (size.predicted.voxels == 0) == is_empty]
    patients = [size.patient for size in sizes]
    masks = _name_masks(fit, is_empty=is_empty)
    limits = fit_limits(sizes, level)
    if limits is None:
        logger.log(
            logging.INFO if is_empty else logging.WARNING,
            "The intervals for %s are left out: they need %d patients with such a mask%s, not %d.",
            masks,
            patients_needed(level, patients),
            f" besides the {len(fit.tuning_patients)} who set the threshold" if fit.tuning_patients else "",
            len(set(patients)),
        )
        return None
    limits = without_uninformative(limits, sizes, cohort)
    for name, limit in (("volume", limits.volume_margins), ("lesion count", limits.lesions)):
        if limit is None:
            logger.info("The interval of the %s for %s is left out: a constant estimates it as well.", name, masks)
    return None if limits == Limits() else limits


def _fit_generous_mask(fit: LabelFit, cases: Sequence[MaskSummary], level: float, *, is_empty: bool) -> float | None:
    scans = [(case.risk, case.patient) for case in cases if case.risk and (case.size.predicted.voxels == 0) == is_empty]
    part = f"The generous mask for {_name_masks(fit, is_empty=is_empty)}"
    with _optional(part, logging.INFO if is_empty else logging.WARNING):
        threshold = fit_generous_threshold([curve for curve, _ in scans], [patient for _, patient in scans], level)
        return min(threshold, fit.calibration.threshold or DEFAULT_THRESHOLD)
    return None


def _name_masks(fit: LabelFit, *, is_empty: bool) -> str:
    return f"{'empty' if is_empty else 'non-empty'} masks of {fit.label}"


@contextmanager
def _optional(part: str, log_level: int) -> Iterator[None]:
    """Say that a part is left out, and why, if the block cannot fit it."""
    try:
        yield
    except NotFittedError as reason:
        logger.log(log_level, "%s is left out: %s.", part, reason)
