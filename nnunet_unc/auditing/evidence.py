"""What one case says about its own reference, before any other case is known."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from nnunet_unc.auditing.comparison import Comparison
from nnunet_unc.auditing.repairs import Finding, Moves, Repair, gaps, lesion_repair, swaps
from nnunet_unc.auditing.soft_dice import SoftDice
from nnunet_unc.calibration.lesion_features import lesion_features
from nnunet_unc.lesions.components import Overlaps


@dataclass(frozen=True)
class Lesions:
    """One label's lesions in the reference, or in the prediction.

    Attributes:
        sizes: (lesions,) their numbers of voxels.
        shared: (lesions,) how many of those the other mask has too.
    """

    sizes: np.ndarray
    shared: np.ndarray

    @property
    def voxels(self) -> int:
        """The number of voxels in all of them."""
        return int(self.sizes.sum())

    @property
    def is_matched(self) -> np.ndarray:
        """Whether the other mask has any voxel of each."""
        return self.shared > 0


@dataclass(frozen=True)
class Evidence:
    """How one label of a reference differs from its prediction.

    Attributes:
        soft_dice, expected_soft_dice: `SoftDice.value` and `SoftDice.expected`.
        repairs: the best repair of each kind that is possible.
        gap_probability: the mean probability in the gap that the repair `MISSING_SLICE` fills, or 0.
        features: those of the predicted lesions, or None for a plain mask.
    """

    soft_dice: float
    expected_soft_dice: float
    repairs: dict[Finding, Repair]
    gap_probability: float
    drawn: Lesions
    predicted: Lesions
    features: pd.DataFrame | None

    @property
    def dice(self) -> float:
        """The Dice between the two masks, which is 1 if both are empty."""
        total = self.drawn.voxels + self.predicted.voxels
        return 2 * float(self.drawn.shared.sum()) / total if total else 1.0

    def gain(self, finding: Finding) -> float:
        """Return how much the repair of a kind raises the soft Dice, or 0 if it does not."""
        return max(self.repairs[finding].soft_dice - self.soft_dice, 0) if finding in self.repairs else 0


def gather_evidence(comparison: Comparison) -> dict[str, Evidence]:
    """Try all repairs on a case's reference, and return the evidence by label."""

    @lru_cache(maxsize=1)  # one probability map at a time, however many labels there are
    def soft_dice(label: str) -> SoftDice:
        return SoftDice(comparison.drawn(label), comparison.probability(label))

    moves = Moves.find(map(soft_dice, comparison.labels), comparison.grid)
    reference = comparison.reference.label_map
    sizes = np.zeros(max(reference.labels.allowed_values) + 1, np.int64)
    for plane in reference.values:  # bincount copies its input to 64 bits
        sizes += np.bincount(plane[plane > 0], minlength=len(sizes))
    return {label: _of_label(comparison, label, soft_dice(label), moves, sizes) for label in comparison.labels}


def _of_label(comparison: Comparison, label: str, dice: SoftDice, moves: Moves, sizes: np.ndarray) -> Evidence:
    reference = comparison.reference.label_map
    overlaps = Overlaps.between(
        comparison.predicted.components(label, comparison.connectivity),
        reference.components(label, comparison.connectivity),
    )
    drawn = Lesions(overlaps.reference.sizes, overlaps.sum_per_reference(overlaps.shared))
    predicted = Lesions(overlaps.predicted.sizes, overlaps.sum_per_predicted(overlaps.shared))

    repairs = [*moves.repairs(dice), *swaps(dice, reference.values, reference.labels, label, sizes)]
    if not predicted.is_matched.all():
        repairs.append(lesion_repair(dice, overlaps.predicted.select(~predicted.is_matched), Finding.MISSING_LESION))
    if not drawn.is_matched.all():
        repairs.append(lesion_repair(dice, overlaps.reference.select(~drawn.is_matched), Finding.SPURIOUS_LESION))
    gap_probability, filling = max(gaps(dice, comparison.grid), key=lambda gap: gap[0], default=(0.0, None))
    if filling:
        repairs.append(filling)

    raw = comparison.raw_probability(label)
    return Evidence(
        soft_dice=dice.value,
        expected_soft_dice=dice.expected,
        repairs={repair.finding: repair for repair in sorted(repairs, key=lambda repair: repair.soft_dice)},
        gap_probability=gap_probability,
        drawn=drawn,
        predicted=predicted,
        features=None if raw is None else lesion_features(overlaps.predicted, raw, comparison.grid),
    )
