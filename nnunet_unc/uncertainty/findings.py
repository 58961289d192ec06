"""Lesion and case uncertainty from the members' masks (Molchanova et al. 2024), one member at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components, Overlaps
from nnunet_unc.lesions.runs import Runs
from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.case_scores import MemberOverlaps
from nnunet_unc.metrics.raters import dice_matrix, pack_mask
from nnunet_unc.metrics.table import MEASURES

LESION_COLUMNS = (
    *("voxels", "volume_ml", "x", "y", "z", "lsu", "votes"),
    *("mean_probability", "mean_variance", "mean_entropy", "mean_mutual_information", "volume_cv"),
)
Columns = dict[str, np.ndarray]
"""Columns of a table, by name."""
_FIRST_CASE_COLUMNS = ("volume_ml", "volume_sd_ml", "lesions", "psu", "pairwise_dice", "between_fold_share")
_MAX_HELD_RUNS = 2**23
"""The members' components are kept for the second pass over them if they have no more runs than this."""


class _LesionAgreement:
    """Running sums over the members of how well each one matches a set of lesions."""

    def __init__(self, lesions: Components) -> None:
        self._lesions = lesions
        self._members = 0
        self._iou, self._votes, self._volume, self._volume_squared = np.zeros((4, len(lesions)))

    def add(self, member: Components) -> Overlaps:
        """Match each lesion with its best component of one member, and return their overlaps."""
        overlaps = Overlaps.between(self._lesions, member)
        iou, volume = overlaps.best_match()
        self._members += 1
        self._iou += iou
        self._votes[iou > 0] += 1
        self._volume += volume
        self._volume_squared += volume**2
        return overlaps

    def lsu(self) -> np.ndarray:
        """Return the lesion structural uncertainty: 1 minus the mean over members of the best IoU."""
        return 1 - self._iou / self._members

    def volume_cv(self) -> np.ndarray:
        """Return the standard deviation of the matched components' volumes over their mean."""
        return ratio(np.sqrt((self._members * self._volume_squared - self._volume**2).clip(0)), self._volume)

    def table(self, grid: Grid) -> pd.DataFrame:
        """Return `LESION_COLUMNS`. Those that come from maps are left empty, and so is what one member cannot tell."""
        sizes = self._lesions.sizes
        columns = {name: np.full(len(sizes), np.nan) for name in LESION_COLUMNS}
        columns |= {"voxels": sizes, "volume_ml": sizes * grid.voxel_ml}
        columns |= zip("xyz", self._lesions.centroids(grid).T, strict=True)
        if self._members > 1:
            columns |= {"lsu": self.lsu(), "votes": self._votes.astype(int), "volume_cv": self.volume_cv()}
        return pd.DataFrame(columns, pd.RangeIndex(1, len(sizes) + 1))


@dataclass(frozen=True)
class Findings:
    """The lesions or the candidates of one label in one case.

    Attributes:
        components: their voxels.
        table: their `LESION_COLUMNS`, indexed by their numbers.
    """

    components: Components
    table: pd.DataFrame

    def means(self, values: np.ndarray | BoxedMap) -> np.ndarray:
        """Average a map (z, y, x) over each component. Returns (components,)."""
        boxed = values if isinstance(values, BoxedMap) else BoxedMap.whole(values)
        return self.components.sum_runs(boxed.sum_runs(self.components.runs)) / self.components.sizes

    def map_measures(self, kind: str, values: np.ndarray | BoxedMap) -> Columns:
        """Compute the columns of `table` that come from a kind of map (z, y, x), such as "entropy"."""
        return {f"mean_{kind}": self.means(values)}


