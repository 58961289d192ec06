"""The measures of a lesion. Each is a function here and a row in `table.py`, and becomes a column of lesions.csv.

A function measures all lesions of one label in one case at once, of which there may be none, and returns (lesions,).
Candidates are measured in the same way.

    it reads                    it takes                 its row has
    the lesions' geometry       `Components`, `Grid`     from_geometry=function
    their matches with members  `MemberMatches`          from_matches=function
    a kind of map               `MapValues`              from_map=(kind, function)
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.additive import ratio

MapKind = Literal["probability", "variance", "entropy", "mutual_information"]


def voxels(lesions: Components, grid: Grid) -> np.ndarray:
    """Return the number of voxels in each lesion."""
    return lesions.sizes


@dataclass(frozen=True)
class MemberMatches:
    """Each lesion's best match among the components of each of at least two members.

    Attributes:
        lesions: the lesions.
        iou: (members, lesions) the highest IoU of the lesion with a component of the member, or 0 without overlap.
        matched_voxels: (members, lesions) the size of that component, or 0 without overlap.
    """

    lesions: Components
    iou: np.ndarray
    matched_voxels: np.ndarray


def lsu(matches: MemberMatches) -> np.ndarray:
    """Return the lesion structural uncertainty: 1 minus the mean over members of the best IoU."""
    # NumPy's own sum would round a case's only lesion otherwise than one of several.
    total_iou = sum(matches.iou, start=np.zeros(len(matches.lesions)))
    return 1 - total_iou / len(matches.iou)


def votes(matches: MemberMatches) -> np.ndarray:
    """Return the number of members that overlap each lesion."""
    return np.count_nonzero(matches.iou, axis=0)


def volume_cv(matches: MemberMatches) -> np.ndarray:
    """Return the standard deviation of the matched components' volumes over their mean."""
    volumes = matches.matched_voxels
    total = volumes.sum(axis=0)
    total_of_squares = np.square(volumes).sum(axis=0)
    return ratio(np.sqrt((len(volumes) * total_of_squares - total**2).clip(0)), total)


@dataclass(frozen=True)
class MapValues:
    """What one map holds within the lesions.

    Attributes:
        lesions: the lesions.
        source: the map, or only its values (voxels,) at `lesions.indices`.
    """

    lesions: Components
    source: BoxedMap | np.ndarray

    @cached_property
    def at_voxels(self) -> np.ndarray:
        """The value (voxels,) of each voxel of the lesions. `lesions.numbers` says which lesion that belongs to."""
        return self.source.at(self.lesions.indices) if isinstance(self.source, BoxedMap) else self.source


def mean(values: MapValues) -> np.ndarray:
    """Return the mean of the map over each lesion."""
    lesions = values.lesions
    if isinstance(values.source, BoxedMap):  # summing by runs spares an organ the list of its voxels
        return lesions.sum_runs(values.source.sum_runs(lesions.runs)) / lesions.sizes
    return lesions.means(values.at_voxels)
