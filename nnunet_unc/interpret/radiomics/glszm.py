"""Grey level size zones: 26-connected patches of one level."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nnunet_unc.interpret.radiomics.emphasis import emphases
from nnunet_unc.interpret.radiomics.groups import Features, Groups
from nnunet_unc.interpret.radiomics.voxels import GreyLevels

NAMES = {
    "GrayLevelNonUniformity": "same_level",
    "GrayLevelNonUniformityNormalized": "same_level_share",
    "GrayLevelVariance": "level_variance",
    "HighGrayLevelZoneEmphasis": "high",
    "LargeAreaEmphasis": "large",
    "LargeAreaHighGrayLevelEmphasis": "large_high",
    "LargeAreaLowGrayLevelEmphasis": "large_low",
    "LowGrayLevelZoneEmphasis": "low",
    "SizeZoneNonUniformity": "same_size",
    "SizeZoneNonUniformityNormalized": "same_size_share",
    "SmallAreaEmphasis": "small",
    "SmallAreaHighGrayLevelEmphasis": "small_high",
    "SmallAreaLowGrayLevelEmphasis": "small_low",
    "ZoneEntropy": "entropy",
    "ZonePercentage": "per_voxel",
    "ZoneVariance": "size_variance",
}


def glszm(grey: GreyLevels) -> Features:
    """Compute the 16 features for each lesion."""
    lesions = grey.voxels.lesions
    zone_of_voxel = np.arange(len(grey.levels), dtype=np.int32)
    for pairs in grey.voxels.pairs():
        equal = pairs.with_equal(grey.levels)
        ends = zone_of_voxel[equal.first], zone_of_voxel[equal.second]
        links = coo_array((np.ones(len(equal.first), bool), ends), shape=(len(grey.levels),) * 2)
        _, joined_zones = connected_components(links, directed=False)
        zone_of_voxel = joined_zones[zone_of_voxel]
    _, first_voxel, sizes = np.unique(zone_of_voxel, return_index=True, return_counts=True)
    return emphases(Groups(lesions.of[first_voxel], lesions.count), grey.levels[first_voxel], sizes, NAMES)
