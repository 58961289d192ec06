"""Grey level dependence: for each voxel, 1 plus the number of its neighbours that have its level."""

import numpy as np

from nnunet_unc.interpret.groups import Features
from nnunet_unc.interpret.radiomics.emphasis import emphases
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
    _, first, second = grey.equal_pairs
    dependence = 1 + np.bincount(np.concatenate([first, second]), minlength=len(grey.levels))
    return emphases(grey.voxels.lesions, grey.levels, dependence, NAMES)
