"""Grey level co-occurrence: the levels i and j of neighbouring voxels, in each direction that has any."""

from functools import partial

import numpy as np

from nnunet_unc.interpret.radiomics.groups import Features, Groups, Histogram
from nnunet_unc.interpret.radiomics.voxels import GreyLevels, Pairs
from nnunet_unc.metrics.additive import ratio

_BATCH_VALUES = 2**20


def glcm(grey: GreyLevels) -> Features:
    """Compute the 24 features for each lesion, as means over its directions. A single voxel has none."""
    return grey.voxels.mean_over_directions(partial(_by_direction, grey))


def _by_direction(grey: GreyLevels, pairs: Pairs) -> tuple[Features, np.ndarray]:
    """Compute the features for each lesion and direction, and say which of these have any pair.

    The symmetric matrix p(i, j) is never built. The features come from histograms, one for each lesion and direction:
    `joint` is p(i, j), `marginal` is p(i), `sums` is that of i + j, and `gaps` is that of k = |i - j|.
    """
    groups = pairs.by_direction(pairs.direction, pairs.first)
    i = grey.levels[pairs.first]
    j = grey.levels[pairs.second]
    width = int(grey.levels.max(initial=0)) + 1
    # The pairs are counted once. All other histograms are made from the bins of that one, which are far fewer.
    one_way = groups.histogram(i * width + j)
    i, j = np.divmod(one_way.values, width)
    both_ways = Groups(np.tile(one_way.bins.of, 2), groups.count)
    counts = np.tile(one_way.counts, 2)
    joint = both_ways.histogram(np.concatenate([i * width + j, j * width + i]), counts)
    marginal = both_ways.histogram(np.concatenate([i, j]), counts)
    sums = one_way.bins.histogram(i + j, one_way.counts)
    gaps = one_way.bins.histogram(np.abs(i - j), one_way.counts)

    mean = marginal.expect(marginal.values)
    variance = marginal.expect((marginal.values - mean[marginal.bins.of]) ** 2)
    cluster = sums.values - 2 * mean[sums.bins.of]
    k = gaps.values
    mean_gap = gaps.expect(gaps.values)
    relative_k = k / grey.voxels.lesions.max(grey.levels)[gaps.bins.of // len(pairs.steps)]
    tendency = sums.expect(cluster**2)
    contrast = gaps.expect(k**2)
    covariance = (tendency - contrast) / 4
    information = (2 * marginal.entropy - joint.entropy).clip(0)
    constant = np.repeat(grey.histogram.bins.sizes == 1, len(pairs.steps))
    features = {
        "Autocorrelation": covariance + mean**2,
        "ClusterProminence": sums.expect((cluster**2) ** 2),
        "ClusterShade": sums.expect(cluster**2 * cluster),
        "ClusterTendency": tendency,
        "Contrast": contrast,
        "Correlation": ratio(covariance, variance, 1),
        "DifferenceAverage": mean_gap,
        "DifferenceEntropy": gaps.entropy,
        "DifferenceVariance": gaps.expect((k - mean_gap[gaps.bins.of]) ** 2),
        "Id": gaps.expect(1 / (1 + k)),
        "Idm": gaps.expect(1 / (1 + k**2)),
        "Idmn": gaps.expect(1 / (1 + relative_k**2)),
        "Idn": gaps.expect(1 / (1 + relative_k)),
        "Imc1": ratio(-information, marginal.entropy, 0),
        "Imc2": np.sqrt(-np.expm1(-2 * information)),
        "InverseVariance": gaps.expect(ratio(np.ones(len(k)), k**2, 0)),
        "JointAverage": mean,
        "JointEnergy": joint.uniformity,
        "JointEntropy": joint.entropy,
        "MCC": np.where(constant, 1, _maximal_correlation(joint, marginal, width)),
        "MaximumProbability": joint.bins.max(joint.shares),
        "SumAverage": 2 * mean,
        "SumEntropy": sums.entropy,
        "SumSquares": variance,
    }
    return features, groups.sizes > 0


def _maximal_correlation(joint: Histogram, marginal: Histogram, width: int) -> np.ndarray:
    """Return, for each group, the second largest absolute eigenvalue of p(i, j) / sqrt(p(i) p(j)).

    The values of `joint` are i * `width` + j. Matrices of one size are solved as a batch.
    """
    group = joint.bins.of
    sizes = marginal.bins.sizes
    keys = marginal.bins.of * width + marginal.values
    i, j = (np.searchsorted(keys, group * width + level) for level in np.divmod(joint.values, width))
    entries = joint.shares / np.sqrt(marginal.shares[i] * marginal.shares[j])
    rows = i - marginal.bins.starts[group]
    columns = j - marginal.bins.starts[group]
    result = np.zeros(joint.bins.count)
    for size in np.unique(sizes[sizes > 1]):
        alike = np.flatnonzero(sizes == size)
        step = max(1, _BATCH_VALUES // size**2)
        for start in range(0, len(alike), step):
            batch = alike[start : start + step]
            matrix, cells = joint.bins.items_of(batch)
            matrices = np.zeros((len(batch), size, size))
            matrices[matrix, rows[cells], columns[cells]] = entries[cells]
            result[batch] = np.sort(np.abs(np.linalg.eigvalsh(matrices)))[:, -2]
    return result
