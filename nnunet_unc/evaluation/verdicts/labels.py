"""Which of several labels is the worst."""

import math
from collections.abc import Sequence

import numpy as np

from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.evaluate import LabelEvaluation
from nnunet_unc.evaluation.verdicts.calibration import finds_nothing, judge_calibration


def worst_first(labels: Sequence[LabelEvaluation]) -> list[LabelEvaluation]:
    """Sort labels by the mean Dice of their first run. Those that no case has come last."""
    return sorted(labels, key=lambda label: float(np.nan_to_num(label.scores[0]("dice").value, nan=math.inf)))


def worst_calibrated(scores: Sequence[CohortScore]) -> str | None:
    """Name the first label of which a run finds nothing, or else its miscalibrated label with the largest ECE.

    If none is miscalibrated, that is the first label. If no label can be judged, the result is None.
    """
    if missed := [score.label for score in scores if finds_nothing(score)]:
        return missed[0]
    judged = {score.label: verdict for score in scores if (verdict := judge_calibration(score))}
    if not judged:
        return None
    errors = {label: verdict.ece.value for label, verdict in judged.items() if verdict.is_miscalibrated}
    return max(errors, key=errors.__getitem__, default=scores[0].label)
