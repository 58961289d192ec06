"""Fitting the parts of one label's calibration that describe its masks, once their threshold is known."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pandas as pd

from nnunet_unc.calibration.bounds.generous import RiskCurve, fit_generous_threshold
from nnunet_unc.calibration.bounds.intervals import Limits, SizeError, fit_limits, without_uninformative
from nnunet_unc.calibration.case_model import ScoredCase
from nnunet_unc.calibration.conformal import patients_needed
from nnunet_unc.calibration.file import Bounds, LabelCalibration
from nnunet_unc.calibration.fitting import FitOptions, LabelFit
from nnunet_unc.calibration.lesion_model import fit_lesion_model
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD
from nnunet_unc.errors import NotFittedError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskSummary:
    """The mask of one label in one case as the calibration will make it, against its reference.

    Attributes:
        lesions: the case's rows of lesions.csv, with the `outcome` of each.
        size: for the intervals.
        risk: for the generous mask, or None if the reference is empty.
        scored: for the estimate of Dice.
    """

    patient: str
    lesions: pd.DataFrame
    size: SizeError
    risk: RiskCurve | None
    scored: ScoredCase


def fit_masks(fit: LabelFit, cases: Sequence[MaskSummary], options: FitOptions) -> LabelCalibration:
    """Add `p_real` and the conformal bounds to a fit. What the cases do not support is left out with a message."""
    additions: dict[str, Any] = {}
    with _optional(f"p_real of {fit.label}", logging.INFO):
        model, scores = fit_lesion_model(pd.concat([case.lesions.assign(patient=case.patient) for case in cases]))
        additions = {"lesion_model": model, "cross_validation": fit.calibration.cross_validation | scores}
    if options.with_bounds:
        additions["bounds"] = fit_bounds(fit, cases, options.level_or_default)
    return fit.calibration.model_copy(update=additions)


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
