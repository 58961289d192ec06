"""A picture by which to judge a registration."""

import numpy as np
from scipy import ndimage

from nnunet_unc.interpret.brain import Brain
from nnunet_unc.interpret.space import apply_affine, values_at
from nnunet_unc.io.planes import grey_window, outlined_png
from nnunet_unc.io.volume import Volume

_PIXELS, _FIELD_MM = 110, 220


def registration_thumbnail(head: Volume, template: Brain, transform: np.ndarray) -> bytes:
    """Draw a head in the template's axial, coronal and sagittal plane, under the template's outline. Returns a PNG."""
    steps = np.linspace(_FIELD_MM / 2, -_FIELD_MM / 2, _PIXELS)
    down, across = np.meshgrid(steps, steps, indexing="ij")
    flat = np.zeros_like(down)
    planes = [(across, down, flat + 12), (across, flat, down), (flat + 8, across, down)]  # these cut the ventricles
    points = np.concatenate(planes, axis=2) + template.points.mean(axis=1)[:, None, None]
    low, high = grey_window(head.voxels)
    intensities = values_at(head, apply_affine(transform, points), linear=True)
    inside = values_at(template.mask, points) > 0
    return outlined_png(np.nan_to_num((intensities - low) / (high - low)), inside & ~ndimage.binary_erosion(inside))
