"""Lesion detection: outcomes after Molchanova et al. (2024), one-to-one matching, and the FROC curve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.lesions.components import Components, Overlaps
from nnunet_unc.metrics.additive import ratio

MATCH_IOU = 0.5
"""The IoU from which two lesions match. From this value on, no lesion has more than one possible partner."""


@dataclass(frozen=True)
class Matching:
    """Which lesions of one scan have a partner.

    Attributes:
        predicted_matched: (predicted lesions,) booleans. A lesion without a partner is a false lesion.
        reference_matched: (reference lesions,) booleans.
    """

    predicted_matched: np.ndarray
    reference_matched: np.ndarray

    @property
    def n_matched(self) -> int:
        """The number of pairs."""
        return int(np.count_nonzero(self.predicted_matched))


def match_one_to_one(overlaps: Overlaps, min_iou: float = MATCH_IOU) -> Matching:
    """Pair lesions in order of falling IoU, using each lesion at most once.

    Args:
        overlaps: the overlaps of one scan's predicted and reference lesions.
        min_iou: the lowest IoU of a pair. Of pairs with equal IoU, the one that shares more voxels comes first.

    Returns:
        For each lesion of either mask, whether it has a partner.
    """
    predicted_matched = np.zeros(len(overlaps.predicted), bool)
    reference_matched = np.zeros(len(overlaps.reference), bool)
    iou = overlaps.iou
    order = np.lexsort((-overlaps.shared, -iou))
    pairs = order[iou[order] >= min_iou]
    for predicted, reference in zip(overlaps.predicted_index[pairs], overlaps.reference_index[pairs], strict=True):
        if not predicted_matched[predicted] and not reference_matched[reference]:
            predicted_matched[predicted] = reference_matched[reference] = True
    return Matching(predicted_matched, reference_matched)


def matched_scores(
    *, n_matched: np.ndarray, n_predicted: np.ndarray, n_reference: np.ndarray, n_scans: np.ndarray
) -> dict[str, np.ndarray]:
    """Score the matching of a cohort, from counts that are summed over its scans. Arrays stand for several cohorts.

    Args:
        n_matched: the number of pairs.
        n_predicted, n_reference: the numbers of predicted and of reference lesions.
        n_scans: the number of scans, including those without any lesion.

    Returns:
        `lesion_f1_matched`, the share of all lesions that have a partner (NaN without lesions), and
        `false_lesions_per_scan`, the mean number of predicted lesions that have none.
    """
    return {
        "lesion_f1_matched": ratio(2 * n_matched, n_predicted + n_reference),
        "false_lesions_per_scan": ratio(n_predicted - n_matched, n_scans),
    }


TRUE_POSITIVE_IOU = 0.1
TRUE_POSITIVE = "true_positive"
UNDER_SEGMENTED = "under_segmented"
FALSE_POSITIVE = "false_positive"
MISSED = "missed"
IGNORED = "ignored"


@dataclass(frozen=True)
class Matches:
    """How the lesions of one scan's prediction and reference relate.

    Attributes:
        iou_adj: (predicted lesions,) the adjusted IoU, or NaN for an ignored lesion.
        iou_max: (predicted lesions,) the best plain IoU with one reference lesion, or NaN likewise.
        matched: (predicted lesions,) whether the lesion has a partner when lesions are matched one to one.
        missed: (reference lesions,) whether no prediction touches the lesion.
        found: (reference lesions,) whether a true positive touches it.
    """

    iou_adj: np.ndarray
    iou_max: np.ndarray
    matched: np.ndarray
    missed: np.ndarray
    found: np.ndarray

    @cached_property
    def outcome(self) -> np.ndarray:
        """The outcome of each predicted lesion, such as `TRUE_POSITIVE`."""
        conditions = [self.iou_adj >= TRUE_POSITIVE_IOU, self.iou_adj > 0, self.iou_adj == 0]
        return np.select(conditions, [TRUE_POSITIVE, UNDER_SEGMENTED, FALSE_POSITIVE], IGNORED)

    @cached_property
    def predicted(self) -> pd.DataFrame:
        """The columns `iou_adj`, `iou_max` and `outcome`, indexed by lesion number."""
        columns = {"iou_adj": self.iou_adj, "iou_max": self.iou_max, "outcome": self.outcome}
        return pd.DataFrame(columns, pd.RangeIndex(1, len(self.iou_adj) + 1))


def match_lesions(predicted: Components, reference: Components, annotated: np.ndarray | None = None) -> Matches:
    """Compare the lesions of two masks.

    Args:
        predicted, reference: the lesions.
        annotated: (z, y, x) the voxels that count, or None for all. A lesion that has none of them is `IGNORED`.
    """
    scored = np.ones(len(predicted), bool)
    if annotated is not None:
        inside = annotated.ravel()[predicted.indices]
        scored = predicted.means(inside) > 0
        numbers = scored.cumsum()[predicted.numbers[inside] - 1]
        predicted = Components(predicted.shape, predicted.indices[inside], numbers)
    overlaps = Overlaps.between(predicted, reference)
    iou_adj, iou_max = np.full((2, len(scored)), np.nan)
    matched = np.zeros(len(scored), bool)
    iou_adj[scored] = adjusted_iou(overlaps)
    iou_max[scored] = overlaps.best_match()[0]
    matched[scored] = match_one_to_one(overlaps).predicted_matched
    is_true = iou_adj[scored] >= TRUE_POSITIVE_IOU
    return Matches(
        iou_adj=iou_adj,
        iou_max=iou_max,
        matched=matched,
        missed=overlaps.sum_per_reference(overlaps.shared) == 0,
        found=overlaps.sum_per_reference(is_true[overlaps.predicted_index]) > 0,
    )


def adjusted_iou(overlaps: Overlaps) -> np.ndarray:
    """Return |L and K| / |L or (K minus Q)| for each predicted lesion L.

    K is the reference lesions that L touches, and Q the other predicted lesions. So the denominator is L plus the part
    of K that no prediction covers.
    """
    uncovered = overlaps.reference.sizes - overlaps.sum_per_reference(overlaps.shared)
    union = overlaps.predicted.sizes + overlaps.sum_per_predicted(uncovered[overlaps.reference_index])
    return overlaps.sum_per_predicted(overlaps.shared) / union


def detection_scores(hits: float, predicted: float, found: float, reference: float) -> dict[str, float]:
    """Score the detection of lesions, from counts.

    Args:
        hits, predicted: the numbers of true positives and of all predicted lesions.
        found, reference: the numbers of reference lesions that a true positive touches, and of all of them.

    Returns:
        `lesion_precision`, against which an under-segmented lesion counts; `lesion_recall`; and their harmonic mean
        `lesion_f1`, which is 0 if either is 0, and otherwise NaN if either has no lesions to count.
    """
    precision = hits / predicted if predicted else math.nan
    recall = found / reference if reference else math.nan
    f1 = 0 if 0 in (precision, recall) else 2 * precision * recall / (precision + recall)
    return {"lesion_precision": precision, "lesion_recall": recall, "lesion_f1": f1}


FALSE_LESION_RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
"""The numbers of false lesions a scan at which the curve is summarised."""


@dataclass(frozen=True)
class FrocCurve:
    """The operating points from keeping no predicted lesion to keeping them all.

    Attributes:
        thresholds: (points,) the lowest confidence that is kept. It falls from infinity.
        false_lesions_per_scan: (points,) the kept lesions that match no reference lesion, over the number of scans.
        sensitivity: (points,) the share of reference lesions that a kept lesion matches; NaN if there are none.
    """

    thresholds: np.ndarray
    false_lesions_per_scan: np.ndarray
    sensitivity: np.ndarray

    def sensitivity_at(self, rate: float) -> float:
        """Return the best sensitivity at `rate` false lesions a scan.

        The curve runs straight between its points, which amounts to choosing at random between two thresholds. Past
        its last point it is flat, since there are no more lesions to keep.
        """
        last_within = np.searchsorted(self.false_lesions_per_scan, rate, side="right") - 1
        segment = slice(last_within, last_within + 2)
        return float(np.interp(rate, self.false_lesions_per_scan[segment], self.sensitivity[segment]))

    def mean_sensitivity(self, rates: Sequence[float] = FALSE_LESION_RATES) -> float:
        """Return the mean of the sensitivities at these numbers of false lesions a scan."""
        return float(np.mean([self.sensitivity_at(rate) for rate in rates]))


def froc_curve(confidence: np.ndarray, matched: np.ndarray, *, n_reference: int, n_scans: int) -> FrocCurve:
    """Trace the curve by keeping the predicted lesions of all scans in order of falling confidence.

    Lesions of equal confidence are kept together, so their order does not matter.

    Args:
        confidence: (predicted lesions,) higher for a lesion that is more likely to be real.
        matched: (predicted lesions,) whether the lesion is matched one-to-one with a reference lesion.
        n_reference: the number of reference lesions in all scans, including the missed ones.
        n_scans: the number of scans, including those without any lesion.

    Returns:
        The origin, and one point for each distinct confidence.
    """
    confidence = np.asarray(confidence, float)
    matched = np.asarray(matched, bool)
    if not np.isfinite(confidence).all():
        raise UserError("An FROC curve needs a finite confidence for every predicted lesion.")
    levels, level_of_lesion = np.unique(-confidence, return_inverse=True)
    point_of_lesion = level_of_lesion + 1
    n_points = len(levels) + 1
    n_true = np.bincount(point_of_lesion[matched], minlength=n_points).cumsum()
    n_false = np.bincount(point_of_lesion[~matched], minlength=n_points).cumsum()
    return FrocCurve(
        thresholds=np.append(np.inf, -levels),
        false_lesions_per_scan=n_false / n_scans,
        sensitivity=n_true / n_reference if n_reference else np.full(n_points, np.nan),
    )