@dataclass(frozen=True)
class Assessment:
    """What the members say about one label in one case.

    Attributes:
        lesions: the connected parts of the mask.
        candidates: the connected parts of the union of those members' components that the mask does not touch.
        case: the case's row of cases.csv.
        member_dice: (members, members) the Dice between every two members, if that was just computed.
    """

    lesions: Findings
    candidates: Findings
    case: dict[str, float]
    member_dice: np.ndarray | None = None

    @property
    def mean_entropy(self) -> float:
        """The mean entropy over the mask's voxels, or NaN if the mask is empty."""
        table = self.lesions.table
        if not len(table):
            return math.nan
        return float(np.average(table["mean_entropy"].to_numpy(), weights=table["voxels"].to_numpy()))

    def map_measures(self, kind: str, values: np.ndarray | BoxedMap) -> tuple[Columns, Columns]:
        """Compute the lesions' and the candidates' columns that come from a kind of map (z, y, x)."""
        return self.lesions.map_measures(kind, values), self.candidates.map_measures(kind, values)

    def add_columns(self, of_lesions: Columns, of_candidates: Columns) -> None:
        """Fill what `map_measures` gave into the tables."""
        for findings, columns in ((self.lesions, of_lesions), (self.candidates, of_candidates)):
            for name, values in columns.items():
                findings.table[name] = values

    def measure(self, kind: str, values: np.ndarray | BoxedMap) -> None:
        """Fill in the columns that come from a kind of map (z, y, x)."""
        self.add_columns(*self.map_measures(kind, values))


def assess(
    lesions: Components, members: Callable[[], Iterable[Components]], grid: Grid, connectivity: int
) -> Assessment:
    """Measure how well the members agree with the ensemble's lesions and with each other.

    Args:
        lesions: the components of the ensemble's mask.
        members: gives each member's components. It may be called twice, since candidates are known only after one pass.
        grid: the geometry, for volumes and positions.
        connectivity: the neighbours that join a candidate's voxels: 6, 18 or 26.
    """
    lesion_agreement = _LesionAgreement(lesions)
    in_any = unmatched = Runs.empty()
    member_voxels = []
    shared_voxels = []
    held = []
    total_runs = 0
    for member in members():
        overlaps = lesion_agreement.add(member)
        member_voxels.append(member.runs.voxels)
        shared_voxels.append(overlaps.shared.sum())
        in_any |= member.runs
        is_unmatched = overlaps.sum_per_reference(overlaps.shared) == 0
        if is_unmatched.any():
            unmatched |= member.select(is_unmatched).runs
        total_runs += len(member.runs)
        if total_runs <= _MAX_HELD_RUNS:
            held.append(member)

    candidates = Components.find(unmatched, lesions.shape, connectivity)
    candidate_agreement = _LesionAgreement(candidates)
    member_overlaps = None
    if len(member_voxels) > 1:
        packed_masks = []
        members_again = held if total_runs <= _MAX_HELD_RUNS else members()
        for member in members_again:
            candidate_agreement.add(member)
            packed_masks.append(pack_mask(member.runs, in_any))
        member_overlaps = MemberOverlaps(
            mask_voxels=lesions.runs.voxels,
            member_voxels=np.array(member_voxels),
            shared_voxels=np.array(shared_voxels),
            dice=dice_matrix(packed_masks),
            voxel_ml=grid.voxel_ml,
        )
    return Assessment(
        Findings(lesions, lesion_agreement.table(grid)),
        Findings(candidates, candidate_agreement.table(grid)),
        _case_row(lesions, member_overlaps, grid),
        member_overlaps.dice if member_overlaps else None,
    )


def _case_row(lesions: Components, members: MemberOverlaps | None, grid: Grid) -> dict[str, float]:
    """Compute the case's row of cases.csv. With one member, the scores that compare members are NaN."""
    row = dict.fromkeys(_FIRST_CASE_COLUMNS, math.nan)
    row |= {"volume_ml": lesions.runs.voxels * grid.voxel_ml, "lesions": len(lesions)}
    for measure in MEASURES.values():
        if measure.from_members:
            row[measure.name] = measure.from_members(members) if members else math.nan
    return row
