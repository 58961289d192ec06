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
from nnunet_unc.metrics import lesion_scores
from nnunet_unc.metrics.case_scores import MemberOverlaps
from nnunet_unc.metrics.lesion_scores import MapValues, MemberMatches
from nnunet_unc.metrics.raters import dice_matrix, pack_mask
from nnunet_unc.metrics.table import MEASURES, lesion_measures

Columns = dict[str, np.ndarray]
"""Columns of a table, by name."""
_FIRST_LESION_COLUMNS = (
    *("voxels", "volume_ml", "x", "y", "z", "lsu", "votes"),
    *("mean_probability", "mean_variance", "mean_entropy", "mean_mutual_information", "volume_cv"),
)
"""The order in which lesions.csv begins. Any other measure follows these, and need not be named here."""
_FIRST_CASE_COLUMNS = ("volume_ml", "volume_sd_ml", "lesions", "psu", "pairwise_dice", "between_fold_share")
_MAX_HELD_RUNS = 2**23
"""The members' components are kept for the second pass over them if they have no more runs than this."""


@dataclass(frozen=True)
class Findings:
    """The lesions or the candidates of one label in one case.

    Attributes:
        components: their voxels.
        table: their columns of lesions.csv, indexed by their numbers.
    """

    components: Components
    table: pd.DataFrame

    def means(self, values: np.ndarray | BoxedMap) -> np.ndarray:
        """Average a map (z, y, x) over each component. Returns (components,)."""
        return lesion_scores.mean(self._values_within(values))

    def map_measures(self, kind: str, values: np.ndarray | BoxedMap) -> Columns:
        """Compute the columns of `table` that come from a kind of map (z, y, x), such as "entropy"."""
        return map_columns(kind, self._values_within(values))

    def _values_within(self, values: np.ndarray | BoxedMap) -> MapValues:
        return MapValues(self.components, values if isinstance(values, BoxedMap) else BoxedMap.whole(values))


def map_columns(kind: str, values: MapValues) -> Columns:
    """Compute the columns of lesions.csv that come from a kind of map, such as "entropy"."""
    columns = {}
    for measure in lesion_measures():
        if measure.from_map:
            needed_kind, function = measure.from_map
            if needed_kind == kind:
                columns[measure.name] = function(values)
    return columns


@dataclass(frozen=True)
class Assessment:
    """What the members say about one label in one case.

    Attributes:
        lesions: the connected parts of the mask.
        candidates: the connected parts of the union of those components that the mask does not touch, of the members,
            of a calibrated probability, and of the mask before any lesions were dropped.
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
    lesions: Components,
    members: Callable[[], Iterable[Components]],
    grid: Grid,
    connectivity: int,
    probable: Components | None = None,
    predicted: Components | None = None,
) -> Assessment:
    """Measure how well the members agree with the ensemble's lesions and with each other.

    Args:
        lesions: the components of the ensemble's mask.
        members: gives each member's components. It may be called twice, since candidates are known only after one pass.
        grid: the geometry, for volumes and positions.
        connectivity: the neighbours that join a candidate's voxels: 6, 18 or 26.
        probable: the components of a calibrated probability. Those that the mask lacks are candidates, even if no
            member finds them.
        predicted: the lesions before any were dropped. Each that the mask lacks is a candidate with its own voxels.
    """
    lesion_matches = []
    in_any = Runs.empty()
    unmatched = Runs.empty() if probable is None else _untouched(probable, Overlaps.between(lesions, probable))
    member_voxels = []
    shared_voxels = []
    held = []
    total_runs = 0
    for member in members():
        overlaps = Overlaps.between(lesions, member)
        lesion_matches.append(overlaps.best_match())
        member_voxels.append(member.runs.voxels)
        shared_voxels.append(overlaps.shared.sum())
        in_any |= member.runs
        if untouched := _untouched(member, overlaps):
            unmatched |= untouched
        total_runs += len(member.runs)
        if total_runs <= _MAX_HELD_RUNS:
            held.append(member)

    candidates = Components.find(unmatched, lesions.shape, connectivity)
    if predicted is not None:
        dropped = _untouched(predicted, Overlaps.between(lesions, predicted))
        others = _untouched(candidates, Overlaps.between(predicted, candidates))
        candidates = Components.find(dropped | others, lesions.shape, connectivity)
    candidate_matches = []
    member_overlaps = None
    if len(member_voxels) > 1:
        packed_masks = []
        members_again = held if total_runs <= _MAX_HELD_RUNS else members()
        for member in members_again:
            candidate_matches.append(Overlaps.between(candidates, member).best_match())
            packed_masks.append(pack_mask(member.runs, in_any))
        member_overlaps = MemberOverlaps(
            mask_voxels=lesions.runs.voxels,
            member_voxels=np.array(member_voxels),
            shared_voxels=np.array(shared_voxels),
            dice=dice_matrix(packed_masks),
            voxel_ml=grid.voxel_ml,
        )
    return Assessment(
        Findings(lesions, _lesion_table(lesions, lesion_matches, grid)),
        Findings(candidates, _lesion_table(candidates, candidate_matches, grid)),
        _case_row(lesions, member_overlaps, grid),
        member_overlaps.dice if member_overlaps else None,
    )


def _untouched(components: Components, overlaps: Overlaps) -> Runs:
    """Return the voxels of the components that no lesion overlaps. `overlaps` is between the lesions and them."""
    is_untouched = overlaps.sum_per_reference(overlaps.shared) == 0
    return components.select(is_untouched).runs if is_untouched.any() else Runs.empty()


def _lesion_table(lesions: Components, best_matches: list[tuple[np.ndarray, np.ndarray]], grid: Grid) -> pd.DataFrame:
    """Compute the rows of lesions.csv. Columns that come from maps are NaN, and so is what one member cannot tell.

    Args:
        best_matches: the lesions' `Overlaps.best_match` with each member.
    """
    matches = None
    if len(best_matches) > 1:
        iou, matched_voxels = zip(*best_matches, strict=True)
        matches = MemberMatches(lesions, np.array(iou), np.array(matched_voxels))
    measures = lesion_measures()
    names = [*_FIRST_LESION_COLUMNS, *(measure.name for measure in measures)]
    columns = dict.fromkeys(names, np.full(len(lesions), np.nan))
    columns["volume_ml"] = lesions.sizes * grid.voxel_ml
    columns |= zip("xyz", lesions.centroids(grid).T, strict=True)
    for measure in measures:
        if measure.from_geometry:
            columns[measure.name] = measure.from_geometry(lesions, grid)
        elif measure.from_matches and matches:
            columns[measure.name] = measure.from_matches(matches)
    return pd.DataFrame(columns, pd.RangeIndex(1, len(lesions) + 1), copy=True)


def _case_row(lesions: Components, members: MemberOverlaps | None, grid: Grid) -> dict[str, float]:
    """Compute the case's row of cases.csv. With one member, the scores that compare members are NaN."""
    row = dict.fromkeys(_FIRST_CASE_COLUMNS, math.nan)
    row |= {"volume_ml": lesions.runs.voxels * grid.voxel_ml, "lesions": len(lesions)}
    for measure in MEASURES.values():
        if measure.from_members:
            row[measure.name] = measure.from_members(members) if members else math.nan
    return row
