"""Predicted lesions against reference lesions (Molchanova et al. 2024)."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.lesions.components import Components, Overlaps

TRUE_POSITIVE_IOU = 0.1
TRUE_POSITIVE, UNDER_SEGMENTED, FALSE_POSITIVE = "true_positive", "under_segmented", "false_positive"
MISSED, IGNORED = "missed", "ignored"


@dataclass(frozen=True)
class Matches:
    predicted: pd.DataFrame
    """`iou_adj`, `iou_max` and `outcome`, by lesion number."""
    missed: np.ndarray
    """For each reference lesion, whether no prediction touches it."""
    found: np.ndarray
    """For each reference lesion, whether a true positive touches it."""


def match_lesions(predicted: Components, reference: Components, annotated: np.ndarray | None = None) -> Matches:
    """Voxels that are not `annotated` are left out, and a lesion that has no others is `IGNORED`."""
    scored = np.ones(len(predicted), bool)
    numbers = pd.RangeIndex(1, len(predicted) + 1)
    if annotated is not None:
        inside = annotated.ravel()[predicted.indices]
        scored = predicted.means(inside) > 0
        predicted = Components(
            predicted.shape, predicted.indices[inside], scored.cumsum()[predicted.numbers[inside] - 1]
        )
    overlaps = Overlaps.between(predicted, reference)
    covered = overlaps.sum_per_reference(overlaps.shared)
    # With K the reference lesions that L touches and Q the other predictions, L or (K minus Q) is L plus the part of K
    # that no prediction covers.
    uncovered = overlaps.sum_per_predicted((reference.sizes - covered)[overlaps.reference_index])
    iou_adj = overlaps.sum_per_predicted(overlaps.shared) / (predicted.sizes + uncovered)
    hit = iou_adj >= TRUE_POSITIVE_IOU
    outcome = np.select([hit, iou_adj > 0], [TRUE_POSITIVE, UNDER_SEGMENTED], FALSE_POSITIVE)
    table = pd.DataFrame({"iou_adj": iou_adj, "iou_max": overlaps.best_match()[0], "outcome": outcome}, numbers[scored])
    table = table.reindex(numbers).fillna({"outcome": IGNORED})
    return Matches(table, covered == 0, overlaps.sum_per_reference(hit[overlaps.predicted_index]) > 0)


def detection_scores(hits: float, predicted: float, found: float, reference: float) -> dict[str, float]:
    """Precision counts the true positives among the predicted lesions, so an under-segmented one counts against it.

    Recall counts the reference lesions that a true positive touches. F1 is their harmonic mean: 0 if either is 0, and
    otherwise NaN if either has no lesions to count.
    """
    precision, recall = hits / predicted if predicted else math.nan, found / reference if reference else math.nan
    f1 = 0 if 0 in (precision, recall) else 2 * precision * recall / (precision + recall)
    return {"lesion_precision": precision, "lesion_recall": recall, "lesion_f1": f1}
