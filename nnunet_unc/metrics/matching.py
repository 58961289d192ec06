"""One-to-one matching of predicted and reference lesions, under which merged and split lesions count as errors."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.lesions.components import Overlaps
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
