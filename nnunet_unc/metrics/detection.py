"""Predicted lesions against reference lesions (Molchanova et al. 2024)."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nnunet_unc.lesions.components import Components, Overlaps
from nnunet_unc.metrics.matching import match_one_to_one

TRUE_POSITIVE_IOU = 0.1
TRUE_POSITIVE, UNDER_SEGMENTED, FALSE_POSITIVE = "true_positive", "under_segmented", "false_positive"
MISSED, IGNORED = "missed", "ignored"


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
