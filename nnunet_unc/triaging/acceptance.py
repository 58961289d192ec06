"""Whether the masks of one scan are accepted, and if not, why."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.case_signals import CaseSignals
from nnunet_unc.triaging.obstacles import Obstacle, describe_stratum, stratum_obstacle
from nnunet_unc.triaging.selection import Limit, Stratum, threshold_tests
from nnunet_unc.triaging.table import ACCEPT, REVIEW


@dataclass(frozen=True)
class Judgement:
    """The verdict on one scan.

    Attributes:
        reasons: why it is not accepted, in sentences.
        lowest_risk: the lowest risk at which it would be, or NaN if there is none.
    """

    verdict: str
    reasons: str = ""
    lowest_risk: float = math.nan


class AcceptanceRule:
    """Judges the masks of scans by a calibration that holds for them.

    Args:
        models: the calibration's model of Dice for each label that is judged.

    Attributes:
        tests: the calibration's evidence on each stratum that it has scans of.
        obstacles: for each stratum of the scans judged so far, why none of it can be accepted, or None.
    """

    def __init__(self, models: Mapping[str, CaseModel], limit: Limit) -> None:
        self._models = models
        self._limit = limit
        self.tests = threshold_tests(models, limit)
        self.obstacles: dict[Stratum, Obstacle | None] = {}

    def judge(self, signals: Mapping[str, CaseSignals]) -> Judgement:
        """Judge a scan by the signals of each label."""
        limit = self._limit
        stratum = tuple(label for label in self._models if not signals[label].voxels)
        obstacle = self._obstacle(stratum)
        reasons = [obstacle.reason] if obstacle else []
        lowest_risk = math.nan
        if evidence := self.tests.get(stratum):
            scores = {label: model.score(signals[label]) for label, model in self._models.items()}
            weakest = min(scores, key=scores.__getitem__)
            score = scores[weakest]
            threshold = evidence.threshold(limit.risk)
            if score >= threshold:
                lowest_risk = float(np.fmin(evidence.lowest_risk(score), limit.risk))
            else:
                lowest_risk = evidence.lowest_risk(score, above=limit.risk)
            if score < threshold and not obstacle:
                own, needed = _distinct(score, threshold)
                masks = describe_stratum(stratum, list(self._models))
                name = score_name(self._models)
                reasons.append(f"The {name}{self._of(weakest)} is {own}. A scan with {masks} needs {needed}.")

        expected = {label: model.expected_dice(signals[label]) for label, model in self._models.items()}
        if too_low := [label for label, dice in expected.items() if dice < limit.min_dice]:  # some may be NaN
            worst = min(too_low, key=expected.__getitem__)
            lowest_risk = math.nan
            own, _ = _distinct(expected[worst], limit.min_dice)
            reasons.append(f"The expected Dice{self._of(worst)} is {own}, which is below {limit.min_dice:g}.")
        return Judgement(REVIEW if reasons else ACCEPT, " ".join(reasons), lowest_risk)

    def _obstacle(self, stratum: Stratum) -> Obstacle | None:
        if stratum not in self.obstacles:
            has_keys = all(model.keys for model in self._models.values())
            labels = list(self._models)
            self.obstacles[stratum] = stratum_obstacle(stratum, labels, self.tests, self._limit, has_keys=has_keys)
        return self.obstacles[stratum]

    def _of(self, label: str) -> str:
        return f" of {label}" if len(self._models) > 1 else ""


def score_name(models: Mapping[str, CaseModel]) -> str:
    """Name what these models rank the scans by: their "confidence", or the "score" of a regression."""
    return "score" if any(model.ranks_by == "regression" for model in models.values()) else "confidence"


def _distinct(first: float, second: float) -> tuple[str, str]:
    """Format two numbers with the fewest decimals, from two on, that tell them apart."""
    digits = next((digits for digits in range(2, 9) if round(first, digits) != round(second, digits)), 9)
    return f"{first:.{digits}f}", f"{second:.{digits}f}"
