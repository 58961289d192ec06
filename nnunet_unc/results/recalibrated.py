"""A case's maps as a calibration changes them: the probability, and what the conformal bounds add."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnunet_unc.calibration.conformal import MaskSize, format_1_volume_interval, total_doubt, volume_columns
from nnunet_unc.calibration.fitted import Bounds, Calibration
from nnunet_unc.calibration.generous_mask import generous_mask
from nnunet_unc.calibration.recalibration import Recalibration
from nnunet_unc.errors import UserError
from nnunet_unc.io.grid import Grid
from nnunet_unc.lesions.components import Components
from nnunet_unc.results.layout import GENEROUS, RAW_PROBABILITY
from nnunet_unc.results.maps import CaseMaps, MeanLogitProbability, binarize_maps
from nnunet_unc.results.result import Result
from nnunet_unc.uncertainty.prediction import MEAN_LOGIT
from nnunet_unc.uncertainty.sparse_members import MemberReader

logger = logging.getLogger(__name__)


class Recalibrated:
    """The `CaseMaps` of a case with a calibration applied. Its uncertainty stays that of the raw members.

    Args:
        raw: the case's maps without a calibration.
        bounded: whether the calibration's bounds hold for the ensemble that made them.
    """

    def __init__(self, raw: CaseMaps, calibration: Calibration, grid: Grid, *, bounded: bool) -> None:
        self.labels = raw.labels
        self._raw, self._calibration, self._grid, self._bounded = raw, calibration, grid, bounded
        self._source = MeanLogitProbability(raw) if calibration.out_of_fold else raw.raw_probability
        self._total: np.ndarray | None = None
        self._summing = threading.Lock()

    @property
    def members(self) -> int:
        return self._raw.members

    def _bounds(self, label: str) -> Bounds | None:
        return self._calibration.labels[label].bounds if self._bounded else None

    def _generous_threshold(self, label: str) -> float | None:
        bounds = self._bounds(label)
        return bounds.generous_threshold if bounds else None

    def _changes(self, label: str) -> bool:
        """Say whether a label's probability changes. Exclusive classes are renormalised together."""
        labels = self.labels.names if self.labels.several_classes else [label]
        return any(self._calibration.labels[name].changes_probability for name in labels)

    def has(self, kind: str, label: str) -> bool:
        if kind == GENEROUS:
            return self._generous_threshold(label) is not None
        if kind == RAW_PROBABILITY:
            return self._changes(label)
        return self._raw.has(kind, label)

    def map(self, kind: str, label: str) -> np.ndarray:
        if kind == GENEROUS and (threshold := self._generous_threshold(label)) is not None:
            return generous_mask(self.raw_probability(label), threshold)
        if kind == RAW_PROBABILITY:
            return self.raw_probability(label)
        if kind != "probability" or not self._changes(label):
            return self._raw.map(kind, label)
        if not self.labels.several_classes:
            return self._recalibrate(label)
        with self._summing:
            if self._total is None:  # the background takes what is left, so only a sum above 1 needs renormalising
                self._total = np.maximum(sum(self._recalibrate(name) for name in self.labels.names), 1)
        return self._recalibrate(label) / self._total

    def raw_probability(self, label: str) -> np.ndarray:
        return self._raw.raw_probability(label)

    def _recalibrate(self, label: str) -> np.ndarray:
        """Recalibrate one label on its own, a plane at a time since the arithmetic is in float64."""
        fit = self._calibration.labels[label]
        if not fit.changes_probability:
            return self.raw_probability(label)
        return np.stack([fit.recalibration(plane) for plane in self._source(label)])

    def stored_at(self, kind: str, label: str) -> Path | None:
        if kind == GENEROUS or (kind == "probability" and self._changes(label)):
            return None
        return self._raw.stored_at("probability" if kind == RAW_PROBABILITY else kind, label)

    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]:
        return binarize_maps(self, self._grid, thresholds)

    def sparse_members(self) -> MemberReader:
        return self._raw.sparse_members()

    def save_members(self, path: Path) -> None:
        self._raw.save_members(path)

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        scores = self._raw.case_scores(mask)
        for label in scores:
            if (bounds := self._bounds(label)) and bounds.has_intervals:
                scores[label] |= self._intervals(self.labels.mask(mask, label), label, bounds)
        return scores

    def _intervals(self, mask: np.ndarray, label: str, bounds: Bounds) -> dict[str, float]:
        """Return the interval columns for a label's boolean mask. They are NaN if its kind of mask has no limits."""
        probability, voxels = self.raw_probability(label), int(np.count_nonzero(mask))
        if bounds.volume_factor is not None:
            return volume_columns(
                *format_1_volume_interval(probability, voxels, bounds.volume_factor), self._grid.voxel_ml
            )
        size = MaskSize(voxels, len(Components.of_mask(mask, self._calibration.connectivity)), total_doubt(probability))
        return bounds.interval_columns(size, self._grid.voxel_ml)


def as_applicable_to(result: Result, calibration: Calibration) -> Calibration:
    """Return the calibration, without its recalibrations if those need mean logits that the result lacks."""
    if not calibration.needs_mean_logits or _has_mean_logits(result):
        return calibration
    logger.warning(
        "The calibration was fitted out of fold, so it needs the mean of the members' logits, which %s did not store. "
        "The probabilities stay as they are. To calibrate them, run `predict` or `combine` again.",
        result.folder,
    )
    unchanged = {"recalibration": Recalibration()}
    labels = {label: fit.model_copy(update=unchanged) for label, fit in calibration.labels.items()}
    return calibration.model_copy(update={"labels": labels})


def _has_mean_logits(result: Result) -> bool:
    if result.run.settings.average == "logits" or len(result.run.members) == 1:
        return True
    for name in result.cases:
        with suppress(UserError):  # an unfinished case fails later, and the others go on
            case = result.case(name)
            if case.members > 1 and not case.has(MEAN_LOGIT, result.labels[0]):
                return False
    return True
