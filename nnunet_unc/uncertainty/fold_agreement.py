"""How well an ensemble's folds agree with each other, and which of them has failed. No reference is needed.

A failed fold pulls the mean probability away from 0 and 1, and so can make an overconfident ensemble look calibrated.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

MIN_FOLDS = 3
"""Of two folds that disagree, either may be the wrong one."""
_MIN_SHORTFALL = 0.1
_MIN_RATIO = 1.5
_CONFIDENCE = 0.99


@dataclass(frozen=True)
class OutlyingFold:
    """A fold whose masks differ from those of the other folds far more than those differ from each other.

    Attributes:
        name: the fold.
        agreement: its mean Dice with the other folds.
        others: the mean Dice among the other folds.
    """

    name: str
    agreement: float
    others: float

    def __str__(self) -> str:
        return (
            f"{self.name} disagrees with the others: its masks have a Dice of {self.agreement:.2f} with theirs, "
            f"which have {self.others:.2f} with each other. Its training may have failed. Check it, and leave it out "
            "or train it again; until then the ensemble's probabilities and uncertainty mislead."
        )


def fold_dice(member_dice: np.ndarray, member_folds: Sequence[str]) -> np.ndarray:
    """Summarise one case for `outlying_folds`.

    Args:
        member_dice: (members, members) the Dice between the masks of every two members.
        member_folds: each member's fold.

    Returns:
        (folds, folds) the mean Dice between the members of two folds. Folds are in the order of their members.
    """
    folds = list(dict.fromkeys(member_folds))
    belongs = np.equal.outer(folds, member_folds)
    weights = belongs / belongs.sum(axis=1, keepdims=True)
    return weights @ member_dice @ weights.T


def agreement_with_others(dice: np.ndarray) -> np.ndarray:
    """From `fold_dice` (..., folds, folds), return each fold's mean Dice with the other folds, as (..., folds)."""
    return (dice.sum(axis=-1) - dice.diagonal(axis1=-2, axis2=-1)) / (dice.shape[-1] - 1)


def has_majority_lesion(votes: Iterable[float], n_members: int) -> bool:
    """Say whether most members find some lesion of a case, given each lesion's votes. Only such cases judge a fold.

    Empty masks agree perfectly, so elsewhere the one member that has learnt something would be the outlier.
    """
    return any(count > n_members / 2 for count in votes)


def outlying_folds(dice: np.ndarray, folds: Sequence[str]) -> list[OutlyingFold]:
    """Find the folds that disagree with the rest far beyond the spread among the rest.

    The fold that agrees least is an outlier if its distance from the others (1 - Dice) is at least 1.5 times the
    distance among them, exceeds it by at least 0.1, and does so beyond chance over the cases. Then the rest are tried.

    Args:
        dice: (cases, folds, folds) each case's `fold_dice`, for one label, in the cases that `has_majority_lesion`.
        folds: the names of the folds.
    """
    dice = dice[dice.min(axis=(1, 2)) < 1]  # a case on which all agree says nothing
    if len(folds) < MIN_FOLDS or len(dice) < 2:
        return []
    agreements = agreement_with_others(dice)
    worst = int(agreements.mean(axis=0).argmin())
    rest = np.delete(np.delete(dice, worst, axis=1), worst, axis=2)
    agreement = agreements[:, worst]
    others = agreement_with_others(rest).mean(axis=1)
    shortfall = others - agreement
    by_chance = stdtrit(len(dice) - 1, _CONFIDENCE) * shortfall.std(ddof=1) / np.sqrt(len(dice))
    if shortfall.mean() < max(_MIN_SHORTFALL, (_MIN_RATIO - 1) * (1 - others.mean()), by_chance):
        return []
    outlier = OutlyingFold(folds[worst], float(agreement.mean()), float(others.mean()))
    return [outlier, *outlying_folds(rest, [*folds[:worst], *folds[worst + 1 :]])]
