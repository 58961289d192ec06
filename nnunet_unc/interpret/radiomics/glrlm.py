"""Grey level run lengths: straight stretches of one level, in each direction in which two voxels line up."""

import numpy as np

from nnunet_unc.interpret.groups import Features
from nnunet_unc.interpret.radiomics.emphasis import emphases
from nnunet_unc.interpret.radiomics.voxels import DIRECTIONS, GreyLevels, Voxels

NAMES = {
    "GrayLevelNonUniformity": "same_level",
    "GrayLevelNonUniformityNormalized": "same_level_share",
    "GrayLevelVariance": "level_variance",
    "HighGrayLevelRunEmphasis": "high",
    "LongRunEmphasis": "large",
    "LongRunHighGrayLevelEmphasis": "large_high",
    "LongRunLowGrayLevelEmphasis": "large_low",
    "LowGrayLevelRunEmphasis": "low",
    "RunEntropy": "entropy",
    "RunLengthNonUniformity": "same_size",
    "RunLengthNonUniformityNormalized": "same_size_share",
    "RunPercentage": "per_voxel",
    "RunVariance": "size_variance",
    "ShortRunEmphasis": "small",
    "ShortRunHighGrayLevelEmphasis": "small_high",
    "ShortRunLowGrayLevelEmphasis": "small_low",
}


def glrlm(grey: GreyLevels) -> Features:
    voxels, (direction, first, second) = grey.voxels, grey.equal_pairs
    onward, starts = np.full_like(voxels.following, -1), np.ones(voxels.following.shape, bool)
    onward[direction, first], starts[direction, second] = second, False
    direction, start = np.nonzero(starts)
    lengths, runs, at = np.zeros(len(start), np.intp), np.arange(len(start)), start.astype(np.int32)
    while len(runs):
        lengths[runs] += 1
        at = onward[direction[runs], at]
        runs, at = runs[at >= 0], at[at >= 0]
    features = emphases(voxels.by_direction(direction, start), grey.levels[start], lengths, NAMES)
    return voxels.over_directions(features, _lined_up(voxels))


def _lined_up(voxels: Voxels) -> np.ndarray:
    """For each lesion and direction, whether some line holds two of its voxels, be they neighbours or not."""
    lined_up = voxels.by_direction(*voxels.pairs[:2]).sizes > 0
    direction, voxel = np.nonzero(~lined_up.reshape(-1, len(DIRECTIONS))[voxels.lesions.of].T)
    steps = voxels.coordinates[(DIRECTIONS != 0).argmax(axis=1)[direction], voxel]
    feet = voxels.coordinates[:, voxel] - steps * DIRECTIONS[direction].T  # the same for all voxels of a line
    lines = np.vstack([feet, voxels.by_direction(direction, voxel).of])
    lines = lines[:, np.lexsort(lines)]
    lined_up[lines[-1, 1:][~np.diff(lines).any(axis=0)]] = True
    return lined_up
