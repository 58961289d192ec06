"""Piecewise logistic regression, temperature scaling, Platt scaling and isotonic regression of a probability."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from pydantic import PositiveFloat, model_validator
from scipy.special import expit, log_expit, logit

from nnunet_unc.calibration.paired_test import cross_validation_folds
from nnunet_unc.calibration.reliability import CANDIDATE_FLOOR, Reliability
from nnunet_unc.calibration.scoring import EPSILON, ProbabilityScore, bin_logits, logistic_fit, maximise_likelihood
from nnunet_unc.io.json_model import Part, Share
from nnunet_unc.metrics.additive import Additive, ratio

Method = Literal["none", "temperature", "platt", "isotonic", "spline"]
METHODS: tuple[Method, ...] = get_args(Method)
_MAX_LOGIT = -logit(EPSILON)
_SPLINE_KNOT = logit(CANDIDATE_FLOOR)


class Recalibration(Part):
    """A strictly increasing map of the logit: a line, or straight pieces between knots with slope 1 beyond them.

    Attributes:
        method: how it was fitted.
        slope: the line's slope, which is 1 / temperature.
        intercept: the line's value at a logit of 0.
        knots: for the spline and for isotonic regression, pairs of a raw and a new logit.
        candidate_threshold: a component of the new probability above this is a candidate if the mask lacks it.
            Formats 1 to 3 have none, so only the members give their candidates.
    """

    method: Method = "none"
    slope: PositiveFloat = 1
    intercept: float = 0
    knots: tuple[tuple[float, float], ...] = ()
    candidate_threshold: Share | None = None

    @model_validator(mode="after")
    def _increasing(self) -> Self:
        if len(self.knots) > 1 and np.diff(self.knots, axis=0).min() <= 0:
            raise ValueError("the knots must increase")
        return self

    def __call__(self, probability: np.ndarray) -> np.ndarray:
        """Return the recalibrated probabilities as float32, with the same shape. 0 stays 0, as outside the crop."""
        if self.method == "none":
            return probability
        below_one = np.minimum(probability, 1 - EPSILON / 2, dtype=np.float64)
        with np.errstate(divide="ignore"):
            return expit(self.logits(logit(below_one))).astype(np.float32)

    def logits(self, raw: np.ndarray) -> np.ndarray:
        """Return the new logit for each raw logit."""
        if not self.knots:
            return self.slope * raw + self.intercept
        raw_knots, new_knots = np.array(self.knots).T
        return raw + np.interp(raw, raw_knots, new_knots - raw_knots)

    def inverse(self) -> "Recalibration":
        """Return the map from recalibrated probabilities back to raw ones."""
        knots = tuple((new, raw) for raw, new in self.knots)
        return Recalibration(
            method=self.method, slope=1 / self.slope, intercept=-self.intercept / self.slope, knots=knots
        )


@dataclass(frozen=True)
class RegionHistograms(Additive):
    """The fine reliability histograms of a probability in the two regions that `report` scores by default."""

    all: Reliability
    candidates: Reliability


@dataclass(frozen=True)
class Histograms(Additive):
    """What a recalibration of one label is fitted on. They add up over cases, and stack over patients.

    Attributes:
        raw: those of the raw probability, which a recalibration has to beat.
        source: those of the probability that a recalibration is applied to. Out of fold that comes from the mean
            logits, and otherwise it is the raw probability too.
    """

    raw: RegionHistograms
    source: RegionHistograms

    @classmethod
    def of(cls, raw: np.ndarray, source: np.ndarray | None, truth: np.ndarray, omitted: int = 0) -> "Histograms":
        """Count the annotated voxels of one case, given as flat arrays.

        A `source` of None is the raw probability. `omitted` is as for `ProbabilityScore.of`.
        """
        candidates = raw >= np.float32(CANDIDATE_FLOOR)

        def by_region(probability: np.ndarray) -> RegionHistograms:
            return RegionHistograms(
                all=ProbabilityScore.of(probability, truth, bins=1, omitted=omitted).fine,
                candidates=ProbabilityScore.of(probability[candidates], truth[candidates], bins=1).fine,
            )

        of_raw = by_region(raw)
        return cls(of_raw, of_raw if source is None else by_region(source))

    def select(self, chosen: np.ndarray) -> "Histograms":
        """Return the stacked histograms of the patients for whom the boolean array `chosen` is true."""
        return self.apply(lambda values: values[chosen])


def fit_recalibration(method: Method, patients: Histograms) -> Recalibration:
    """Fit a method on the patients' stacked histograms. Where they give no increasing map, the result is "none".

    All voxels count that have a probability of at least 2^-24. The candidates alone would not do: a map that suits them
    can lift the whole background.
    """
    if method == "none":
        return Recalibration()
    pooled = _pool_with_weights(patients.source) if method == "spline" else patients.source.all.apply(_sum_patients)
    fine = pooled.apply(lambda values: values[1:])  # bin 0 holds what lies below 2^-24
    if not 0 < fine.positives.sum() < fine.counts.sum():
        return Recalibration()
    if method == "spline":
        return _fit_spline(fine)
    if method == "isotonic":
        return _fit_isotonic(fine)
    slope, intercept = logistic_fit(fine, intercept=method == "platt")
    return Recalibration(method=method, slope=slope, intercept=intercept) if slope > 0 else Recalibration()


def _sum_patients(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=0)


def _pool_with_weights(patients: RegionHistograms) -> Reliability:
    """Add up the patients, with a weight proportional to 1 / sqrt(n) on each of a patient's n candidate voxels.

    A patient's voxels err together, so without weights the few largest lesions would set the map. The weights have a
    mean of 1. The background keeps a weight of 1, so that a patient with hardly a candidate does not set its level.
    """
    sizes = patients.candidates.counts.sum(axis=1)
    weights = ratio(sizes.sum(), np.sqrt(sizes) * np.sqrt(sizes).sum(), otherwise=0)
    background = (patients.all - patients.candidates).apply(_sum_patients)
    return background + patients.candidates.apply(lambda values: weights @ values)


def _smoothed_bins(fine: Reliability) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the logit, the positives and the count of each filled bin.

    Each gets one more voxel, as the raw probability would have it. That keeps a fit away from 0 and 1.
    """
    filled = fine.counts > 0
    logits = bin_logits(fine)[filled]
    return logits, fine.positives[filled] + expit(logits), fine.counts[filled] + 1


