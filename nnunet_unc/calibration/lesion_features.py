"""What the error model reads of a lesion or a candidate: its shape, and the probability within it.

No feature compares members, since a training case has only one fold. None depends on where a lesion lies.
"""

import numpy as np
import pandas as pd
from scipy.special import entr

from nnunet_unc.calibration.logistic import log_odds
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.components import Components

PEAK_MARGIN = 0.0001
"""A highest probability is kept this far from 0 and 1, so that its log-odds are finite."""


def lesion_features(components: Components, probability: BoxedMap, grid: Grid) -> pd.DataFrame:
    """Measure the components of one label in one case.

    Returns:
        A row for each component. `log_size` is the logarithm of its millilitres, or of its voxels in an image without
        units. `entropy` is its mean `foreground_entropy`, and `peak_log_odds` the logit of its highest probability.
        `log_elongation` is as that function gives it. `log_share` is the logarithm of its share of all components'
        voxels.
    """
    values = probability.in_runs(components.runs)
    peaks = np.zeros(len(components))
    np.maximum.at(peaks, components.numbers - 1, values.astype(float))
    return pd.DataFrame(
        {
            "log_size": log_size(components.sizes, grid),
            "entropy": components.means(foreground_entropy(values)),
            "peak_log_odds": log_odds(peaks, PEAK_MARGIN),
            "log_elongation": log_elongation(components, grid),
            "log_share": np.log(components.sizes / components.sizes.sum()),
        }
    )


def log_size(voxels: np.ndarray | int, grid: Grid) -> np.ndarray:
    """Return the logarithm of the millilitres of so many voxels, or of their number in an image without units."""
    return np.log(voxels * (grid.voxel_ml if grid.physical else 1.0))


def foreground_entropy(probabilities: np.ndarray) -> np.ndarray:
    """Return the binary entropy in nats. Below 0.5 it stays at its maximum, so a less probable voxel never has less."""
    at_least_half = probabilities.clip(0.5, 1)
    return entr(at_least_half) + entr(1 - at_least_half)


def log_elongation(components: Components, grid: Grid) -> np.ndarray:
    """Return the logarithm of each component's longest principal axis over its shortest, as (components,).

    Each voxel counts as a solid box, so no axis has the length 0. A picture has only the two axes of its plane.
    """
    lengths = components.runs.lengths
    centres = np.array(np.unravel_index(components.runs.starts, components.shape), float)
    centres[2] += (lengths - 1) / 2
    means = np.array([components.sum_runs(axis * lengths) / components.sizes for axis in centres])
    offsets = centres - means[:, components.run_numbers - 1]
    moments = offsets[:, None] * offsets[None]
    moments[0, 0] += 1 / 12  # the variance within a run, which is a box of 1 x 1 x length
    moments[1, 1] += 1 / 12
    moments[2, 2] += lengths**2 / 12
    sums = np.array([components.sum_runs(moment * lengths) for moment in moments.reshape(9, len(lengths))])
    covariances = (sums / components.sizes).T.reshape(len(components), 3, 3)
    if not grid.physical and grid.shape[0] == 1:
        variances = np.linalg.eigvalsh(covariances[:, 1:, 1:])
    else:
        variances = np.linalg.eigvalsh(covariances * np.outer(grid.spacing, grid.spacing))
    return np.log(variances[:, -1] / variances[:, 0]) / 2
