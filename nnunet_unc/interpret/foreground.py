"""The body in an image, and intensities relative to it."""

from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError

_MIN_PADDING_SHARE = 0.2


def foreground(image: np.ndarray) -> np.ndarray:
    """Find the body in a (z, y, x) image, as a boolean array of that shape.

    A stripped image has one padding value in all its corners and in much of its volume, and the body is all the rest.
    After z-scoring, that value need not be the lowest. In any other image the body is what lies above a tenth of the
    way from the 1st to the 99th percentile.
    """
    step = image.size // 10**6 * 2 + 1  # odd, so that it does not fall in step with the rows
    sample = image.ravel()[::step]
    values, counts = np.unique(sample, return_counts=True)
    commonest = values[counts.argmax()]
    corners = image[np.ix_([0, -1], [0, -1], [0, -1])]
    if counts.max() > _MIN_PADDING_SHARE * len(sample) and (corners == commonest).all():
        return (image != commonest) & np.isfinite(image)
    low, high = np.nanpercentile(sample, [1, 99])
    return image > low + 0.1 * (high - low)


def z_scored(image: np.ndarray, within: np.ndarray | None, path: Path) -> np.ndarray:
    """Scale an image to mean 0 and variance 1 within a boolean mask, or within its foreground. `path` is for errors."""
    values = image[foreground(image) if within is None else within]
    spread = values.std(dtype=np.float64) if len(values) else 0
    if not 0 < spread < np.inf:
        raise UserError(
            f"{path} has no varying, finite foreground to normalise by. Check it and --mask, or pass --no-normalize."
        )
    return (image - values.mean(dtype=np.float64)) / spread
