"""Fitting the parts of one label's calibration that describe its masks, once their threshold is known."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pandas as pd

from nnunet_unc.calibration.case_model import ScoredCase
from nnunet_unc.calibration.conformal import RiskCurve, SizeError, fit_generous_threshold, fit_limits, patients_needed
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
    parts: dict[str, Any] = {}
    scored = [case.size for case in cases if case.patient not in fit.tuning_patients]
    by_kind = {
        "non_empty": [size for size in scored if size.predicted.voxels > 0],
        "empty": [size for size in scored if size.predicted.voxels == 0],
    }
    for kind, sizes in by_kind.items():
        if limits := fit_limits(sizes, level):
            parts[kind] = limits
            continue
        logger.log(
            logging.INFO if parts else logging.WARNING,
            "The intervals for %s masks of %s are left out: they need %d patients with such a mask%s, not %d.",
            kind.replace("_", "-"),
            fit.label,
            patients_needed(level),
            f" besides the {len(fit.tuning_patients)} who set the threshold" if fit.tuning_patients else "",
            len({size.patient for size in sizes}),
        )

    with _optional(f"The generous mask of {fit.label}", logging.WARNING):
        curves = [case.risk for case in cases if case.risk]
        threshold = fit_generous_threshold(curves, [case.patient for case in cases if case.risk], level)
        parts["generous_threshold"] = min(threshold, fit.calibration.threshold or DEFAULT_THRESHOLD)
    return Bounds(level=level, **parts) if parts else None


@contextmanager
def _optional(part: str, log_level: int) -> Iterator[None]:
    """Say that a part is left out, and why, if the block cannot fit it."""
    try:
        yield
    except NotFittedError as reason:
        logger.log(log_level, "%s is left out: %s.", part, reason)
