"""The scores of one label in one case. Each is a function here and a row in `table.py`.

A score that needs no reference takes `MemberOverlaps`, and becomes a column of a result's cases.csv. A score against
the reference takes `CaseComparison`, and becomes a column of the report's cases.csv.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.metrics import agreement, raters
from nnunet_unc.metrics.surface import SurfaceScores, surface_scores


@dataclass(frozen=True)
class MemberOverlaps:
    """How the masks of at least two members overlap the ensemble's mask and each other.

    Attributes:
        mask_voxels: the size of the ensemble's mask.
        member_voxels: (members,) the size of each member's mask.
        shared_voxels: (members,) how many of those voxels are in the ensemble's mask.
        dice: (members, members) the Dice of every two members. Two empty masks have a Dice of 1.
        voxel_ml: the volume of a voxel, or NaN for an image without units.
    """

    mask_voxels: int
    member_voxels: np.ndarray
    shared_voxels: np.ndarray
    dice: np.ndarray
    voxel_ml: float


def volume_sd_ml(members: MemberOverlaps) -> float:
    """Return the standard deviation of the members' volumes, dividing by their number."""
    return float(members.member_voxels.std()) * members.voxel_ml


def psu(members: MemberOverlaps) -> float:
    """Return the patient structural uncertainty: 1 minus the mean IoU between the ensemble's mask and each member's."""
    union = members.mask_voxels + members.member_voxels - members.shared_voxels
    iou = np.divide(members.shared_voxels, union, out=np.ones(len(union)), where=union > 0)
    return 1 - float(iou.mean())


def pairwise_dice(members: MemberOverlaps) -> float:
    """Return the mean Dice between two different members."""
    return raters.mean_pairwise_dice(members.dice)


@dataclass(frozen=True, kw_only=True)
class CaseComparison:
    """A prediction beside its reference. Voxels that have the ignore label are in none of the masks.

    Attributes:
        predicted, reference: (z, y, x) booleans, within a box that holds all the masks.
        annotated_voxels: the number of voxels in the whole image that do not have the ignore label.
        grid: the geometry.
        tolerance_mm: the distance within which two surfaces agree.
        result: the case's row of its result's cases.csv, with any conformal bounds.
        reference_lesions: the number of lesions in the reference.
        generous: the generous mask within the same box, if the result has one.
    """

    predicted: np.ndarray
    reference: np.ndarray
    annotated_voxels: int
    grid: Grid
    tolerance_mm: float
    result: Mapping[str, float]
    reference_lesions: int
    generous: np.ndarray | None = None

    @cached_property
    def predicted_voxels(self) -> int:
        """The size of the predicted mask."""
        return int(np.count_nonzero(self.predicted))

    @cached_property
    def reference_voxels(self) -> int:
        """The size of the reference."""
        return int(np.count_nonzero(self.reference))

    @cached_property
    def shared_voxels(self) -> int:
        """The number of voxels in both."""
        return int(np.count_nonzero(self.predicted & self.reference))

    @cached_property
    def surfaces(self) -> SurfaceScores:
        """NSD and HD95. The spacing is rounded, or an oblique image's 1.00000004 mm would exceed a tolerance of 1."""
        return surface_scores(self.predicted, self.reference, self.grid.spacing.round(6), self.tolerance_mm)

    def volume_bounds(self) -> tuple[float, float]:
        """Return the conformal interval of the volume in voxels. An end that the result lacks is NaN."""
        unit, voxel = ("ml", self.grid.voxel_ml) if self.grid.physical else ("voxels", 1)
        low, high = (self.result.get(f"volume_{end}_{unit}", math.nan) / voxel for end in ("low", "high"))
        return low, high

    def lesion_bounds(self) -> tuple[float, float]:
        """Return the conformal interval of the number of lesions. An end that the result lacks is NaN."""
        return self.result.get("lesions_low", math.nan), self.result.get("lesions_high", math.nan)


def dice(case: CaseComparison) -> float:
    """Return the Dice, or NaN if both masks are empty."""
    return agreement.dice(case.predicted_voxels, case.reference_voxels, case.shared_voxels)


def normalised_dice(case: CaseComparison) -> float:
    """Return the Dice that the case would get at a standard lesion load."""
    return agreement.normalised_dice(
        case.predicted_voxels, case.reference_voxels, case.shared_voxels, case.annotated_voxels
    )


def volume_difference(case: CaseComparison) -> float:
    """Return the predicted volume minus the reference's, in voxels."""
    return case.predicted_voxels - case.reference_voxels


def absolute_volume_difference(case: CaseComparison) -> float:
    """Return the AVD in voxels."""
    return abs(volume_difference(case))


def hd95_mm(case: CaseComparison) -> float:
    """Return the HD95 of an image with units. It is infinite if exactly one mask is empty."""
    return case.surfaces.hd95_mm if case.grid.physical else math.nan


def hd95_voxels(case: CaseComparison) -> float:
    """Return the HD95 of an image without units."""
    return math.nan if case.grid.physical else case.surfaces.hd95_mm


def _covers(case: CaseComparison, low: float, high: float, truth: float) -> float:
    """Return 1 if the truth lies within the bounds, else 0. Without both bounds and a whole reference it is NaN."""
    if math.isnan(low) or math.isnan(high) or case.annotated_voxels < math.prod(case.grid.shape):
        return math.nan
    rounding = 1e-6 * truth
    return float(low - rounding <= truth <= high + rounding)


def volume_coverage(case: CaseComparison) -> float:
    """Return 1 if the reference's volume lies within the volume interval, and 0 if it does not."""
    return _covers(case, *case.volume_bounds(), case.reference_voxels)


def of_kind(score: Callable[[CaseComparison], float], case: CaseComparison, *, is_empty: bool) -> float:
    """Return a score of a case if its mask is of this kind, empty or not, and else NaN."""
    return score(case) if is_empty == (not case.predicted_voxels) else math.nan


def volume_interval_width(case: CaseComparison) -> float:
    """Return the width of the volume interval as a multiple of the predicted volume, or NaN if that is 0."""
    low, high = case.volume_bounds()
    return (high - low) / case.predicted_voxels if case.predicted_voxels else math.nan


def lesion_count_coverage(case: CaseComparison) -> float:
    """Return 1 if the reference's number of lesions lies within its interval, and 0 if it does not."""
    return _covers(case, *case.lesion_bounds(), case.reference_lesions)


def dice_low_coverage(case: CaseComparison) -> float:
    """Return 1 if the Dice reaches its lower bound, and 0 if it does not. Two empty masks have a Dice of 1."""
    return _covers(case, case.result.get("dice_low", math.nan), 1, np.nan_to_num(dice(case), nan=1))


def generous_recall(case: CaseComparison) -> float:
    """Return the share of the reference's voxels that lie in the generous mask."""
    if case.generous is None or not case.reference_voxels:
        return math.nan
    return np.count_nonzero(case.generous & case.reference) / case.reference_voxels


def generous_size(case: CaseComparison) -> float:
    """Return the volume of the generous mask as a multiple of the reference's."""
    if case.generous is None or not case.reference_voxels:
        return math.nan
    return np.count_nonzero(case.generous) / case.reference_voxels
