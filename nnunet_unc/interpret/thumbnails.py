"""A picture by which to judge a registration."""

import io

import numpy as np
import PIL.Image
from scipy import ndimage

from nnunet_unc.interpret.atlas import Volume, apply_affine
from nnunet_unc.interpret.brain import Brain
from nnunet_unc.io.planes import grey_window

_PIXELS, _FIELD_MM = 110, 220


def registration_thumbnail(head: Volume, template: Brain, transform: np.ndarray) -> bytes:
    """PNG: the head in the template's axial, coronal and sagittal plane, under the outline of the template's brain."""
    down, across = np.meshgrid(*[np.linspace(_FIELD_MM / 2, -_FIELD_MM / 2, _PIXELS)] * 2, indexing="ij")
    flat = np.zeros_like(down)
    planes = [(across, down, flat + 12), (across, flat, down), (flat + 8, across, down)]
    points = np.concatenate(planes, axis=2) + template.points.mean(axis=1)[:, None, None]
    low, high = grey_window(head.voxels)
    picture = np.nan_to_num((head.at(apply_affine(transform, points), 1) - low) / (high - low)).clip(0, 1) * 254
    inside = template.mask.at(points) > 0
    picture[inside & ~ndimage.binary_erosion(inside)] = 255
    image = PIL.Image.fromarray(picture.astype(np.uint8))
    image.putpalette([*np.repeat(np.arange(255), 3).tolist(), 230, 159, 0])
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()
