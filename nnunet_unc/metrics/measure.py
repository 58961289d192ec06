"""What a row of the table of measures says. The table itself is in `table.py`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal

import numpy as np

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.case_scores import CaseComparison, MemberOverlaps
from nnunet_unc.metrics.intervals import (
    CHEBYSHEV,
    VYSOCHANSKIJ_PETUNIN,
    BoundedEstimate,
    ConservativeEstimate,
    n_contributing,
)
from nnunet_unc.metrics.lesion_scores import MapKind, MapValues, MemberMatches

UNIT_RANGE = (0.0, 1.0)
NON_NEGATIVE = (0.0, math.inf)
UNLIMITED = (-math.inf, math.inf)


class Scale(StrEnum):
    """The items that a measure is about."""

    VOXEL = auto()
    LESION = auto()
    CASE = auto()


class Direction(StrEnum):
    """Which values are better: the higher, the lower, those nearer to `Measure.target`, or none."""

    HIGHER = auto()
    LOWER = auto()
    TARGET = auto()
    NONE = auto()


class Need(StrEnum):
    """What a run must have, beside a reference, for a measure to be reported.

    Attributes:
        MASKS: nothing more.
        PROBABILITIES: probability maps.
        MEMBERS: at least two members.
        MEMBERS_PER_FOLD: several members from one fold, such as snapshots.
        BOUNDS: the conformal bounds of a calibration.
        P_REAL: the lesion model of a calibration.
        EXPECTED_DICE: the case model of a calibration.
        RATERS: the masks of several raters.
    """

    MASKS = auto()
    PROBABILITIES = auto()
    MEMBERS = auto()
    MEMBERS_PER_FOLD = auto()
    BOUNDS = auto()
    P_REAL = auto()
    EXPECTED_DICE = auto()
    RATERS = auto()


class Summary(StrEnum):
    """How the cases' values of a score become the cohort's.

    Attributes:
        NONE: they do not. The measure is only a column, or is pooled over the cohort in some other way.
        MEAN: the mean over the cases where it is defined.
        DISTRIBUTION: that mean, and also NAME_median, NAME_sd, NAME_q1, NAME_q3 and NAME_cases.
        MEDIAN: the median.
        SHARE: the mean of values that are 0 or 1, and also NAME_cases.
    """

    NONE = auto()
    MEAN = auto()
    DISTRIBUTION = auto()
    MEDIAN = auto()
    SHARE = auto()


class Interval(StrEnum):
    """The method of a measure's 95% interval.

    Attributes:
        BOUNDED: Gaffke's, for a score with two limits. Its paired difference is `UNIMODAL`.
        UNIMODAL: by the inequality of Vysochanskij and Petunin.
        HEAVY_TAILED: by Chebyshev's inequality, for a measure that a few patients can dominate.
        NONE: there is none, since none was found to cover.
    """

    BOUNDED = auto()
    UNIMODAL = auto()
    HEAVY_TAILED = auto()
    NONE = auto()


@dataclass(frozen=True)
class Measure:
    """One number that a result or a report gives.

    Attributes:
        name: its name in the CSV files.
        title: its name on a page.
        definition: one plain sentence that says what it is.
        scale: the items that it is about.
        direction: which values are better.
        target: the best value, with `Direction.TARGET`.
        limits: the lowest and the highest value that is possible.
        needs: what a run must have for it.
        unit: "ml", "mm", "voxels" or none. A cohort gets the measures in ml and mm, or else those in voxels.
        style: how a page prints it: with two decimals, with three or more, in per cent, or as a whole number.
        summary: how a case score becomes the cohort's.
        interval: the method of its interval.
        uncertainty_sign: the scales at which it is tried as a predictor of errors. Each has the sign that makes it grow
            with the uncertainty.
        has_retention_curve: whether it gets one at those scales.
        scores_a_ranking: whether it says how well another measure ranks errors, as a retention area or an AUROC does.
        from_members: the function that computes it for a result's cases.csv.
        from_reference: the function that computes it for the report's cases.csv.
        from_geometry: the function that computes it for lesions.csv from the lesions' voxels.
        from_matches: the function that computes it for lesions.csv from the lesions' matches with the members.
        from_map: a kind of map, and the function that computes it for lesions.csv from that map.
        in_review: whether the review page and 3D Slicer list it with each finding, if it is a measure of lesions.
    """

    name: str
    title: str
    definition: str
    scale: Scale = Scale.CASE
    direction: Direction = Direction.NONE
    target: float = 0
    limits: tuple[float, float] = UNIT_RANGE
    needs: Need = Need.MASKS
    unit: Literal["", "ml", "mm", "voxels"] = ""
    style: Literal["number", "fine", "percent", "count"] = "fine"
    summary: Summary = Summary.NONE
    interval: Interval = Interval.BOUNDED
    uncertainty_sign: Mapping[Scale, int] = field(default_factory=dict, hash=False)
    has_retention_curve: bool = True
    scores_a_ranking: bool = False
    from_members: Callable[[MemberOverlaps], float] | None = None
    from_reference: Callable[[CaseComparison], float] | None = None
    from_geometry: Callable[[Components, Grid], np.ndarray] | None = None
    from_matches: Callable[[MemberMatches], np.ndarray] | None = None
    from_map: tuple[MapKind, Callable[[MapValues], np.ndarray]] | None = None
    in_review: bool = True

    def estimate(self, samples: np.ndarray, items: np.ndarray | None = None) -> ConservativeEstimate:
        """Give the measure its interval.

        Args:
            samples: (samples,) its value in each sample of a `Jackknife`.
            items: (samples,) for a share, the number of items. With these, 0% and 100% have an interval too.
        """
        value = float(samples[0])
        factor = {Interval.HEAVY_TAILED: CHEBYSHEV, Interval.NONE: math.nan}.get(self.interval, VYSOCHANSKIJ_PETUNIN)
        estimate = ConservativeEstimate(value, samples[1:], self.limits, factor=factor)
        if self.interval != Interval.BOUNDED or math.inf in self.limits:
            return estimate
        patients = estimate.n_informative if items is None else n_contributing(items)
        return BoundedEstimate(value, samples[1:], self.limits, factor=factor, patients=patients)
