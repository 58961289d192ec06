"""Whether the conformal bounds of a calibration covered as large a share of scans as they promise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.evaluation.case import Bound
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.metrics.intervals import ROUNDING, Estimate

_PROMISES = (
    "volume_coverage_empty",
    "volume_coverage_nonempty",
    "lesion_count_coverage_empty",
    "lesion_count_coverage_nonempty",
    "dice_low_coverage",
    "generous_recall_empty",
    "generous_recall_nonempty",
)


class Coverage(StrEnum):
    """How a run's promises fared together.

    Attributes:
        BROKEN: some share is below the level beyond chance.
        INCONCLUSIVE: none is, but some bound may fail twice as often as it promises, or there is no share to judge.
        NEARLY_HELD: that is ruled out for every bound, and some share is below the level.
        HELD: that is ruled out for every bound, and every share reaches the level.
    """

    BROKEN = auto()
    INCONCLUSIVE = auto()
    NEARLY_HELD = auto()
    HELD = auto()


@dataclass(frozen=True)
class BoundsVerdict:
    """Whether conformal bounds kept their promises.

    Attributes:
        level: the share that they promise.
        shares: the share that was found for each promise that any scan bears on, by the name of its measure.
        n_scans: the number of scans in the cohort.
        n_unbounded: how many of them have no bound at all.
        n_lacking: for each bound, how many of the others lack it.
    """

    level: float
    shares: Mapping[str, Estimate]
    n_scans: int
    n_unbounded: int
    n_lacking: Mapping[Bound, int]

    @property
    def broken(self) -> list[str]:
        """The promises whose whole interval lies below the level."""
        return [name for name, share in self.shares.items() if share.high < self.level]

    @property
    def unconfirmed(self) -> list[str]:
        """The promises that have no interval, or whose interval allows twice the promised rate of failures."""
        lowest = 1 - 2 * (1 - self.level)
        return [name for name, share in self.shares.items() if not share.low > lowest]

    @property
    def coverage(self) -> Coverage:
        """The conclusion over all promises."""
        if self.broken:
            return Coverage.BROKEN
        if self.unconfirmed or not self.shares:
            return Coverage.INCONCLUSIVE
        falls_short = any(share.value < self.level - ROUNDING for share in self.shares.values())
        return Coverage.NEARLY_HELD if falls_short else Coverage.HELD


def judge_bounds(score: CohortScore, calibration: Calibration | None) -> BoundsVerdict | None:
    """Judge the bounds that a run got from its `calibration`. If that promises nothing, the result is None."""
    if calibration is None or calibration.level is None:
        return None
    bounded = [case.bounds for case in score.cases.values() if case.bounds]
    return BoundsVerdict(
        level=calibration.level,
        shares={name: score(name) for name in _PROMISES if not math.isnan(score(name).value)},
        n_scans=len(score.cases),
        n_unbounded=len(score.cases) - len(bounded),
        n_lacking={bound: sum(bound not in bounds for bounds in bounded) for bound in Bound},
    )
