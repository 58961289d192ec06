"""One case's maps, whether just predicted, stored or recalibrated, and the mask and the lesions that they give."""

import threading
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from scipy.special import expit

from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.lesions.masks import lesions_of, to_label_map
from nnunet_unc.results.layout import RAW_PROBABILITY
from nnunet_unc.uncertainty.findings import Assessment, assess
from nnunet_unc.uncertainty.prediction import MEAN_LOGIT
from nnunet_unc.uncertainty.sparse_members import MemberReader

INTERVAL_COLUMNS = (
    *("volume_low_ml", "volume_high_ml", "volume_low_voxels", "volume_high_voxels"),
    *("lesions_low", "lesions_high"),
)
"""The columns of cases.csv that hold only for the mask that a calibration was fitted to make."""
DICE_COLUMNS = ("expected_dice", "dice_low")
"""The columns of cases.csv that a calibration's model of Dice gives."""


class MapSource(Protocol):
    """The maps and the members of one case, as a `Prediction` or a `CaseResult` offers them."""

    labels: LabelScheme

    @property
    def members(self) -> int:
        """The number of members."""

    def has(self, kind: str, label: str) -> bool:
        """Say whether there is a map of a kind, such as "variance", for a label."""

    def boxed_map(self, kind: str, label: str) -> BoxedMap:
        """Return that map."""

    def sparse_members(self) -> MemberReader:
        """Open the members' sparse probabilities."""

    def save_members(self, path: Path) -> None:
        """Write the members' sparse probabilities to a file."""

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        """Return, for each label, the columns of cases.csv that `assess_labels` does not give for this label map."""


class CaseMaps(MapSource, Protocol):
    """A case's maps as a result holds them. `RoundedMaps`, `CaseResult` and `Recalibrated` all offer this.

    `boxed_map` always gives the kind `RAW_PROBABILITY`. `has` says whether that is another map than the probability.
    """

    def stored_at(self, kind: str, label: str) -> Path | None:
        """Return the file that holds a map as it is, if there is one."""

    def most_probable_class(self) -> np.ndarray:
        """Return the label map (z, y, x) of several exclusive classes, from their raw probabilities."""


class MeanLogitProbability:
    """A function from a label to the probability that the mean of a case's members' logits gives.

    Averaging probabilities softens them, and averaging logits does not. So this is the probability that is on the scale
    of a single fold. A case without a map of mean logits has one checkpoint, or has averaged its logits already.
    """

    def __init__(self, maps: CaseMaps) -> None:
        self._maps = maps
        self._log_total: np.ndarray | None = None
        self._summing = threading.Lock()

    def __call__(self, label: str) -> BoxedMap:
        if not self._maps.has(MEAN_LOGIT, label):
            return self._maps.boxed_map(RAW_PROBABILITY, label)
        logits = self._maps.boxed_map(MEAN_LOGIT, label)
        if not self._maps.labels.several_classes:
            return BoxedMap(logits.shape, logits.box, expit(logits.values))
        with self._summing:
            if self._log_total is None:  # the softmax's denominator, in which the background has a logit of 0
                log_total = np.zeros(logits.shape, np.float32)
                for name in self._maps.labels.names:
                    other = self._maps.boxed_map(MEAN_LOGIT, name)
                    np.logaddexp(log_total[other.box], other.values, out=log_total[other.box])
                self._log_total = log_total
        return BoxedMap(logits.shape, logits.box, np.exp(logits.values - self._log_total[logits.box]))


def most_probable_class(probabilities: Iterable[BoxedMap], labels: LabelScheme, shape: tuple[int, ...]) -> np.ndarray:
    """Return the argmax (z, y, x), from one class's probability at a time. As in nnU-Net, a tie goes to the lower."""
    winner = np.zeros(shape, labels.dtype)
    highest = np.zeros(shape, np.float32)
    total = np.zeros(shape, np.float32)
    for value, probability in zip(labels.painted, probabilities, strict=True):
        box = probability.box
        np.copyto(winner[box], value, where=probability.values > highest[box])
        np.maximum(highest[box], probability.values, out=highest[box])
        total[box] += probability.values
    background = np.subtract(1, total, out=total)
    np.copyto(winner, 0, where=highest <= background)
    return winner


def make_mask(maps: CaseMaps, grid: Grid, thresholds: Thresholds) -> LabelMap:
    """Make a case's mask from its probabilities."""
    labels = maps.labels
    if labels.several_classes:
        classes = LabelMap(maps.most_probable_class(), labels)
        if thresholds.options.min_lesion_voxels == 1:
            return classes
        voxels = [classes.runs(label) for label in labels.names]
    else:
        voxels = []
        for label, threshold in zip(labels.names, thresholds.mask, strict=True):
            probability = maps.boxed_map(RAW_PROBABILITY if thresholds.on_raw else "probability", label)
            voxels.append(probability.runs_where(probability.values > np.float32(threshold)))
    return LabelMap(to_label_map(voxels, grid.shape, labels, thresholds.options), labels)


def assess_labels(
    maps: MapSource, mask: LabelMap, labels: Iterable[str], grid: Grid, thresholds: Thresholds
) -> dict[str, Assessment]:
    """Measure the lesions that each of `labels` has in `mask` against the members' own lesions."""
    options = thresholds.options
    assessments = {}
    with maps.sparse_members() as stored:

        def member_lesions(label: str) -> Iterator[Components]:
            if maps.members < 2:
                return
            for member in range(maps.members):
                yield lesions_of(stored.binarize(member, thresholds.members), label, grid.shape, maps.labels, options)

        for label in labels:
            lesions = mask.components(label, options.connectivity)
            assessments[label] = assess(lesions, partial(member_lesions, label), grid, options.connectivity)
    return assessments
