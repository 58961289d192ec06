"""Brier score, log loss, and calibration slope and intercept, from sums that add up over cases."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from nnunet_unc.calibration.reliability import Reliability, reliability
from nnunet_unc.metrics.additive import Additive

EPSILON = 2.0**-24
"""float32 cannot tell probabilities closer to 1 than this, so logarithms treat both ends alike."""
_SHIFT = 23 - 4  # of a float32's 23 fraction bits, 4 are kept: 16 bins for each halving
_FIRST, _HALF = (int(np.float32(p).view(np.int32)) >> _SHIFT for p in (EPSILON, 0.5))
_SIDE = _HALF - _FIRST + 1
_BLOCK = 2**17


def fine_reliability(probability: np.ndarray, reference: np.ndarray) -> Reliability:
    """A histogram whose 738 bins are about even in the logit; bin 0 holds what lies below `EPSILON`.

    Equal-count bins, the calibration slope and every recalibration are worked out from it.
    """
    nearer_end = np.minimum(probability, 1 - probability)
    numbers = ((nearer_end.view(np.int32) >> _SHIFT) - (_FIRST - 1)).clip(0, _SIDE - 1).astype(np.intp)
    upper = probability >= 0.5
    numbers[upper] = 2 * _SIDE - 1 - numbers[upper]
    counts, positives = (np.bincount(chosen, minlength=2 * _SIDE) for chosen in (numbers, numbers[reference]))
    return Reliability(counts, np.bincount(numbers, probability, minlength=2 * _SIDE).astype(float), positives)


def equal_count_starts(fine: Reliability, bins: int) -> np.ndarray:
    """The fine bins at which bins of about equal count start. Tied voxels stay together, so there may be fewer."""
    middles = fine.counts.cumsum() - fine.counts / 2
    numbers = (bins * middles / max(fine.counts.sum(), 1)).astype(int).clip(max=bins - 1)
    filled = np.flatnonzero(fine.counts)
    return np.concatenate([[0], filled[1:][np.diff(numbers[filled]) > 0]])


def bin_logits(histogram: Reliability) -> np.ndarray:
    return logit(histogram.predicted.clip(EPSILON, 1 - EPSILON))


def logistic_fit(fine: Reliability, *, intercept: bool = True) -> tuple[float, float]:
    """Slope and intercept of the reference's log-odds on the probability's; NaN if the data do not settle them."""
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    filled = fine.counts > 0
    x, share = bin_logits(fine)[filled], fine.observed[filled]
    with_lesion, with_background = x[share > 0], x[share < 1]
    if not (len(with_lesion) and len(with_background)) or len(x) < 3:
        return math.nan, math.nan
    if with_background.max() <= with_lesion.min() or with_lesion.max() <= with_background.min():
        return math.nan, math.nan
    columns = np.column_stack([x, np.ones_like(x)][: 1 + intercept])
    fit = GLM(share, columns, Binomial(), var_weights=fine.counts[filled], hasconst=intercept).fit(rtol=1e-10)
    slope, shift = [*fit.params, 0][:2] if fit.converged else (math.nan, math.nan)
    return float(slope), float(shift)


@dataclass(frozen=True)
class ProbabilityScore(Additive):
    """One label's probabilities against its reference, within one region."""

    bins: Reliability
    fine: Reliability
    squared_error: float
    log_loss: float

    @classmethod
    def of(cls, probability: np.ndarray, reference: np.ndarray, bins: int) -> "ProbabilityScore":
        """From flat arrays, a block at a time so that the temporaries stay in the cache."""
        probability = probability.astype(np.float32, copy=False)
        equal_width = reliability(probability, reference, bins=bins)
        fine, squared_error, log_loss = fine_reliability(probability[:0], reference[:0]), 0.0, 0.0
        for start in range(0, len(probability), _BLOCK):
            p, y = probability[start : start + _BLOCK], reference[start : start + _BLOCK]
            fine += fine_reliability(p, y)
            error = np.abs(p - y)
            squared_error += float(np.square(error).sum(dtype=np.float64))
            losses = np.log1p(-np.minimum(error, np.float32(1 - EPSILON)))
            losses[y] = np.log(p[y].clip(EPSILON))
            log_loss -= float(losses.sum(dtype=np.float64))
        return cls(equal_width, fine, squared_error, log_loss)

    def histogram(self, starts: np.ndarray | None) -> Reliability:
        """The equal-width bins, or the fine ones merged from `starts` on."""
        return (
            self.bins
            if starts is None
            else Reliability(*(np.add.reduceat(v, starts) for v in vars(self.fine).values()))
        )

    def metrics(self, starts: np.ndarray | None) -> dict[str, float]:
        histogram, voxels = self.histogram(starts), int(self.bins.counts.sum()) or math.nan
        slope, intercept = logistic_fit(self.fine)
        return {
            "ece": histogram.ece,
            "mce": histogram.mce,
            "ace": histogram.ace,
            "brier": self.squared_error / voxels,
            "nll": self.log_loss / voxels,
            "slope": slope,
            "intercept": intercept,
        }
