"""A case's maps as a calibration changes them: the probability, and what the conformal bounds add."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nnunet_unc.calibration.bounds.generous import generous_mask
from nnunet_unc.calibration.bounds.intervals import (
    MaskSize,
    format_1_volume_interval,
    total_uncertainty,
    volume_columns,
)
from nnunet_unc.calibration.file import Bounds, Calibration
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.lesions.runs import find_changes
from nnunet_unc.results.applicability import Applicability
from nnunet_unc.results.layout import GENEROUS
from nnunet_unc.results.maps import CaseMaps, LazyMap, mean_logit_probabilities, once
from nnunet_unc.results.masks import make_mask
from nnunet_unc.uncertainty.accessors import RAW_PROBABILITY
from nnunet_unc.uncertainty.quantization import quantizer_of


def recalibrated(raw: CaseMaps, calibration: Calibration | None) -> CaseMaps:
    """Apply a calibration to a case's maps, unless it is in them already. The uncertainty stays that of the members."""
    if calibration is None or raw.calibration is not None:
        return raw
    labels = raw.labels
    table = dict(raw.table)
    changed = [label for label in labels.names if calibration.labels[label].changes_probability]
    if changed and labels.several_classes:  # exclusive classes are renormalised together
        changed = list(labels.names)
    probability = _recalibrated_probabilities(raw, calibration)
    for label in changed:
        table[RAW_PROBABILITY, label] = raw.table["probability", label]
        table["probability", label] = LazyMap(partial(probability, label))
    return replace(raw, table=table, calibration=calibration)


def with_bounds(maps: CaseMaps, mask: LabelMap, thresholds: Thresholds, holds: Mapping[str, Applicability]) -> CaseMaps:
    """Give recalibrated maps their intervals and generous masks anew. `mask` is what `thresholds` made of them.

    Args:
        holds: for each label, the parts of the calibration that hold for the case.
    """
    calibration = maps.calibration
    if calibration is None:
        return maps

    def scores(label: str, mask: LabelMap) -> dict[str, float]:
        bounds = holds[label].intervals
        intervals = _intervals(maps, label, mask, bounds, calibration.connectivity) if bounds else {}
        return maps.scores(label, mask) | intervals

    table = {key: entry for key, entry in maps.table.items() if key[0] != GENEROUS}
    return replace(maps, table=table | _generous_masks(maps, mask, thresholds, holds), scores=scores)


def _generous_masks(
    maps: CaseMaps, mask: LabelMap, thresholds: Thresholds, holds: Mapping[str, Applicability]
) -> dict[tuple[str, str], LazyMap]:
    """A generous mask has one threshold where the calibration's own mask is empty, and another where it is not."""
    bounds = {label: parts.generous for label, parts in holds.items() if parts.generous}
    if not bounds or maps.calibration is None:
        return {}
    fitted = Thresholds.of(maps.calibration.lesion_options, maps.labels, maps.calibration)
    fitted_mask = mask if thresholds == fitted else make_mask(maps, fitted)
    table = {}
    for label, of_label in bounds.items():
        is_empty = not len(fitted_mask.runs(label).edges)
        threshold = of_label.empty_generous_threshold if is_empty else of_label.generous_threshold
        if threshold is not None:
            table[GENEROUS, label] = LazyMap(partial(_generous_mask, maps, label, threshold))
    return table


def _recalibrated_probabilities(raw: CaseMaps, calibration: Calibration) -> Callable[[str], BoxedMap]:
    """Return a function from a label to its recalibrated probability."""
    from_mean_logits = mean_logit_probabilities(raw)

    def on_its_own(label: str) -> BoxedMap:
        fit = calibration.labels[label]
        if not fit.changes_probability:
            return raw.boxed_map("probability", label)
        source = from_mean_logits(label) if calibration.out_of_fold else raw.boxed_map("probability", label)
        return replace(source, values=_map_quantized(fit.recalibration, source.values))

    @once
    def sum_of_classes() -> np.ndarray:
        total = np.zeros(raw.grid.shape, np.float32)
        for boxed in map(on_its_own, raw.labels.names):
            total[boxed.box] += boxed.values
        return total

    def probability(label: str) -> BoxedMap:
        boxed = on_its_own(label)
        if not raw.labels.several_classes:  # each level has become one other value, so it needs no rounding
            return boxed.tightened()
        # The background takes what is left, so only a sum above 1 is renormalised.
        values = boxed.values / np.maximum(sum_of_classes()[boxed.box], 1)
        return replace(boxed, values=quantizer_of("probability", recalibrated=True).round(values)).tightened()

    return probability


def _map_quantized(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """Apply a function to an image (z, y, x), a plane at a time. Neighbours that share a value are computed once."""
    mapped = np.empty(values.shape, np.float32)
    for before, after in zip(values, mapped, strict=True):
        flat = before.ravel()
        starts = find_changes(flat)
        after.ravel()[:] = function(flat[starts]).repeat(np.diff(starts, append=len(flat)))
    return mapped


def _generous_mask(maps: CaseMaps, label: str, threshold: float) -> BoxedMap:
    probability = maps.boxed_map(RAW_PROBABILITY, label)
    (outside,) = generous_mask(np.array([probability.outside], np.float32), threshold)
    return replace(probability, values=generous_mask(probability.values, threshold), outside=int(outside)).tightened()


def _intervals(maps: CaseMaps, label: str, mask: LabelMap, bounds: Bounds, connectivity: int) -> dict[str, float]:
    """Return the interval columns of one label. They are NaN if its kind of mask has no limits."""
    lesions = mask.components(label, connectivity)
    probability = maps.boxed_map(RAW_PROBABILITY, label).values
    voxels = int(lesions.sizes.sum())
    if bounds.volume_factor is not None:
        return volume_columns(*format_1_volume_interval(probability, voxels, bounds.volume_factor), maps.grid.voxel_ml)
    return bounds.interval_columns(MaskSize(voxels, len(lesions), total_uncertainty(probability)), maps.grid.voxel_ml)
