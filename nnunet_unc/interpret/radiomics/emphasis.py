"""The formulas that GLRLM, GLSZM and GLDM share. Their items (runs, zones, voxels) have a grey level and a size."""

from collections.abc import Mapping

import numpy as np

from nnunet_unc.interpret.radiomics.groups import Features, Groups
from nnunet_unc.metrics.additive import ratio


def emphases(items: Groups, levels: np.ndarray, sizes: np.ndarray, names: Mapping[str, str]) -> Features:
    """Compute one family's features.

    Args:
        items: the group that each run, zone or voxel belongs to.
        levels: (items,) their grey levels, from 1.
        sizes: (items,) their lengths, sizes or dependences, from 1.
        names: the formula behind each of the family's features.

    Returns:
        The features under their `names`, each of shape (groups,).
    """
    high = levels.astype(float) ** 2
    large = sizes.astype(float) ** 2
    same_level = items.histogram(levels).uniformity
    same_size = items.histogram(sizes).uniformity
    formulas = {
        "small": items.mean(1 / large),
        "large": items.mean(large),
        "low": items.mean(1 / high),
        "high": items.mean(high),
        "small_low": items.mean(1 / (large * high)),
        "small_high": items.mean(high / large),
        "large_low": items.mean(large / high),
        "large_high": items.mean(large * high),
        "same_level": same_level * items.sizes,
        "same_level_share": same_level,
        "same_size": same_size * items.sizes,
        "same_size_share": same_size,
        "level_variance": items.variance(levels),
        "size_variance": items.variance(sizes),
        "entropy": items.histogram(levels * (sizes.max(initial=0) + 1) + sizes).entropy,
        "per_voxel": ratio(items.sizes, items.sum(sizes)),
    }
    return {name: formulas[formula] for name, formula in names.items()}
