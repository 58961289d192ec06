"""Grey level dependence: for each voxel, 1 plus the number of its neighbours that have its level."""

import numpy as np

from nnunet_unc.interpret.radiomics.emphasis import emphases
from nnunet_unc.interpret.radiomics.groups import Features
from nnunet_unc.interpret.radiomics.voxels import GreyLevels

NAMES = {
    "DependenceEntropy": "entropy",
    "DependenceNonUniformity": "same_size",
    "DependenceNonUniformityNormalized": "same_size_share",
    "DependenceVariance": "size_variance",
    "GrayLevelNonUniformity": "same_level",
    "GrayLevelVariance": "level_variance",
    "HighGrayLevelEmphasis": "high",
    "LargeDependenceEmphasis": "large",
    "LargeDependenceHighGrayLevelEmphasis": "large_high",
    "LargeDependenceLowGrayLevelEmphasis": "large_low",
    "LowGrayLevelEmphasis": "low",
    "SmallDependenceEmphasis": "small",
    "SmallDependenceHighGrayLevelEmphasis": "small_high",
    "SmallDependenceLowGrayLevelEmphasis": "small_low",
}


def gldm(grey: GreyLevels) -> Features:
    """Compute the 14 features for each lesion."""
    dependence = np.ones(len(grey.levels), np.intp)
    for pairs in grey.voxels.pairs():
        equal = pairs.with_equal(grey.levels)
        dependence += np.bincount(np.concatenate([equal.first, equal.second]), minlength=len(dependence))
    return emphases(grey.voxels.lesions, grey.levels, dependence, NAMES)
