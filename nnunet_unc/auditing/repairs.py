"""For each kind of error, the repair of a reference that fits the prediction best. No repair is ever applied."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from nnunet_unc.auditing.soft_dice import SoftDice, cut
from nnunet_unc.io.images.grid import Box, Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components

MAX_SHIFT = 10
"""The longest shift that is tried along an axis, in voxels of the finest axis."""
MAX_GAP = 3
"""The most consecutive slices that can count as left out."""
_ISOTROPIC = 1.2
_AXES = "zyx"


class Finding(StrEnum):
    """The kinds of error that are named, as the column `finding` spells them."""

    MISSING_LESION = "missing_lesion"
    SPURIOUS_LESION = "spurious_lesion"
    MISSING_SLICE = "missing_slice"
    SHIFTED = "shifted"
    FLIPPED = "flipped"
    SWAPPED_LABELS = "swapped_labels"
    OTHER_CASE = "other_case"


@dataclass(frozen=True)
class Repair:
    """A change to one label of a reference.

    Attributes:
        finding: the error that it would undo.
        soft_dice: that of the label afterwards.
        action: the change in words, as the subject of a sentence.
        box: where the change is, or None if it concerns the whole label.
    """

    finding: Finding
    soft_dice: float
    action: str
    box: Box | None = None


@dataclass(frozen=True)
class Moves:
    """The shift and the flip that fit a case best. They come from its file, and so move all of its labels alike.

    Attributes:
        steps: the shift in voxels (z, y, x).
        axis: the axis of the flip.
    """

    steps: tuple[int, ...]
    axis: int

    @classmethod
    def find(cls, labels: Iterable[SoftDice], grid: Grid) -> "Moves":
        """Choose the two with the highest sum of the labels' soft Dice."""
        reach = _shift_reach(grid)
        by_shift = np.zeros([2 * steps + 1 for steps in reach])
        by_flip = np.zeros(3)
        for dice in labels:
            by_shift += dice.by_shift(reach)
            by_flip += [dice.flipped(axis) for axis in range(3)]
        best = np.argwhere(by_shift == by_shift.max()) - reach
        shortest = best[np.abs(best).sum(axis=1).argmin()]
        return cls(tuple(shortest.tolist()), int(by_flip.argmax()))

    def repairs(self, dice: SoftDice) -> list[Repair]:
        """Score both for one label."""
        steps = ", ".join(map(str, self.steps[::-1]))
        return [
            Repair(Finding.SHIFTED, dice.shifted(self.steps), f"Shifting it by ({steps}) voxels along (x, y, z)"),
            Repair(Finding.FLIPPED, dice.flipped(self.axis), f"Flipping it along {_AXES[self.axis]}"),
        ]


def _shift_reach(grid: Grid) -> list[int]:
    """Return the longest shift to try along each axis, in its own voxels."""
    shape = np.array(grid.shape)
    finest = grid.spacing[shape > 1].min(initial=math.inf)
    reach = np.ceil((MAX_SHIFT * finest / grid.spacing).round(3))
    return np.minimum(reach, shape - 1).astype(int).tolist()


def swaps(
    dice: SoftDice, reference: np.ndarray, labels: LabelScheme, label: str, sizes: np.ndarray
) -> Iterator[Repair]:
    """Yield each exchange of one of a label's values with another value that the label's probability lies on.

    Args:
        reference: the label map (z, y, x).
        sizes: the number of its voxels that have each value.
    """
    support = dice.probability.values > 0
    overlaps = np.bincount(reference[dice.probability.box][support], dice.probability.values[support], len(sizes))
    own = labels.values[labels.index(label)]
    others = [value for value in np.flatnonzero(overlaps).tolist() if value not in (0, *own)]
    for ours, theirs in itertools.product(own, others):
        overlap = dice.overlap - overlaps[ours] + overlaps[theirs]
        voxels = dice.voxels - sizes[ours] + sizes[theirs]
        action = f"Swapping the values {min(ours, theirs)} and {max(ours, theirs)}"
        yield Repair(Finding.SWAPPED_LABELS, float(dice.of(overlap, voxels)), action)


def lesion_repair(dice: SoftDice, lesions: Components, finding: Finding) -> Repair:
    """Return the best addition (`MISSING_LESION`) or removal (`SPURIOUS_LESION`) of one of some lesions."""
    sign = 1 if finding == Finding.MISSING_LESION else -1
    overlaps = dice.overlap + sign * lesions.sum_runs(dice.probability.sum_runs(lesions.runs))
    voxels = dice.voxels + sign * lesions.sizes
    repaired = np.array([dice.of(*sums) for sums in zip(overlaps.clip(0).tolist(), voxels.tolist(), strict=True)])
    best = np.lexsort((lesions.sizes, repaired))[-1]
    box = BoxedMap.of_components(lesions.select(np.arange(len(lesions)) == best)).box
    change = "Adding a predicted lesion" if sign > 0 else "Removing an unpredicted lesion"
    return Repair(finding, float(repaired[best]), f"{change} of size {lesions.sizes[best]}", box)


def gaps(dice: SoftDice, grid: Grid) -> Iterator[tuple[float, Repair]]:
    """Yield each run of at most `MAX_GAP` slices that lack a label, between two slices that have it.

    Slices lie across the coarsest axis, or across any if the voxels are about cubic. A 2D image has none.

    Yields:
        The gap's mean probability where either of those two slices has the label, and the repair that labels the
        voxels there whose probability is above 0.5.
    """
    drawn = dice.drawn
    if 1 in grid.shape:
        return
    for axis in np.flatnonzero(_ISOTROPIC * grid.spacing >= grid.spacing.max()).tolist():
        labelled = np.flatnonzero(np.moveaxis(drawn.values, axis, 0).any(axis=(1, 2))).tolist()
        for before, after in itertools.pairwise(labelled):
            if not 1 < after - before <= MAX_GAP + 1:
                continue
            start = drawn.box[axis].start + before + 1
            stop = drawn.box[axis].start + after
            box = (*drawn.box[:axis], slice(start, stop), *drawn.box[axis + 1 :])
            footprint = drawn.values.take([before, after], axis).any(axis=axis)
            probability = np.moveaxis(cut(dice.probability, box), axis, 0)[:, footprint].astype(np.float64)
            filled = probability[probability > 0.5]
            soft_dice = dice.of(dice.overlap + float(filled.sum()), dice.voxels + len(filled))
            slices = f"slice {stop}" if start + 1 == stop else f"slices {start + 1} to {stop}"
            action = f"Filling {slices} along {_AXES[axis]}"
            yield float(probability.mean()), Repair(Finding.MISSING_SLICE, soft_dice, action, box)
