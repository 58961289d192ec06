"""What lies around each lesion."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import KDTree

from nnunet_unc.lesions.components import Components

SHELL_VOXELS = 3
"""The shell's thickness, in voxels of the finest axis; it does not reach into neighbouring thick slices."""


def surroundings_table(lesions: Components, images: Mapping[str, np.ndarray], spacing: np.ndarray) -> pd.DataFrame:
    """The shell leaves out every lesion. `images` maps the prefix of a channel's columns to its voxels."""
    numbers = lesions.volume()
    reach = SHELL_VOXELS * spacing[np.array(lesions.shape) > 1].min(initial=spacing.max()) * (1 + 1e-6)
    contrast, spread = np.full((2, len(images), len(lesions)), np.nan)
    for index, box in enumerate(ndimage.find_objects(numbers)):
        margins = (math.floor(reach / step) for step in spacing)
        crop = tuple(slice(max(part.start - m, 0), part.stop + m) for part, m in zip(box, margins, strict=True))
        inside = numbers[crop] == index + 1
        shell = (ndimage.distance_transform_edt(~inside, spacing) <= reach) & (numbers[crop] == 0)
        for channel, image in enumerate(images.values() if shell.any() else ()):
            around = image[crop][shell].astype(float)
            contrast[channel, index] = image[crop][inside].mean(dtype=float) - around.mean()
            spread[channel, index] = around.std()
    columns = {"surroundings_NearestLesionDistance": _nearest_other(lesions, spacing)}
    for prefix, *own in zip(images, contrast, spread, strict=True):
        columns |= zip((f"{prefix}surroundings_ShellContrast", f"{prefix}surroundings_ShellSD"), own, strict=True)
    return pd.DataFrame(columns, pd.RangeIndex(1, len(lesions) + 1))


def _nearest_other(lesions: Components, spacing: np.ndarray) -> np.ndarray:
    """Between voxel centres. Any two lesions differ in some bit of their number, so a search for each bit finds all."""
    # Only voxels at the end of a row of the lesion, along some axis, can be the nearest.
    strides = np.cumprod([1, *lesions.shape[:0:-1]])[np.array(lesions.shape[::-1]) > 1]
    steps = (np.isin(lesions.indices + sign * stride, lesions.indices) for stride in strides for sign in (1, -1))
    edge = ~np.all([np.ones(len(lesions.indices), bool), *steps], axis=0)
    points, which = lesions.coordinates().T[edge] * spacing, lesions.numbers[edge].astype(int) - 1
    nearest = np.full(len(lesions), np.inf)
    for bit in range(max(len(lesions) - 1, 0).bit_length()):
        for side in (which >> bit & 1 == 0, which >> bit & 1 == 1):
            np.minimum.at(nearest, which[side], KDTree(points[~side]).query(points[side])[0])
    return np.where(np.isfinite(nearest), nearest, np.nan)
