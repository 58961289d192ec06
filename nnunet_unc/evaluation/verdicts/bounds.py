"""Whether the conformal bounds of a calibration covered as often as they promise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.differences import ROUNDING
from nnunet_unc.metrics.intervals import Estimate

_PROMISES = ("volume_coverage_empty", "volume_coverage_nonempty", "lesion_count_coverage", "generous_recall")


class Coverage(StrEnum):
    """How a run's promises fared together.

    Attributes:
        BROKEN: some share is below the level beyond chance.
        UNTESTED: no share has an interval.
        PARTLY_TESTED: none is broken, but some have no interval.
        WITHIN_CHANCE: some share is below the level, but its interval reaches it.
        HELD: every share reaches the level.
    """

    BROKEN = auto()
    UNTESTED = auto()
    PARTLY_TESTED = auto()
    WITHIN_CHANCE = auto()
    HELD = auto()


@dataclass(frozen=True)
class BoundsVerdict:
    """Whether conformal bounds kept their promises.

    Attributes:
        level: the share that they promise.
        shares: the share that was found for each promise that any case bears on, by the name of its measure.
    """

    level: float
    shares: Mapping[str, Estimate]

    @property
    def broken(self) -> list[str]:
        """The promises whose whole interval lies below the level."""
        return [name for name, share in self.shares.items() if share.high < self.level]

    @property
    def untested(self) -> list[str]:
        """The promises on which too few patients bear for an interval."""
        return [name for name, share in self.shares.items() if math.isnan(share.high)]

    @property
    def coverage(self) -> Coverage:
        """The conclusion over all promises."""
        if self.broken:
            return Coverage.BROKEN
        if len(self.untested) == len(self.shares):
            return Coverage.UNTESTED
        if self.untested:
            return Coverage.PARTLY_TESTED
        falls_short = any(share.value < self.level - ROUNDING for share in self.shares.values())
        return Coverage.WITHIN_CHANCE if falls_short else Coverage.HELD


def judge_bounds(score: CohortScore, calibration: Calibration | None) -> BoundsVerdict | None:
    """Judge the bounds that a run got from its `calibration`. A run without bounds gets None."""
    bounds = calibration.labels[score.label].bounds if calibration else None
    shares = {name: score(name) for name in _PROMISES if not math.isnan(score(name).value)}
    return BoundsVerdict(bounds.level, shares) if bounds and shares else None
