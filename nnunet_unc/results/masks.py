"""The mask that a case's maps give, and its lesions as the members see them."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.lesions.masks import LesionOptions, lesions_of, remove_small_components, to_label_map
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.uncertainty.accessors import RAW_PROBABILITY
from nnunet_unc.uncertainty.findings import Assessment, assess


def make_mask(maps: CaseMaps, thresholds: Thresholds) -> LabelMap:
    """Make a case's mask from its probabilities, within its ROI if it has one. `max_false_share` is not applied."""
    mask = _threshold(maps, thresholds)
    if (roi := maps.roi) is None:
        return mask
    lesions = {label: mask.components(label, thresholds.options.connectivity) for label in maps.labels.names}
    return mask.without({label: each.select(~_is_within(each, roi)).indices for label, each in lesions.items()})


def _is_within(components: Components, roi: BoxedMap) -> np.ndarray:
    """Say for each component whether at least half of its voxels lie in the ROI."""
    return 2 * components.sum_runs(roi.sum_runs(components.runs)) >= components.sizes


def _within_roi(components: Components, maps: CaseMaps) -> Components:
    roi = maps.roi
    return components if roi is None else components.select(_is_within(components, roi))


def _threshold(maps: CaseMaps, thresholds: Thresholds) -> LabelMap:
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
    return LabelMap(to_label_map(voxels, maps.grid.shape, labels, thresholds.options), labels)


def assess_labels(
    maps: CaseMaps, mask: LabelMap, labels: Iterable[str], thresholds: Thresholds, *, stores_probability: bool = True
) -> dict[str, Assessment]:
    """Measure the lesions that each of `labels` has in `mask` against the members' own lesions.

    A calibrated probability adds candidates only if the result stores it, since its files must give them again.
    """
    options = thresholds.options
    before_dropping = make_mask(maps, thresholds) if options.max_false_share else None
    assessments = {}
    with maps.open_members() as stored:

        def member_lesions(label: str) -> Iterator[Components]:
            if maps.members < 2:
                return
            for member in range(maps.members):
                voxels_of = stored.binarize(member, thresholds.members)
                yield _within_roi(lesions_of(voxels_of, label, maps.grid.shape, maps.labels, options), maps)

        for label in labels:
            lesions = mask.components(label, options.connectivity)
            probable = _probable_components(maps, label, options) if stores_probability else None
            predicted = before_dropping.components(label, options.connectivity) if before_dropping else None
            members = partial(member_lesions, label)
            assessments[label] = assess(lesions, members, maps.grid, options.connectivity, probable, predicted)
    return assessments


def components_above(probability: BoxedMap, threshold: float, maps: CaseMaps, options: LesionOptions) -> Components:
    """Return the components of a probability above a threshold, that are large enough and within the ROI."""
    voxels = probability.runs_where(probability.values > np.float32(threshold))
    return _within_roi(remove_small_components(voxels, maps.grid.shape, options), maps)


def _probable_components(maps: CaseMaps, label: str, options: LesionOptions) -> Components | None:
    """Return the components of a label's calibrated probability above its `candidate_threshold`, if it has one."""
    if maps.calibration is None or not maps.has("probability", label):
        return None
    threshold = maps.calibration.labels[label].recalibration.candidate_threshold
    if threshold is None:
        return None
    return components_above(maps.boxed_map("probability", label), threshold, maps, options)
