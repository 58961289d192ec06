"""Brier score, log loss, and calibration slope and intercept, from sums that add up over cases."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, logit

from nnunet_unc.calibration.reliability import Reliability, calibration_errors, reliability
from nnunet_unc.metrics.additive import Additive, ratio

_HALVINGS = 24
EPSILON = 2.0**-_HALVINGS
"""float32 cannot tell probabilities closer to 1 than this, so logarithms treat both ends alike."""
_STEP_BITS = 4
_STEPS = 2**_STEP_BITS
FINE_EDGES = np.outer(2.0 ** np.arange(-_HALVINGS, -1), 1 + np.arange(_STEPS) / _STEPS).ravel().astype(np.float32)
"""The edges of the fine bins below 0.5: from `EPSILON` on, each doubling of the probability has 16 equal steps.

The bins from 0.5 up mirror these, so that all are about evenly spaced in the logit.
"""
FINE_BINS = 2 * (len(FINE_EDGES) + 1)
_BLOCK = 2**17
_MAX_NEWTON_STEPS = 100


def count_edges_below(values: np.ndarray) -> np.ndarray:
    """Return `np.searchsorted(FINE_EDGES, values, side="right")` for float32 values, many times faster.

    Read as an integer, a positive float32 is its exponent followed by 23 bits of fraction. The edges are just the
    floats that use only the first four of those bits, so dropping the others numbers the edges consecutively.
    """
    dropped_bits = 23 - _STEP_BITS
    first_edge = FINE_EDGES.view(np.int32)[0] >> dropped_bits
    return ((values.view(np.int32) >> dropped_bits) - (first_edge - 1)).clip(0, len(FINE_EDGES)).astype(np.intp)


def fine_bins(probability: np.ndarray) -> np.ndarray:
    """Return the number of the fine bin of each float32 probability."""
    numbers = count_edges_below(np.minimum(probability, 1 - probability))
    upper = probability >= 0.5
    numbers[upper] = FINE_BINS - 1 - numbers[upper]
    return numbers


def fine_reliability(probability: np.ndarray, reference: np.ndarray) -> Reliability:
    """Count voxels in the `FINE_BINS` bins from which equal-count bins, the slope and every recalibration come.

    Args:
        probability: (voxels,) float32. Bin 0 gets those below `EPSILON`.
        reference: (voxels,) booleans.
    """
    numbers = fine_bins(probability)
    return Reliability(
        counts=np.bincount(numbers, minlength=FINE_BINS),
        probability_sums=np.bincount(numbers, probability, minlength=FINE_BINS).astype(float),
        positives=np.bincount(numbers[reference], minlength=FINE_BINS),
    )


def equal_count_starts(fine: Reliability, bins: int) -> np.ndarray:
    """Return the fine bins at which `bins` of about equal count start. Ties stay together, so there may be fewer."""
    middles = fine.counts.cumsum() - fine.counts / 2
    numbers = (bins * middles / max(fine.counts.sum(), 1)).astype(int).clip(max=bins - 1)
    filled = np.flatnonzero(fine.counts)
    return np.concatenate([[0], filled[1:][np.diff(numbers[filled]) > 0]])


def bin_logits(histogram: Reliability) -> np.ndarray:
    """Return the logit of each bin's mean probability, or NaN for an empty bin."""
    return logit(histogram.predicted.clip(EPSILON, 1 - EPSILON))


def logistic_fit(fine: Reliability, *, intercept: bool = True) -> tuple[float, float]:
    """Regress the reference on the logit of the probability, and return the slope and the intercept.

    Both are NaN if the data do not settle them. With `intercept=False`, the intercept is held at 0.
    """
    slope, shift = logistic_fits(fine, intercept=intercept)
    return float(slope), float(shift)