def _fit_spline(fine: Reliability) -> Recalibration:
    """Fit a piecewise logistic regression (Zhang and Yang 2004): a linear spline of the logit, here with one knot.

    The knot parts the background from the candidates, so that each has a slope of its own.
    """

    def basis(logits: np.ndarray) -> np.ndarray:
        offsets = logits - _SPLINE_KNOT
        return np.stack([np.ones_like(offsets), offsets.clip(max=0), offsets.clip(min=0)])

    logits, positives, counts = _smoothed_bins(fine)
    design = basis(logits)
    (coefficients,) = maximise_likelihood(design[None], positives[None], counts[None])
    coefficients[~design.any(axis=1)] = 1  # a piece without voxels keeps its slope
    raw_knots = np.array([-_MAX_LOGIT, _SPLINE_KNOT, _MAX_LOGIT])
    knots = np.column_stack([raw_knots, coefficients @ basis(raw_knots)]).round(4)
    if not (np.diff(knots, axis=0) > 0).all():
        return Recalibration()
    return Recalibration(method="spline", knots=tuple(map(tuple, knots.tolist())))


def _fit_isotonic(fine: Reliability) -> Recalibration:
    from scipy.optimize import isotonic_regression  # slow to import, and applying a calibration does not need it

    logits, positives, weights = _smoothed_bins(fine)
    steps = isotonic_regression(positives / weights, weights=weights)
    starts = steps.blocks[:-1]
    # Each step becomes one knot at its centre, so that the map keeps the voxels' order and a threshold maps back.
    centres = np.add.reduceat(logits * weights, starts) / steps.weights
    knots = np.column_stack([centres, logit(steps.x[starts])]).round(4)
    distinct = np.concatenate([[True], (np.diff(knots, axis=0) > 0).all(axis=1)])
    return Recalibration(method="isotonic", knots=tuple(map(tuple, knots[distinct].tolist())))


def log_loss_sums(recalibration: Recalibration, fine: Reliability) -> np.ndarray:
    """Return the log loss in nats after a recalibration, summed over the voxels of fine histograms (..., bins)."""
    with np.errstate(divide="ignore"):
        raw_logits = logit(np.nan_to_num(fine.predicted).clip(max=1 - EPSILON / 2))
    logits = recalibration.logits(raw_logits).clip(-_MAX_LOGIT, _MAX_LOGIT)
    return -(fine.positives * log_expit(logits) + (fine.counts - fine.positives) * log_expit(-logits)).sum(axis=-1)


def cross_validate(method: Method, patients: Histograms) -> dict[str, float]:
    """Return the mean log loss of a voxel, with each patient scored by a fit on the other folds' patients.

    The keys are "nll_METHOD" for all voxels, and "candidates_nll_METHOD" for the candidates.
    """
    loss = 0.0
    candidates_loss = 0.0
    for held_out in cross_validation_folds(len(patients.raw.all.counts)):
        fitted = fit_recalibration(method, patients.select(~held_out))
        unseen = patients.select(held_out)
        histograms = unseen.raw if fitted.method == "none" else unseen.source
        loss += log_loss_sums(fitted, histograms.all).sum()
        candidates_loss += log_loss_sums(fitted, histograms.candidates).sum()
    return {
        f"nll_{method}": float(loss / max(patients.raw.all.counts.sum(), 1)),
        f"candidates_nll_{method}": float(candidates_loss / max(patients.raw.candidates.counts.sum(), 1)),
    }
