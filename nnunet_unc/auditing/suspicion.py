"""How suspect each reference of one label is, and of which error. docs/audit.md gives the formula."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import median_abs_deviation

from nnunet_unc.auditing.evidence import Evidence
from nnunet_unc.auditing.lesion_odds import lesion_odds
from nnunet_unc.auditing.repairs import Finding

UNIT = 0.05
"""The change of a soft Dice or of a probability that ordinary disagreement gives. It is a suspicion of 1."""
POWER = 3
"""The suspicion is the norm of this order of all signs of an error, so it follows the strongest."""
SUSPECT = 1.5
"""The suspicion from which an error is named."""
MIN_CASES = 5
"""The fewest references with a label from which its usual shortfall is estimated."""
_EXPLAINED = 0.5
_APART = 0.75
_DEVIATIONS = 3
_ONE_LESION = (Finding.MISSING_LESION, Finding.SPURIOUS_LESION)
_WHOLE_LABEL = (Finding.SWAPPED_LABELS, Finding.FLIPPED, Finding.SHIFTED)


@dataclass(frozen=True)
class Shortfall:
    """How far a label's soft Dice usually falls short of that which the prediction expects.

    Attributes:
        median: over the references that have the label.
        margin: `UNIT` plus three robust standard deviations. It is infinite if those references are too few.
    """

    median: float
    margin: float

    @classmethod
    def of(cls, cohort: Sequence[Evidence]) -> "Shortfall":
        """Estimate it from one label's evidence in all cases."""
        shortfalls = [case.expected_soft_dice - case.soft_dice for case in cohort if case.drawn.voxels]
        if len(shortfalls) < MIN_CASES:
            return cls(0, math.inf)
        deviation = median_abs_deviation(shortfalls, scale="normal")
        return cls(float(np.median(shortfalls)), UNIT + _DEVIATIONS * float(deviation))

    def excess(self, case: Evidence, soft_dice: float) -> float:
        """Return by how many margins a soft Dice of a case falls further short than usual, or 0."""
        return max(case.expected_soft_dice - soft_dice - self.median, 0) / self.margin


@dataclass(frozen=True)
class Judgement:
    """A row of audit.csv. `finding` is None if the label is not suspect, or if no kind of error explains it."""

    suspicion: float
    finding: Finding | None


def judge(cohort: Sequence[Evidence], patients: Sequence[str]) -> list[Judgement]:
    """Judge one label in all cases, given the evidence and the patient of each."""
    shortfall = Shortfall.of(cohort)
    odds = zip(*lesion_odds(cohort, patients), strict=True)
    return [_judge(case, shortfall, *of_case) for case, of_case in zip(cohort, odds, strict=True)]


def _judge(case: Evidence, shortfall: Shortfall, missing_odds: float, spurious_odds: float) -> Judgement:
    signs = {finding: case.gain(finding) / UNIT for finding in _WHOLE_LABEL}
    signs[Finding.MISSING_SLICE] = case.gap_probability / UNIT
    signs[Finding.MISSING_LESION] = missing_odds ** (1 / POWER)
    removal = case.gain(Finding.SPURIOUS_LESION) / UNIT if case.drawn.is_matched.any() else 0
    signs[Finding.SPURIOUS_LESION] = (spurious_odds + removal**POWER) ** (1 / POWER)
    signs[Finding.OTHER_CASE] = shortfall.excess(case, case.soft_dice) if case.drawn.voxels else 0
    suspicion = float(np.linalg.norm(list(signs.values()), POWER))
    return Judgement(suspicion, _name(case, signs, shortfall) if suspicion >= SUSPECT else None)


def _name(case: Evidence, signs: Mapping[Finding, float], shortfall: Shortfall) -> Finding | None:
    """Choose the simplest error that explains the disagreement.

    A repair of the whole label explains it if the label then fits as usual. Any label in the wrong place also looks
    like one missing lesion and one spurious one, so those come later.
    """
    strongest = max(signs, key=signs.__getitem__)
    if strongest == Finding.MISSING_SLICE:
        return strongest
    whole = max(_WHOLE_LABEL, key=case.gain)
    lesion = max(_ONE_LESION, key=case.gain)
    if case.gain(whole) >= UNIT and _explains(case, whole, shortfall):
        return whole
    is_one_lesion = _explains(case, lesion, shortfall)
    is_unexplained = signs[Finding.OTHER_CASE] >= 1 and not is_one_lesion
    if _lie_apart(case) and (is_unexplained or not case.drawn.is_matched.any()):
        return Finding.OTHER_CASE
    if strongest in _ONE_LESION:
        return strongest
    return lesion if is_one_lesion else None


def _explains(case: Evidence, finding: Finding, shortfall: Shortfall) -> bool:
    """Say whether a repair closes over half of the distance to the usual soft Dice."""
    distance = case.expected_soft_dice - shortfall.median - case.soft_dice
    return case.gain(finding) > max(distance, 0) * _EXPLAINED


def _lie_apart(case: Evidence) -> bool:
    """Say whether over a quarter of each mask lies outside the other, unlike for a label that is too wide."""
    shared = case.drawn.shared.sum()
    return bool(shared < _APART * min(case.drawn.voxels, case.predicted.voxels))
