"""First-order features: the distribution of a lesion's intensities."""

import numpy as np

from nnunet_unc.interpret.radiomics.groups import Features, Groups
from nnunet_unc.interpret.radiomics.voxels import GreyLevels
from nnunet_unc.metrics.additive import ratio


def firstorder(grey: GreyLevels, values: np.ndarray, voxel_volume: float) -> Features:
    """Compute the 18 features for each lesion, from its grey levels and the intensities `values` (voxels,)."""
    lesions = grey.voxels.lesions
    ordered = values[np.lexsort((values, lesions.of))]

    def percentile(share: float) -> np.ndarray:
        rank = share * (lesions.sizes - 1)
        low = ordered[lesions.starts + np.floor(rank).astype(int)]
        high = ordered[lesions.starts + np.ceil(rank).astype(int)]
        return low + (high - low) * (rank % 1)

    lowest, p10, p25, median, p75, p90, highest = map(percentile, (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1))
    deviation = lesions.centred(values - lowest[lesions.of])  # exactly 0 in a constant lesion
    squared = deviation * deviation
    variance = lesions.mean(squared)
    energy = lesions.sum(values * values)
    inner = (p10[lesions.of] <= values) & (values <= p90[lesions.of])
    robust = Groups(lesions.of[inner], lesions.count)
    return {
        "10Percentile": p10,
        "90Percentile": p90,
        "Energy": energy,
        "Entropy": grey.histogram.entropy,
        "InterquartileRange": p75 - p25,
        "Kurtosis": ratio(lesions.mean(squared * squared), variance**2, 0),  # not the excess
        "Maximum": highest,
        "MeanAbsoluteDeviation": lesions.mean(np.abs(deviation)),
        "Mean": lesions.mean(values),
        "Median": median,
        "Minimum": lowest,
        "Range": highest - lowest,
        "RobustMeanAbsoluteDeviation": robust.mean(np.abs(robust.centred(values[inner]))),
        "RootMeanSquared": np.sqrt(energy / lesions.sizes),
        "Skewness": ratio(lesions.mean(squared * deviation), variance**1.5, 0),
        "TotalEnergy": energy * voxel_volume,
        "Uniformity": grey.histogram.uniformity,
        "Variance": variance,
    }