def logistic_fits(fine: Reliability, *, intercept: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Do `logistic_fit` for histograms (..., bins) at once. Returns slopes and intercepts, each with the shape (...).

    A report needs one fit for each case and each patient left out, for which a general library is too slow.
    """
    shape = fine.counts.shape[:-1]
    rows = fine.apply(lambda values: values.reshape(-1, values.shape[-1]))
    rows = rows.apply(lambda values: values[:, rows.counts.any(axis=0)])
    logits = np.nan_to_num(bin_logits(rows))
    settled = _classes_overlap(logits, rows) & (np.count_nonzero(rows.counts, axis=1) >= 3)
    columns = [logits, np.ones_like(logits)] if intercept else [logits]
    coefficients = np.zeros((len(logits), 2))
    coefficients[settled, : len(columns)] = maximise_likelihood(
        np.stack(columns, axis=1)[settled], rows.positives[settled], rows.counts[settled]
    )
    coefficients[~settled] = np.nan
    return coefficients[:, 0].reshape(shape), coefficients[:, 1].reshape(shape)


def _classes_overlap(logits: np.ndarray, rows: Reliability) -> np.ndarray:
    """Say for each histogram whether no threshold parts label from background. If one does, the slope is infinite."""
    overlap = np.ones(len(logits), bool)
    has_label = rows.positives > 0
    has_background = rows.positives < rows.counts
    for lower, upper in ((has_label, has_background), (has_background, has_label)):
        overlap &= logits.max(axis=1, where=lower, initial=-np.inf) > logits.min(axis=1, where=upper, initial=np.inf)
    return overlap


def maximise_likelihood(design: np.ndarray, positives: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Fit logistic regressions by Newton's method, halving any step that makes a fit worse.

    Args:
        design: (fits, coefficients, bins) the predictors.
        positives, counts: (fits, bins).

    Returns:
        The coefficients (fits, coefficients), or NaN for a fit that did not converge.
    """
    best = np.zeros(design.shape[:2])
    step = np.zeros_like(best)
    lowest_loss = np.full(len(design), np.inf)
    for _ in range(_MAX_NEWTON_STEPS):
        log_odds = ((best + step)[:, None] @ design)[:, 0]
        loss = -(counts * log_expit(log_odds) - (counts - positives) * log_odds).sum(axis=1)
        improved = loss <= lowest_loss * (1 + 1e-9)
        best[improved] += step[improved]
        lowest_loss[improved] = loss[improved]
        probability = expit(log_odds)
        gradient = design @ (positives - counts * probability)[..., None]
        hessian = (design * (counts * probability * (1 - probability))[:, None]) @ design.mT
        step[improved] = (np.linalg.pinv(hessian[improved]) @ gradient[improved])[..., 0]
        step[~improved] /= 2
        converged = improved & (np.abs(step).max(axis=1) < 1e-6)
        if converged.all():
            break
    return np.where(converged[:, None], best + step, np.nan)


@dataclass(frozen=True)
class ProbabilityScore(Additive):
    """One label's probabilities against its reference, summed over the voxels of one region.

    Attributes:
        bins: the histogram in bins of equal width.
        fine: the histogram of `fine_reliability`.
        squared_error, log_loss: the sums behind the Brier score and the log loss.
    """

    bins: Reliability
    fine: Reliability
    squared_error: float
    log_loss: float

    @classmethod
    def of(cls, probability: np.ndarray, reference: np.ndarray, bins: int, omitted: int = 0) -> "ProbabilityScore":
        """Score `probability` (voxels,) against the booleans `reference` (voxels,), in so many bins.

        `omitted` is the number of further voxels that count, which have a probability of 0 and are background.
        """
        probability = probability.astype(np.float32, copy=False)
        equal_width = reliability(probability, reference, bins=bins)
        fine = []
        squared_error = 0.0
        log_loss = 0.0
        for start in range(0, max(len(probability), 1), _BLOCK):  # a block's temporaries stay in the cache
            p = probability[start : start + _BLOCK]
            y = reference[start : start + _BLOCK]
            fine.append(fine_reliability(p, y))
            error = np.abs(p - y)
            squared_error += float(np.square(error).sum(dtype=np.float64))
            log_likelihood = np.log1p(-np.minimum(error, np.float32(1 - EPSILON)))
            log_likelihood[y] = np.log(p[y].clip(EPSILON))
            log_loss -= float(log_likelihood.sum(dtype=np.float64))
        all_blocks = sum(fine[1:], fine[0])
        equal_width.counts[0] += omitted
        all_blocks.counts[0] += omitted
        return cls(equal_width, all_blocks, squared_error, log_loss)

    def histogram(self, starts: np.ndarray | None) -> Reliability:
        """Return the bins of equal width, or with `equal_count_starts` those of equal count."""
        if starts is None:
            return self.bins
        return self.fine.apply(lambda values: np.add.reduceat(values, starts, axis=-1))

    def metrics(self, starts: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return the measures of calibration by name. For stacked scores, each is an array with an entry for each."""
        histogram = self.histogram(starts)
        voxels = self.bins.counts.sum(axis=-1)
        slope, intercept = logistic_fits(self.fine)
        return {
            **calibration_errors(histogram.gaps, histogram.counts),
            "brier": ratio(self.squared_error, voxels),
            "nll": ratio(self.log_loss, voxels),
            "slope": slope,
            "intercept": intercept,
        }
