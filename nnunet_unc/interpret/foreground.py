"""The body in an image, and intensities relative to it."""

from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError


def foreground(image: np.ndarray) -> np.ndarray:
    """What lies above a tenth of the way from the 1st to the 99th percentile, and is not the padding.

    Padding is the value of a stripped image's background, which after z-scoring need not be the lowest.
    """
    sample = image.ravel()[:: image.size // 10**6 * 2 + 1]
    low, high = np.nanpercentile(sample, [1, 99])
    values, counts = np.unique(sample, return_counts=True)
    inside = image > low + 0.1 * (high - low)
    corners = image[:: max(image.shape[0] - 1, 1), :: max(image.shape[1] - 1, 1), :: max(image.shape[2] - 1, 1)]
    if counts.max() > 0.2 * len(sample) and (corners == (padding := values[counts.argmax()])).all():
        inside = (image != padding) & np.isfinite(image)
    return inside


def z_scored(image: np.ndarray, within: np.ndarray | None, path: Path) -> np.ndarray:
    values = image[foreground(image) if within is None else within]
    if not len(values) or not 0 < (spread := values.std(dtype=np.float64)) < np.inf:
        raise UserError(
            f"{path} has no varying, finite foreground to normalise by. Check it and --mask, or pass --no-normalize."
        )
    return (image - values.mean(dtype=np.float64)) / spread
