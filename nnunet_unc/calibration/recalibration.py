"""Temperature scaling, Platt scaling and isotonic regression: fitting them, choosing one, and applying it."""

import math
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from pydantic import PositiveFloat, model_validator
from scipy.special import expit, log_expit, logit

from nnunet_unc.calibration.paired_test import cross_validation_folds, shows_gain
from nnunet_unc.calibration.reliability import CANDIDATE_FLOOR, Reliability
from nnunet_unc.calibration.scoring import EPSILON, ProbabilityScore, bin_logits, logistic_fit
from nnunet_unc.io.json_model import Part
from nnunet_unc.metrics.additive import Additive

Method = Literal["none", "temperature", "platt", "isotonic"]
METHODS: tuple[Method, ...] = get_args(Method)
"""From the simplest to the most flexible."""
_REGIONS = ("all", "candidates")
_MAX_LOGIT = -logit(EPSILON)


class Recalibration(Part):
    """A strictly increasing map of the logit: a line, or straight pieces between knots with slope 1 beyond them.

    Attributes:
        method: how it was fitted.
        slope: the line's slope, which is 1 / temperature.
        intercept: the line's value at a logit of 0.
        knots: for isotonic regression, pairs of a raw and a new logit.
    """

    method: Method = "none"
    slope: PositiveFloat = 1
    intercept: float = 0
    knots: tuple[tuple[float, float], ...] = ()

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
    """What a recalibration of one label is chosen on. They add up over cases, and stack over patients.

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
    fine = patients.source.all.apply(lambda values: values[:, 1:].sum(axis=0))  # bin 0 holds what lies below 2^-24
    if method == "isotonic":
        return _fit_isotonic(fine)
    slope, intercept = logistic_fit(fine, intercept=method == "platt")
    return Recalibration(method=method, slope=slope, intercept=intercept) if slope > 0 else Recalibration()


def _fit_isotonic(fine: Reliability) -> Recalibration:
    from scipy.optimize import isotonic_regression  # slow to import, and applying a calibration does not need it

    if not 0 < fine.positives.sum() < fine.counts.sum():
        return Recalibration()
    filled = fine.counts > 0
    logits = bin_logits(fine)[filled]
    # One more voxel in each bin, as the raw probability would have it, keeps the result away from 0 and 1.
    weights = fine.counts[filled] + 1
    steps = isotonic_regression((fine.positives[filled] + expit(logits)) / weights, weights=weights)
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


def choose_method(patients: Histograms) -> tuple[Method, dict[str, float]]:
    """Choose a recalibration by cross-validation over patients, from their stacked histograms.

    A method qualifies if the paired test shows a lower log loss than the raw probability has, both over all voxels and
    over the candidates. Of those, the simplest is taken whose log loss is within one standard error of the lowest.

    Returns:
        The method, which is "none" if no other qualifies; and each method's cross-validated log loss for a voxel, as
        "nll_METHOD" over all voxels and "candidates_nll_METHOD" over the candidates.
    """
    losses = {method: _cross_validated_losses(method, patients) for method in METHODS}
    scores = {}
    for method in METHODS:
        scores[f"nll_{method}"] = _mean_loss(losses[method]["all"].sum(axis=0))
        scores[f"candidates_nll_{method}"] = _mean_loss(losses[method]["candidates"].sum(axis=0))

    def qualifies(method: Method) -> bool:
        return all(
            shows_gain(lambda sums: -_mean_loss(sums), losses["none"][region], losses[method][region])
            for region in _REGIONS
        )

    qualified = {method: losses[method]["all"][:, 0] for method in METHODS[1:] if qualifies(method)}
    for method, loss in qualified.items():
        excess = loss - min(qualified.values(), key=np.sum)
        if excess.mean() <= excess.std(ddof=1) / math.sqrt(len(excess)):
            return method, scores
    return "none", scores


def _cross_validated_losses(method: Method, patients: Histograms) -> dict[str, np.ndarray]:
    """For each region, return each patient's summed log loss and number of voxels, with shape (patients, 2)."""
    count = len(patients.raw.all.counts)
    losses = {region: np.zeros((count, 2)) for region in _REGIONS}
    for held_out in cross_validation_folds(count):
        fitted = fit_recalibration(method, patients.select(~held_out))
        unseen = patients.select(held_out)
        histograms = unseen.raw if fitted.method == "none" else unseen.source
        for region, fine in (("all", histograms.all), ("candidates", histograms.candidates)):
            losses[region][held_out] = np.column_stack([log_loss_sums(fitted, fine), fine.counts.sum(axis=1)])
    return losses


def _mean_loss(sums: np.ndarray) -> float:
    loss, voxels = sums
    return float(loss / max(voxels, 1))
