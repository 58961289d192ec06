"""One case's maps, whether just predicted, stored or recalibrated, and the mask and the lesions that they give."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from scipy.special import expit

from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import binarize_slabs, lesions_of, to_label_map
from nnunet_unc.uncertainty.lesion_measures import Assessment, assess
from nnunet_unc.uncertainty.prediction import MEAN_LOGIT
from nnunet_unc.uncertainty.sparse_members import MemberReader
from nnunet_unc.uncertainty.storage import Workspace

INTERVAL_COLUMNS = (
    *("volume_low_ml", "volume_high_ml", "volume_low_voxels", "volume_high_voxels"),
    *("lesions_low", "lesions_high"),
)
"""The columns of cases.csv that hold only for the mask that a calibration was fitted to make."""
DICE_COLUMNS = ("expected_dice", "dice_low")
"""The columns of cases.csv that a calibration's model of Dice gives."""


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

    def raw_probability(self, label: str) -> np.ndarray:
        """Return a label's probability (z, y, x) as it was before any calibration."""

    def stored_at(self, kind: str, label: str) -> Path | None:
        """Return the file that holds that map as it is, if there is one."""

    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]:
        """Apply each label's threshold, or the argmax. Returns each label's voxels as ascending flat indices."""

    def sparse_members(self) -> MemberReader:
        """Open the members' sparse probabilities."""

    def save_members(self, path: Path) -> None:
        """Write the members' sparse probabilities to a file."""

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        """Return, for each label, the columns of cases.csv that `assess_label` does not give for this label map."""


class MeanLogitProbability:
    """A function from a label to the probability (z, y, x) that the mean of a case's members' logits gives.

    Averaging probabilities softens them, and averaging logits does not. So this is the probability that is on the scale
    of a single fold. A case without a map of mean logits has one member, or has averaged its logits already.
    """

    def __init__(self, maps: CaseMaps) -> None:
        self._maps = maps
        self._log_total: np.ndarray | None = None
        self._summing = threading.Lock()

    def __call__(self, label: str) -> np.ndarray:
        if not self._maps.has(MEAN_LOGIT, label):
            return self._maps.raw_probability(label)
        if not self._maps.labels.several_classes:
            return expit(self._maps.map(MEAN_LOGIT, label))
        with self._summing:
            if self._log_total is None:  # the softmax's denominator, in which the background has a logit of 0
                self._log_total = np.zeros((), np.float32)
                for name in self._maps.labels.names:
                    self._log_total = np.logaddexp(self._log_total, self._maps.map(MEAN_LOGIT, name))
        return np.exp(self._maps.map(MEAN_LOGIT, label) - self._log_total)


def binarize_maps(maps: CaseMaps, grid: Grid, thresholds: Sequence[float]) -> list[np.ndarray]:
    """Do `CaseMaps.binarize` for a case that gives its probabilities only as whole maps."""
    return _binarize((maps.map("probability", label) for label in maps.labels.names), maps.labels, grid, thresholds)


def _binarize(
    probabilities: Iterable[np.ndarray], labels: LabelScheme, grid: Grid, thresholds: Sequence[float]
) -> list[np.ndarray]:
    return binarize_slabs(Workspace().regroup(probabilities, (len(labels.names), *grid.shape)), labels, thresholds)


def make_mask(maps: CaseMaps, grid: Grid, thresholds: Thresholds) -> np.ndarray:
    """Make a case's label map (z, y, x) from its probabilities."""
    if thresholds.on_raw:
        voxels = _binarize(map(maps.raw_probability, maps.labels.names), maps.labels, grid, thresholds.mask)
    else:
        voxels = maps.binarize(thresholds.mask)
    return to_label_map(voxels, grid.shape, maps.labels, thresholds.options)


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
