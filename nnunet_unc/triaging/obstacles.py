"""Why `triage` can accept no scan at all, or none of a stratum, and what to do about it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnunet_unc.results.applicability import Applicability, Limitation
from nnunet_unc.triaging.selection import Limit, Stratum, ThresholdTests


@dataclass(frozen=True)
class Obstacle:
    """Why no scan can be accepted, in a sentence, and what to do about it."""

    reason: str
    remedy: str


_CALIBRATE = "nnunet-unc calibrate on the training cases out of fold, or on held-out patients"
_FIT_AGAIN = "Run nnunet-unc calibrate again on the same cases."
_OTHER_ROI = Obstacle(
    "Either these masks or those of the calibration were made with --mask, but not both.",
    "Make both alike; nnunet-unc apply --mask does that without predicting again.",
)
_OTHER_MASKS = Obstacle(
    "These masks were not made as those of the calibration were.",
    "Make the result with the flags of the one that the calibration was fitted on, and apply no decisions. Then pass "
    "the calibration to triage with --calibration.",
)
_OBSTACLES = {
    Limitation.NO_CALIBRATION: Obstacle(
        "There is no calibration, so no risk can be stated.", f"Run {_CALIBRATE}, and pass it with --calibration."
    ),
    Limitation.OUT_OF_FOLD: Obstacle(
        "The calibration was fitted out of fold by an earlier release, which made no estimate of Dice.", _FIT_AGAIN
    ),
    Limitation.UNKNOWN_PROVENANCE: Obstacle(
        "The model may have been trained on the calibration's cases, so no risk can be stated.",
        "If it was not, run nnunet-unc calibrate again with --held-out.",
    ),
    Limitation.OTHER_ENSEMBLE: Obstacle(
        "The calibration was fitted on another ensemble, or with other settings.",
        "Predict both with the same members and flags.",
    ),
    Limitation.NO_DICE_MODEL: Obstacle(
        "The calibration holds no estimate of Dice.", f"Run {_CALIBRATE}; if it leaves the estimate out, it says why."
    ),
    Limitation.NO_PROBABILITY: Obstacle("The result has no probability map.", "Predict again without --maps."),
    Limitation.MASKED: _OTHER_ROI,
    Limitation.UNMASKED: _OTHER_ROI,
    Limitation.DROPPED_LESIONS: Obstacle(
        "These masks were made with --max-false-share, and those of the calibration were not.",
        "Triage a result that was made without it.",
    ),
    Limitation.OTHER_MASKS: _OTHER_MASKS,
    Limitation.REVIEWED: _OTHER_MASKS,
    Limitation.AVERAGED_LOGITS: Obstacle(
        "These probabilities come from the mean of the folds' logits, which hides where the folds disagree. A "
        "threshold from cross-validation has no safety margin for them.",
        "Predict with nnunet-unc predict and without --average logits, or calibrate on held-out patients.",
    ),
}
"""What each limitation of a calibration means for `triage`. The first that applies is reported."""


def calibration_obstacle(holds: Sequence[Applicability]) -> Obstacle | None:
    """Say why a calibration holds for no scan of a result, given what it holds for in each label."""
    for limitation, obstacle in _OBSTACLES.items():
        if any(limitation in each.limitations for each in holds):
            return obstacle
    if len(holds) > 1 and not all(each.case_model and each.case_model.keys for each in holds):
        return Obstacle("The calibration is of an earlier release, which kept no record across labels.", _FIT_AGAIN)
    return None


def describe_stratum(stratum: Stratum, labels: Sequence[str]) -> str:
    """Return the words that follow "scans with", such as "an empty mask"."""
    if len(labels) == 1:
        return "an empty mask" if stratum else "a non-empty mask"
    return f"an empty mask of {', '.join(stratum)}" if stratum else "no empty mask"


def stratum_obstacle(
    stratum: Stratum, labels: Sequence[str], tests: Mapping[Stratum, ThresholdTests], limit: Limit, *, has_keys: bool
) -> Obstacle | None:
    """Say why no scan of a stratum can be accepted, or return None if it has a threshold.

    Args:
        has_keys: whether the calibration records which of its masks were empty.
    """
    scans = f"with {describe_stratum(stratum, labels)}"
    if stratum not in tests and not has_keys:
        return Obstacle(f"The calibration is of an earlier release, and cannot judge a scan {scans}.", _FIT_AGAIN)
    if stratum not in tests:
        return Obstacle(f"The calibration has no scan {scans}.", "To have such scans accepted, add some to it.")
    evidence = tests[stratum]
    if math.isfinite(evidence.threshold(limit.risk)):
        return None
    lowest = evidence.lowest_risk(above=limit.risk)
    supported = "no risk below 1" if math.isnan(lowest) else f"no risk below {lowest:g}"
    patients = "1 patient supports" if evidence.patients == 1 else f"{evidence.patients} patients support"
    reason = f"For scans {scans}, the calibration's {patients} {supported}."
    return Obstacle(reason, _remedy(evidence, limit, is_all_empty=len(stratum) == len(labels)))


def _remedy(evidence: ThresholdTests, limit: Limit, *, is_all_empty: bool) -> str:
    """Say what would give a stratum a threshold. An empty mask has a Dice of 0 or 1, whatever `min_dice` is."""
    needed = evidence.patients_needed(limit.risk)
    if needed is not None:
        more = needed - evidence.patients
        return (
            f"A risk of {limit.risk:g} would take about {more} more patient{'s' * (more > 1)} with such scans, if "
            "their masks are as good. Calibrate on more patients, or allow a higher --risk."
        )
    unlikely = f"More patients are unlikely to reach {limit.risk:g}, since even its most confident"
    if is_all_empty:
        return f"{unlikely} empty masks often miss something. Review these scans, or allow a higher --risk."
    return (
        f"{unlikely} masks often have a Dice below {limit.min_dice:g}. Allow a higher --risk, or ask for a lower "
        "--min-dice."
    )
