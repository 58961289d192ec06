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
    """Describe each lesion by the shell of tissue around it, which leaves out every lesion, and by its next neighbour.

    Args:
        lesions: the lesions of one image.
        images: each channel's (z, y, x) voxels, by the prefix of its columns.
        spacing: (3,) the size of a voxel in millimetres.

    Returns:
        A row for each lesion number: the distance to the nearest other lesion in millimetres, and for each channel the
        lesion's mean minus the shell's, and the shell's standard deviation. What does not exist is NaN.
    """
    numbers = lesions.volume()
    finest = spacing[np.array(lesions.shape) > 1].min(initial=spacing.max())
    reach = SHELL_VOXELS * finest * (1 + 1e-6)
    margins = [math.floor(reach / step) for step in spacing]
    offsets = np.meshgrid(*(np.arange(-margin, margin + 1) for margin in margins), indexing="ij")
    ball = np.linalg.norm(np.stack(offsets, axis=-1) * spacing, axis=-1) <= reach
    contrast, spread = np.full((2, len(images), len(lesions)), np.nan)
    for index, box in enumerate(ndimage.find_objects(numbers)):
        crop = tuple(
            slice(max(part.start - margin, 0), part.stop + margin) for part, margin in zip(box, margins, strict=True)
        )
        inside = numbers[crop] == index + 1
        shell = ndimage.binary_dilation(inside, ball) & (numbers[crop] == 0)
        if not shell.any():
            continue
        for channel, image in enumerate(images.values()):
            around = image[crop][shell].astype(float)
            contrast[channel, index] = image[crop][inside].mean(dtype=float) - around.mean()
            spread[channel, index] = around.std()
    columns = {"surroundings_NearestLesionDistance": _distance_to_nearest_other(lesions, spacing)}
    for channel, prefix in enumerate(images):
        columns[f"{prefix}surroundings_ShellContrast"] = contrast[channel]
        columns[f"{prefix}surroundings_ShellSD"] = spread[channel]
    return pd.DataFrame(columns, pd.RangeIndex(1, len(lesions) + 1))


def _distance_to_nearest_other(lesions: Components, spacing: np.ndarray) -> np.ndarray:
    """Measure between voxel centres. Returns (lesions,), which is NaN for a lesion that is alone."""
    # Only a voxel at the end of a row of its lesion, along some axis, can be the nearest.
    strides = np.array([lesions.shape[1] * lesions.shape[2], lesions.shape[2], 1])
    is_edge = np.zeros(len(lesions.indices), bool)
    for stride in strides[np.array(lesions.shape) > 1]:
        for step in (stride, -stride):
            is_edge |= ~np.isin(lesions.indices + step, lesions.indices)
    points = lesions.coordinates().T[is_edge] * spacing
    owners = lesions.numbers[is_edge].astype(int) - 1

    # Any two lesions differ in some bit of their index, so one search across each bit compares all pairs.
    nearest = np.full(len(lesions), np.inf)
    for bit in range(max(len(lesions) - 1, 0).bit_length()):
        has_bit = owners & (1 << bit) != 0
        for side in (has_bit, ~has_bit):
            distances, _ = KDTree(points[~side]).query(points[side])
            np.minimum.at(nearest, owners[side], distances)
    return np.where(np.isfinite(nearest), nearest, np.nan)
