"""A small slice of a case, by which a reader can see what a verdict is about."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.io.planes import Plane, grey_window
from nnunet_unc.results.images import ResultImages


@dataclass(frozen=True)
class Slice:
    """The slice of a case that holds most of its mask, or the middle one.

    Attributes:
        image: (rows, columns) grey values from 0 to 1, which are 0 if the image is not at hand.
        mask: (rows, columns) whether a pixel has any label.
        pixel_size: its height and its width.
    """

    image: np.ndarray
    mask: np.ndarray
    pixel_size: tuple[float, float]

    @classmethod
    def read(cls, images: ResultImages, name: str) -> "Slice":
        """Cut it from the case `name` of the result that `images` belongs to."""
        result = images.result
        grid = result.grid(name)
        plane = Plane.sharpest(grid)
        masks = plane.stack(result.dataset.read_mask(result.mask_path(name), grid) > 0)
        index = int(masks.sum(axis=(1, 2)).argmax()) if masks.any() else len(masks) // 2
        grey = np.zeros(masks.shape[1:], np.float32)
        if (image := images.first_channel(name, result.record(name), grid)) is not None:
            low, high = grey_window(image)
            grey = ((plane.stack(image)[index].astype(np.float32) - low) / (high - low)).clip(0, 1)
        return cls(grey, masks[index].copy(), plane.pixel_size)
