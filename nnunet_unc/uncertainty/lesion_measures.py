"""Lesion and case uncertainty from the members' masks (Molchanova et al. 2024), one member at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.io.grid import Grid
from nnunet_unc.lesions.components import Components, Overlaps

LESION_COLUMNS = (
    *("voxels", "volume_ml", "x", "y", "z", "lsu", "votes"),
    *("mean_probability", "mean_variance", "mean_entropy", "mean_mutual_information", "volume_cv"),
)
CASE_COLUMNS = ("volume_ml", "volume_sd_ml", "lesions", "psu", "pairwise_dice", "between_fold_share")


class _Agreement:
    """Sums over members of how well each matches a set of lesions."""

    def __init__(self, lesions: Components) -> None:
        self._lesions, self._members = lesions, 0
        self._iou, self._votes, self._volume, self._volume_squared = np.zeros((4, len(lesions)))

    def add(self, member: Components) -> Overlaps:
        overlaps = Overlaps.between(self._lesions, member)
        iou, volume = overlaps.best_match()
        self._members += 1
        self._iou += iou
        self._votes += iou > 0
        self._volume += volume
        self._volume_squared += volume**2
        return overlaps

    def table(self, grid: Grid) -> pd.DataFrame:
        """The columns that come from maps are left empty, and so is all that one member cannot tell."""
        table = pd.DataFrame(np.nan, pd.RangeIndex(1, len(self._lesions) + 1), list(LESION_COLUMNS))
        table["voxels"] = self._lesions.sizes
        table["volume_ml"] = self._lesions.sizes * grid.voxel_ml
        table[["x", "y", "z"]] = self._lesions.centroids(grid)
        if self._members > 1:
            spread = np.sqrt((self._members * self._volume_squared - self._volume**2).clip(0))
            table["lsu"] = 1 - self._iou / self._members
            table["votes"] = self._votes.astype(int)
            table["volume_cv"] = spread / np.where(self._volume > 0, self._volume, np.nan)
        return table


@dataclass(frozen=True)
class Findings:
    """Components, and a table of `LESION_COLUMNS` whose index is their number."""

    components: Components
    table: pd.DataFrame

    def means(self, values: np.ndarray) -> np.ndarray:
        """The mean of a map over each component."""
        return self.components.means(values.ravel()[self.components.indices])


@dataclass(frozen=True)
class Assessment:
    """One label in one case."""

    lesions: Findings
    candidates: Findings
    """Where members have components that the mask does not touch: the connected parts of those components' union."""
    case: dict[str, float]

    @property
    def mean_entropy(self) -> float:
        """Over the mask's voxels."""
        table = self.lesions.table
        return float(np.average(table["mean_entropy"], weights=table["voxels"])) if len(table) else math.nan

    def measure(self, kind: str, values: np.ndarray) -> None:
        """Fill in the column that averages a map. One thread at a time may do so."""
        for findings in (self.lesions, self.candidates):
            findings.table[f"mean_{kind}"] = findings.means(values)


def assess(
    lesions: Components, members: Callable[[], Iterable[Components]], grid: Grid, connectivity: int
) -> Assessment:
    """`members` gives the members' components, and is called twice: candidates are known only after the first pass."""
    agreement = _Agreement(lesions)
    in_any, unmatched = np.zeros((2, math.prod(lesions.shape)), bool)
    volumes, ious = [], []
    for member in members():
        overlaps = agreement.add(member)
        shared = int(overlaps.shared.sum())
        union = len(lesions.indices) + len(member.indices) - shared
        ious.append(shared / union if union else 1)
        volumes.append(len(member.indices))
        in_any[member.indices] = True
        unmatched[member.select(overlaps.sum_per_reference(overlaps.shared) == 0).indices] = True

    candidates = Components.find(np.flatnonzero(unmatched), lesions.shape, connectivity)
    support = _Agreement(candidates)
    case = dict.fromkeys(CASE_COLUMNS, math.nan) | {
        "volume_ml": len(lesions.indices) * grid.voxel_ml,
        "lesions": len(lesions),
    }
    if len(volumes) > 1:
        voxels, masks = np.flatnonzero(in_any), []
        for member in members():
            support.add(member)
            bits = np.zeros(-(-len(voxels) // 64) * 64, bool)
            bits[np.searchsorted(voxels, member.indices)] = True
            masks.append(np.packbits(bits).view(np.uint64))
        case["volume_sd_ml"] = float(np.std(volumes)) * grid.voxel_ml
        case["psu"] = 1 - float(np.mean(ious))
        case["pairwise_dice"] = _pairwise_dice(np.array(masks), np.array(volumes))
    return Assessment(Findings(lesions, agreement.table(grid)), Findings(candidates, support.table(grid)), case)


def _pairwise_dice(masks: np.ndarray, volumes: np.ndarray) -> float:
    """The mean over pairs of members, whose masks are rows of bits. Two empty masks agree."""
    dice = []
    for first in range(len(masks) - 1):
        shared = np.bitwise_count(masks[first] & masks[first + 1 :]).sum(axis=1)
        total = volumes[first] + volumes[first + 1 :]
        dice.append(np.where(total > 0, 2 * shared / total.clip(1), 1))
    return float(np.concatenate(dice).mean())
