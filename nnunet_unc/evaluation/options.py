"""The choices that a report's numbers depend on."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnunet_unc.calibration.reliability import Reliability
from nnunet_unc.calibration.scoring import equal_count_starts
from nnunet_unc.errors import UserError

MAX_BINS = 100
DEFAULT_TOLERANCE_MM = 1.0


@dataclass(frozen=True)
class ScoringOptions:
    """How runs are scored.

    Attributes:
        bins: the number of probability bins.
        binning: whether they have equal width, or equal counts of voxels.
        tolerance_mm: the distance within which NSD counts two surfaces as agreeing; in voxels for images without units.
    """

    bins: int = 10
    binning: Literal["width", "count"] = "width"
    tolerance_mm: float = DEFAULT_TOLERANCE_MM

    def __post_init__(self) -> None:
        if not 2 <= self.bins <= MAX_BINS or self.binning not in ("width", "count"):
            raise UserError(
                f"Use 2 to {MAX_BINS} bins of equal 'width' or 'count', not {self.bins} of equal {self.binning!r}."
            )
        if not 0 <= self.tolerance_mm < math.inf:
            raise UserError(f"The tolerance of NSD must be a distance of at least 0 mm, not {self.tolerance_mm}.")

    def bin_starts(self, fine: Reliability) -> np.ndarray | None:
        """Return the argument `starts` of `ProbabilityScore.histogram`, for a fine histogram."""
        return equal_count_starts(fine, self.bins) if self.binning == "count" else None
