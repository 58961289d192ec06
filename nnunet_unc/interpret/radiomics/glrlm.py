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
    """Compute the 16 features for each lesion, as means over its directions. A single voxel has none."""
    voxels = grey.voxels
    direction, first, second = grey.equal_pairs
    next_in_run = np.full_like(voxels.following, -1)
    next_in_run[direction, first] = second
    starts_run = np.ones(voxels.following.shape, bool)
    starts_run[direction, second] = False
    run_direction, run_start = np.nonzero(starts_run)

    # Walk along all runs at once, and drop each where it ends.
    lengths = np.zeros(len(run_start), np.intp)
    runs, position = np.arange(len(run_start)), run_start.astype(np.int32)
    while len(runs):
        lengths[runs] += 1
        position = next_in_run[run_direction[runs], position]
        runs, position = runs[position >= 0], position[position >= 0]
    features = emphases(voxels.by_direction(run_direction, run_start), grey.levels[run_start], lengths, NAMES)
    return voxels.over_directions(features, _lined_up(voxels))


def _lined_up(voxels: Voxels) -> np.ndarray:
    """Say, for each `by_direction` group, whether some line holds two of its voxels, be they neighbours or not."""
    pair_direction, pair_voxel, _ = voxels.pairs
    lined_up = voxels.by_direction(pair_direction, pair_voxel).sizes > 0
    # In the directions without neighbours, follow each voxel's line back to where its first moving coordinate is 0.
    direction, voxel = np.nonzero(~lined_up.reshape(-1, len(DIRECTIONS))[voxels.lesions.of].T)
    steps = voxels.coordinates[(DIRECTIONS != 0).argmax(axis=1)[direction], voxel]
    line_origins = voxels.coordinates[:, voxel] - steps * DIRECTIONS[direction].T
    lines = np.vstack([line_origins, voxels.by_direction(direction, voxel).of])
    lines = lines[:, np.lexsort(lines)]
    repeats_line = ~np.diff(lines).any(axis=0)
    lined_up[lines[-1, 1:][repeats_line]] = True
    return lined_up
