"""Choosing and fitting a recalibration, on each patient's fine histogram."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import get_args

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit, log_expit, logit

from nnunet_unc.calibration.fitted import Method, Recalibration
from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.calibration.scoring import bin_logits, logistic_fit

FOLDS = 5
_MIN_SLOPE = 0.05


def fitting_region(fine: Reliability) -> Reliability:
    """The voxels whose raw probability is at least 2^-24: all that the network gave any chance at all.

    The candidates alone would not do: a map that suits them can lift the whole background, unseen.
    """
    return Reliability(*(np.concatenate([[0], values[1:]]) for values in vars(fine).values()))


def fit(method: Method, fine: Reliability, *, pinned: bool = False) -> Recalibration:
    """Where the data do not give an increasing map, the probability is left alone.

    A `pinned` isotonic map keeps 0.5 at 0.5, as a temperature does. That is for exclusive classes, whose mask is the
    argmax: Dice is best below a calibrated 0.5, and they have no threshold with which to win that back.
    """
    if method in ("temperature", "platt"):
        slope, intercept = logistic_fit(fine, intercept=method == "platt")
        return Recalibration(method=method, slope=slope, intercept=intercept) if slope > 0 else Recalibration()
    filled = fine.counts > 0
    if method == "none" or not 0 < fine.positives.sum() < fine.counts.sum():
        return Recalibration()
    x, counts = bin_logits(fine)[filled], fine.counts[filled]
    # One more voxel in each bin, as the raw probability would have it, keeps the result away from 0 and 1.
    steps = isotonic_regression((fine.positives[filled] + expit(x)) / (counts + 1), weights=counts + 1)
    starts = steps.blocks[:-1]
    # Each step becomes one knot at its centre, so that the map keeps the voxels' order and a threshold maps back.
    centres = np.add.reduceat(x * (counts + 1), starts) / steps.weights
    knots = np.column_stack([centres, logit(steps.x[starts])])
    if pinned:
        knots = np.insert(knots, np.searchsorted(centres, 0), 0, axis=0)
        raw, new = knots.T
        knots[:, 1] = np.where(raw < 0, np.minimum(new, _MIN_SLOPE * raw), np.maximum(new, _MIN_SLOPE * raw))
    knots = knots.round(4)
    distinct = np.concatenate([[True], (np.diff(knots, axis=0) > 0).all(axis=1)])
    return Recalibration(method="isotonic", knots=tuple(map(tuple, knots[distinct].tolist())))


def log_loss_sum(recalibration: Recalibration, fine: Reliability) -> float:
    filled = fine.counts > 0
    logits, positives = recalibration.logits(bin_logits(fine)[filled]), fine.positives[filled]
    return -float(positives @ log_expit(logits) + (fine.counts[filled] - positives) @ log_expit(-logits))


def choose(patients: Sequence[Reliability], *, pinned: bool = False) -> tuple[Method, dict[str, float]]:
    """By log loss in patient-wise cross-validation: the simplest method within one standard error of the best.

    Also returns each method's log loss for a voxel. Platt scaling cannot be `pinned`, so it is then no choice.
    """
    total, folds = reduce(operator.add, patients), min(FOLDS, len(patients))
    losses = {method: np.zeros(len(patients)) for method in get_args(Method) if not (pinned and method == "platt")}
    for fold in range(folds):
        training = reduce(operator.sub, patients[fold::folds], total)
        for method, loss in losses.items():
            fitted = fit(method, training, pinned=pinned)
            loss[fold::folds] = [log_loss_sum(fitted, patient) for patient in patients[fold::folds]]
    best = min(losses.values(), key=np.sum)
    chosen = next(
        method
        for method, loss in losses.items()
        if (loss - best).mean() <= (loss - best).std(ddof=1) / math.sqrt(len(patients))
    )
    return chosen, {f"nll_{method}": float(loss.sum() / max(total.counts.sum(), 1)) for method, loss in losses.items()}
