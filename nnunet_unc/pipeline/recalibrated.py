"""A case's maps as a calibration changes them: the probability, and what the conformal bounds add."""

import logging
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_unc.calibration.conformal import (
    MaskSize,
    format_1_volume_interval,
    generous_mask,
    total_uncertainty,
    volume_columns,
)
from nnunet_unc.calibration.file import Bounds, Calibration
from nnunet_unc.calibration.recalibration import Recalibration
from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.lesions.runs import find_changes
from nnunet_unc.results.layout import GENEROUS, RAW_PROBABILITY
from nnunet_unc.results.maps import CaseMaps, MeanLogitProbability
from nnunet_unc.results.result import Result
from nnunet_unc.uncertainty.prediction import MEAN_LOGIT
from nnunet_unc.uncertainty.quantization import quantizer_of
from nnunet_unc.uncertainty.sparse_members import MemberReader

logger = logging.getLogger(__name__)


class Recalibrated(CaseMaps):
    """The `CaseMaps` of a case with a calibration applied. Its uncertainty stays that of the raw members.

    Args:
        raw: the case's maps without a calibration.
        bounded: whether the calibration's bounds hold for the ensemble that made them.
    """

    def __init__(self, raw: CaseMaps, calibration: Calibration, grid: Grid, *, bounded: bool) -> None:
        self.labels = raw.labels
        self._raw = raw
        self._calibration = calibration
        self._grid = grid
        self._bounded = bounded
        self._from_mean_logits = MeanLogitProbability(raw)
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

    def boxed_map(self, kind: str, label: str) -> BoxedMap:
        if kind == GENEROUS and (threshold := self._generous_threshold(label)) is not None:
            raw = self._raw.boxed_map(RAW_PROBABILITY, label)
            (outside,) = generous_mask(np.array([raw.outside], np.float32), threshold)
            return BoxedMap(raw.shape, raw.box, generous_mask(raw.values, threshold), int(outside)).tightened()
        if kind != "probability" or not self._changes(label):
            return self._raw.boxed_map(kind, label)
        probability = self._recalibrate(label)
        if not self.labels.several_classes:  # each level has become one other value, so it needs no rounding
            return probability.tightened()
        # The background takes what is left, so only a sum above 1 is renormalised.
        values = probability.values / np.maximum(self._sum_of_classes()[probability.box], 1)
        return replace(probability, values=quantizer_of(kind, recalibrated=True).round(values)).tightened()

    def _sum_of_classes(self) -> np.ndarray:
        """Return the sum (z, y, x) of all classes' recalibrated probabilities."""
        with self._summing:
            if self._total is None:
                total = np.zeros(self._grid.shape, np.float32)
                for probability in map(self._recalibrate, self.labels.names):
                    total[probability.box] += probability.values
                self._total = total
            return self._total

    def _recalibrate(self, label: str) -> BoxedMap:
        """Recalibrate one label on its own, a plane at a time. Neighbours that share a level are computed once."""
        fit = self._calibration.labels[label]
        if not fit.changes_probability:
            return self._raw.boxed_map(RAW_PROBABILITY, label)
        if self._calibration.out_of_fold:
            source = self._from_mean_logits(label)
        else:
            source = self._raw.boxed_map(RAW_PROBABILITY, label)
        values = np.empty(source.values.shape, np.float32)
        for before, after in zip(source.values, values, strict=True):
            flat = before.ravel()
            starts = find_changes(flat)
            after.ravel()[:] = fit.recalibration(flat[starts]).repeat(np.diff(starts, append=len(flat)))
        return replace(source, values=values)

    def stored_at(self, kind: str, label: str) -> Path | None:
        if kind == GENEROUS or (kind == "probability" and self._changes(label)):
            return None
        return self._raw.stored_at("probability" if kind == RAW_PROBABILITY else kind, label)

    def most_probable_class(self) -> np.ndarray:
        return self._raw.most_probable_class()

    def sparse_members(self) -> MemberReader:
        return self._raw.sparse_members()

    def save_members(self, path: Path) -> None:
        self._raw.save_members(path)

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        scores = self._raw.case_scores(mask)
        label_map = LabelMap(mask, self.labels)
        for label in scores:
            if (bounds := self._bounds(label)) and bounds.has_intervals:
                scores[label] |= self._intervals(label_map, label, bounds)
        return scores

    def _intervals(self, mask: LabelMap, label: str, bounds: Bounds) -> dict[str, float]:
        """Return the interval columns of one label. They are NaN if its kind of mask has no limits."""
        lesions = mask.components(label, self._calibration.connectivity)
        probability = self._raw.boxed_map(RAW_PROBABILITY, label).values
        voxels = int(lesions.sizes.sum())
        if bounds.volume_factor is not None:
            return volume_columns(
                *format_1_volume_interval(probability, voxels, bounds.volume_factor), self._grid.voxel_ml
            )
        size = MaskSize(voxels, len(lesions), total_uncertainty(probability))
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
    if (
        result.run.settings.average == "logits"
        or result.run.count_members(range(len(result.run.members))).checkpoints == 1
    ):
        return True
    for name in result.cases:
        with suppress(UserError):  # an unfinished case fails later, and the others go on
            case = result.case(name)
            if case.checkpoints > 1 and not case.has(MEAN_LOGIT, result.labels[0]):
                return False
    return True
