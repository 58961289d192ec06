"""Points in RAS millimetres. They are arrays of shape (3, ...), as NumPy and SciPy order coordinates."""

import nibabel
import numpy as np
from scipy import ndimage

from nnunet_unc.io.images.volume import Volume


def apply_affine(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return points (3, ...) after a 4 x 4 affine."""
    return np.moveaxis(nibabel.affines.apply_affine(affine, np.moveaxis(points, 0, -1)), -1, 0)


def values_at(volume: Volume, points: np.ndarray, *, linear: bool = False) -> np.ndarray:
    """Return the nearest voxel's value at each of `points` (3, ...), or interpolate. Outside the image it is 0."""
    indices = apply_affine(np.linalg.inv(volume.grid.affine), points)
    if linear:
        return ndimage.map_coordinates(volume.voxels, indices, order=1, mode="constant")
    return ndimage.map_coordinates(volume.voxels, indices, order=0, mode="grid-constant")
