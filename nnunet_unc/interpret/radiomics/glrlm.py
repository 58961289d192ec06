"""Grey level run lengths: straight stretches of one level, in each direction in which two voxels line up."""

from functools import partial

import numpy as np

from nnunet_unc.interpret.radiomics.emphasis import emphases
from nnunet_unc.interpret.radiomics.groups import Features
from nnunet_unc.interpret.radiomics.voxels import GreyLevels, Pairs, Voxels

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
    return grey.voxels.mean_over_directions(partial(_by_direction, grey))


def _by_direction(grey: GreyLevels, pairs: Pairs) -> tuple[Features, np.ndarray]:
    """Compute the features for each lesion and direction, and say which of these count."""
    direction, start, lengths = _runs(pairs.with_equal(grey.levels))
    features = emphases(pairs.by_direction(direction, start), grey.levels[start], lengths, NAMES)
    return features, _lined_up(grey.voxels, pairs)


def _runs(equal: Pairs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Chain the pairs of equal level into runs. Returns each run's direction, first voxel and length."""
    next_in_run = np.full((len(equal.steps), len(equal.lesions.of)), -1, np.int32)
    next_in_run[equal.direction, equal.first] = equal.second
    starts_run = np.ones(next_in_run.shape, bool)
    starts_run[equal.direction, equal.second] = False
    direction, start = np.nonzero(starts_run)

    # Walk along all runs at once, and drop each where it ends.
    lengths = np.zeros(len(start), np.intp)
    runs = np.arange(len(start))
    position = start.astype(np.int32)
    while len(runs):
        lengths[runs] += 1
        position = next_in_run[direction[runs], position]
        runs = runs[position >= 0]
        position = position[position >= 0]
    return direction, start, lengths


def _lined_up(voxels: Voxels, pairs: Pairs) -> np.ndarray:
    """Say, for each `by_direction` group, whether some line holds two of its voxels, be they neighbours or not."""
    lined_up = pairs.by_direction(pairs.direction, pairs.first).sizes > 0
    # In the directions without neighbours, follow each voxel's line back to where its first moving coordinate is 0.
    direction, voxel = np.nonzero(~lined_up.reshape(-1, len(pairs.steps))[voxels.lesions.of].T)
    distances = voxels.coordinates[(pairs.steps != 0).argmax(axis=1)[direction], voxel]
    line_origins = voxels.coordinates[:, voxel] - distances * pairs.steps[direction].T
    lines = np.vstack([line_origins, pairs.by_direction(direction, voxel).of])
    lines = lines[:, np.lexsort(lines)]
    repeats_line = ~np.diff(lines).any(axis=0)
    lined_up[lines[-1, 1:][repeats_line]] = True
    return lined_up
