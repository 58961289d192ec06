"""Neighbouring grey tone difference: how far the voxels of each level lie from the mean of their neighbours."""

import numpy as np

from nnunet_unc.interpret.radiomics.groups import Features, Groups
from nnunet_unc.interpret.radiomics.voxels import GreyLevels
from nnunet_unc.metrics.additive import ratio


def ngtdm(grey: GreyLevels) -> Features:
    """Compute the 5 features for each lesion.

    The letters are PyRadiomics': level i has the share p, and its voxels' differences add up to s.
    """
    lesions = grey.voxels.lesions
    differences = np.nan_to_num(np.abs(grey.levels - _mean_of_neighbours(grey)))
    bins = grey.histogram.bins
    i = grey.histogram.values
    p = grey.histogram.shares
    width = i.max(initial=0) + 1
    bin_of_voxel = np.searchsorted(bins.of * width + i, lesions.of * width + grey.levels)
    s = np.bincount(bin_of_voxel, weights=differences, minlength=len(i))

    a, b = bins.items_of(bins.of)  # every two levels of a lesion
    level_pairs = Groups(bins.of[a], lesions.count)
    gap = np.abs(i[a] - i[b])
    weighted = bins.sum(p * s)
    total = bins.sum(s)
    spread = ratio(level_pairs.sum(p[a] * p[b] * gap**2), bins.sizes * (bins.sizes - 1), 0)
    return {
        "Busyness": ratio(weighted, level_pairs.sum(np.abs(i[a] * p[a] - i[b] * p[b])).round(12), 0),
        "Coarseness": ratio(np.ones(lesions.count), weighted, 1e6),
        "Complexity": level_pairs.sum(gap * (p[a] * s[a] + p[b] * s[b]) / (p[a] + p[b])) / lesions.sizes,
        "Contrast": spread * total / lesions.sizes,
        "Strength": ratio(level_pairs.sum((p[a] + p[b]) * gap**2), total, 0),
    }


def _mean_of_neighbours(grey: GreyLevels) -> np.ndarray:
    """Return the mean level of each voxel's neighbours, as (voxels,). It is NaN for a voxel that has none."""
    sums, counts = np.zeros((2, len(grey.levels)))
    for pairs in grey.voxels.pairs():
        for voxel, neighbour in ((pairs.first, pairs.second), (pairs.second, pairs.first)):
            neighbours = Groups(voxel, len(grey.levels))
            sums += neighbours.sum(grey.levels[neighbour])
            counts += neighbours.sizes
    return ratio(sums, counts)
