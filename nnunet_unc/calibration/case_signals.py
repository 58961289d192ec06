"""What a case's probabilities say about its mask, without a reference. A result stores these with each case."""

from dataclasses import replace

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt

from nnunet_unc.calibration.bounds.intervals import MaskSize, total_uncertainty
from nnunet_unc.calibration.lesion_features import PEAK_MARGIN, foreground_entropy, log_elongation, log_size
from nnunet_unc.calibration.logistic import log_odds
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.json_model import Part, UnitInterval
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components
from nnunet_unc.uncertainty.findings import Assessment

_DICE_MARGIN = 0.01
FEATURES = (
    *("confidence_log_odds", "peak_log_odds", "entropy", "log_size", "log_elongation"),
    *("pairwise_dice_log_odds", "log_voxels"),
)
"""The names in `CaseSignals.features`. Only calibrations of formats 2 to 4 read the last two."""


class ProbabilitySignals(Part):
    """What one probability map p says about a mask m.

    Attributes:
        confidence: the soft Dice confidence (Borges et al. 2024), 2 sum(p m) / (sum(p) + sum(m)). For an empty mask it
            is 1 minus the highest probability.
        max_probability: the highest probability.
        entropy: the mean `foreground_entropy` within the mask, or 0 if that is empty.
    """

    confidence: UnitInterval
    max_probability: UnitInterval
    entropy: NonNegativeFloat = 0


class CaseSignals(ProbabilitySignals):
    """The same for the raw probability of one label in one case, with the mask's size and shape.

    Attributes:
        pairwise_dice: the mean Dice between the members, or None if there is only one.
        voxels, lesions: as in `MaskSize`.
        doubt: the stored name of its `uncertainty`.
        log_size: that of the whole mask, or 0 if it is empty.
        log_elongation: the mean over the mask's voxels of that of their lesion, or 0 likewise.
        of_mean_logits: the signals of the probability of the members' mean logit. Results up to format 4 lack these,
            and also `entropy`, `log_size` and `log_elongation`.
    """

    pairwise_dice: UnitInterval | None
    voxels: NonNegativeInt
    lesions: NonNegativeInt
    doubt: NonNegativeFloat
    log_size: float = 0
    log_elongation: float = 0
    of_mean_logits: ProbabilitySignals | None = None

    @classmethod
    def of(
        cls, probability: BoxedMap, of_mean_logits: BoxedMap, assessment: Assessment, grid: Grid, roi: BoxedMap | None
    ) -> "CaseSignals":
        """Compute them from the label's raw probability, that of its mean logit, and the assessment of its mask.

        With an `roi`, a probability outside both it and the mask counts only for `doubt`.
        """
        lesions = assessment.lesions.components
        pairwise_dice = assessment.case["pairwise_dice"]
        voxels = int(lesions.sizes.sum())
        raw = _probability_signals(probability, lesions, roi)
        return cls(
            **dict(raw),
            pairwise_dice=None if np.isnan(pairwise_dice) else pairwise_dice,
            voxels=voxels,
            lesions=len(lesions),
            doubt=total_uncertainty(probability.values),
            log_size=float(log_size(voxels, grid)) if voxels else 0,
            log_elongation=float(np.average(log_elongation(lesions, grid), weights=lesions.sizes)) if voxels else 0,
            of_mean_logits=raw if of_mean_logits is probability else _probability_signals(of_mean_logits, lesions, roi),
        )

    @property
    def size(self) -> MaskSize:
        """What the intervals for the volume and the number of lesions are made from."""
        return MaskSize(self.voxels, self.lesions, self.doubt)

    def features(self, *, of_mean_logits: bool) -> dict[str, float]:
        """Return the inputs of the regression of Dice by name, for the raw probability or that of the mean logit."""
        source = self.of_mean_logits if of_mean_logits and self.of_mean_logits else self
        agreement = 0 if self.pairwise_dice is None else float(log_odds(self.pairwise_dice, _DICE_MARGIN))
        return {
            "confidence_log_odds": float(log_odds(source.confidence, _DICE_MARGIN)),
            "peak_log_odds": float(log_odds(source.max_probability, PEAK_MARGIN)),
            "entropy": source.entropy,
            "log_size": self.log_size,
            "log_elongation": self.log_elongation,
            "pairwise_dice_log_odds": agreement,
            "log_voxels": float(np.log1p(self.voxels)),
        }


def _probability_signals(probability: BoxedMap, lesions: Components, roi: BoxedMap | None) -> ProbabilitySignals:
    if roi is not None:
        counted = (roi.dense() > 0) | (lesions.volume() > 0)
        probability = replace(probability, values=probability.values * counted[probability.box])
    highest = min(float(probability.values.max(initial=0)), 1)
    if not len(lesions):
        return ProbabilitySignals(confidence=1 - highest, max_probability=highest)
    inside = probability.in_runs(lesions.runs)
    confidence = 2 * inside.sum(dtype=np.float64) / (probability.values.sum(dtype=np.float64) + len(inside))
    return ProbabilitySignals(
        confidence=min(float(confidence), 1),
        max_probability=highest,
        entropy=float(foreground_entropy(inside).mean(dtype=np.float64)),
    )
