"""The mask that a case's maps give, and its lesions as the members see them."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.lesions.masks import LesionOptions, lesions_of, remove_small_components, to_label_map
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.uncertainty.accessors import RAW_PROBABILITY
from nnunet_unc.uncertainty.findings import Assessment, assess


def make_mask(maps: CaseMaps, thresholds: Thresholds) -> LabelMap:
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
    return LabelMap(to_label_map(voxels, maps.grid.shape, labels, thresholds.options), labels)


def assess_labels(
    maps: CaseMaps, mask: LabelMap, labels: Iterable[str], thresholds: Thresholds, *, stores_probability: bool = True
) -> dict[str, Assessment]:
    """Measure the lesions that each of `labels` has in `mask` against the members' own lesions.

    A calibrated probability adds candidates only if the result stores it, since its files must give them again.
    """
    options = thresholds.options
    assessments = {}
    with maps.open_members() as stored:

        def member_lesions(label: str) -> Iterator[Components]:
            if maps.members < 2:
                return
            for member in range(maps.members):
                yield lesions_of(
                    stored.binarize(member, thresholds.members), label, maps.grid.shape, maps.labels, options
                )

        for label in labels:
            lesions = mask.components(label, options.connectivity)
            probable = _probable_components(maps, label, options) if stores_probability else None
            members = partial(member_lesions, label)
            assessments[label] = assess(lesions, members, maps.grid, options.connectivity, probable)
    return assessments


def _probable_components(maps: CaseMaps, label: str, options: LesionOptions) -> Components | None:
    """Return the components of a label's calibrated probability above its `candidate_threshold`, if it has one."""
    if maps.calibration is None or not maps.has("probability", label):
        return None
    threshold = maps.calibration.labels[label].recalibration.candidate_threshold
    if threshold is None:
        return None
    probability = maps.boxed_map("probability", label)
    voxels = probability.runs_where(probability.values > np.float32(threshold))
    return remove_small_components(voxels, maps.grid.shape, options)
