"""A picture by which to judge a registration."""

import io

import numpy as np
import PIL.Image
from scipy import ndimage

from nnunet_unc.interpret.brain import Brain
from nnunet_unc.interpret.space import apply_affine, values_at
from nnunet_unc.io.planes import grey_window
from nnunet_unc.io.volume import Volume

_PIXELS, _FIELD_MM = 110, 220
_OUTLINE = 255
"""The palette's last entry is the outline's orange, and the others are greys."""
_PALETTE = [*np.repeat(np.arange(_OUTLINE), 3).tolist(), 230, 159, 0]


def registration_thumbnail(head: Volume, template: Brain, transform: np.ndarray) -> bytes:
    """Draw a head in the template's axial, coronal and sagittal plane, under the template's outline. Returns a PNG."""
    steps = np.linspace(_FIELD_MM / 2, -_FIELD_MM / 2, _PIXELS)
    down, across = np.meshgrid(steps, steps, indexing="ij")
    flat = np.zeros_like(down)
    planes = [(across, down, flat + 12), (across, flat, down), (flat + 8, across, down)]  # these cut the ventricles
    points = np.concatenate(planes, axis=2) + template.points.mean(axis=1)[:, None, None]
    low, high = grey_window(head.voxels)
    intensities = values_at(head, apply_affine(transform, points), linear=True)
    picture = np.nan_to_num((intensities - low) / (high - low)).clip(0, 1) * (_OUTLINE - 1)
    inside = values_at(template.mask, points) > 0
    picture[inside & ~ndimage.binary_erosion(inside)] = _OUTLINE
    image, buffer = PIL.Image.fromarray(picture.astype(np.uint8)), io.BytesIO()
    image.putpalette(_PALETTE)
    image.save(buffer, "png")
    return buffer.getvalue()
