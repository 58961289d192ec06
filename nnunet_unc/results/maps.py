"""What is asked of one case's maps, whether just predicted, stored or recalibrated, and the way to its lesions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import binarize_slabs, lesions_of
from nnunet_unc.uncertainty.lesion_measures import Assessment, assess
from nnunet_unc.uncertainty.sparse_members import MemberReader
from nnunet_unc.uncertainty.storage import Workspace


class CaseMaps(Protocol):
    """The maps and the members of one case. `Prediction`, `CaseResult` and `Recalibrated` all offer this."""

    labels: LabelScheme

    @property
    def members(self) -> int:
        """The number of members."""

    def has(self, kind: str, label: str) -> bool:
        """Say whether there is a map of a kind, such as "variance", for a label."""

    def map(self, kind: str, label: str) -> np.ndarray:
        """Return that map, with shape (z, y, x)."""

    def stored_at(self, kind: str, label: str) -> Path | None:
        """Return the file that holds that map as it is, if there is one."""

    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]:
        """Apply each label's threshold, or the argmax. Returns each label's voxels as ascending flat indices."""

    def sparse_members(self) -> MemberReader:
        """Open the members' sparse probabilities."""

    def save_members(self, path: Path) -> None:
        """Write the members' sparse probabilities to a file."""

    def case_scores(self) -> dict[str, dict[str, float]]:
        """Return, for each label, the columns of cases.csv that do not depend on the mask."""


def binarize_maps(maps: CaseMaps, grid: Grid, thresholds: Sequence[float]) -> list[np.ndarray]:
    """Do `CaseMaps.binarize` for a case that gives its probabilities only as whole maps."""
    probabilities = (maps.map("probability", label) for label in maps.labels.names)
    slabs = Workspace().regroup(probabilities, (len(maps.labels.names), *grid.shape))
    return binarize_slabs(slabs, maps.labels, thresholds)


def assess_label(maps: CaseMaps, mask: np.ndarray, label: str, grid: Grid, thresholds: Thresholds) -> Assessment:
    """Measure the lesions of one label in the label map `mask` (z, y, x) against the members' own lesions."""
    options = thresholds.options

    def member_lesions() -> Iterator[Components]:
        if maps.members < 2:
            return
        with maps.sparse_members() as stored:
            for member in range(maps.members):
                yield lesions_of(stored.binarize(member, thresholds.members), label, grid.shape, maps.labels, options)

    lesions = Components.of_mask(maps.labels.mask(mask, label), options.connectivity)
    return assess(lesions, member_lesions, grid, options.connectivity)
