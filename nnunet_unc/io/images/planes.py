"""Slices as a reader expects to see them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image

from nnunet_unc.io.images.grid import Grid, to_canonical

_SIDES = (("R", "L"), ("R", "L"), ("A", "P"))
_WINDOW_SAMPLE = 200_000
_OUTLINE = 255
_PALETTE = [*np.repeat(np.arange(_OUTLINE), 3).tolist(), 230, 159, 0]
"""The last entry is the orange of an outline, and the others are greys."""


def slice_axis(shape: Sequence[int], spacing: np.ndarray, ratio: float = 1.2) -> int:
    """Find the axis that an image's slices were acquired across, from its `shape` and `spacing` (z, y, x).

    That is an axis with one voxel, or one whose voxels are over `ratio` times as long as along both others, or else the
    first.
    """
    if 1 in shape:
        return shape.index(1)
    _, middle, coarsest = np.argsort(spacing)
    return int(coarsest) if spacing[coarsest] > ratio * spacing[middle] else 0


@dataclass(frozen=True)
class Plane:
    """The slices of a volume in one direction.

    Attributes:
        grid: the volume's geometry.
        axis: the axis that the slices lie across, in the grid's `to_canonical` frame. The slices are axial
            for 0, coronal for 1 and sagittal for 2.
    """

    grid: Grid
    axis: int

    @classmethod
    def sharpest(cls, grid: Grid) -> "Plane":
        """Choose the plane in which thick slices were acquired, or the axial one if the voxels are about cubic."""
        canonical = to_canonical(grid)
        return cls(grid, slice_axis(canonical.shape, grid.spacing[list(canonical.axes)]))

    @property
    def pixel_size(self) -> tuple[float, float]:
        """The height and the width of a pixel, in the unit of the grid's spacing."""
        height, width = np.delete(self.grid.spacing[list(to_canonical(self.grid).axes)], self.axis).tolist()
        return height, width

    @property
    def sides(self) -> tuple[str, str]:
        """The patient's sides at the picture's left and right edge, or empty strings if the image has no geometry."""
        return _SIDES[self.axis] if self.grid.physical else ("", "")

    def stack(self, volume: np.ndarray) -> np.ndarray:
        """Return a view (slices, rows, columns) of an array (z, y, x) on the grid."""
        return np.moveaxis(to_canonical(self.grid).view(volume), self.axis, 0)


def grey_window(image: np.ndarray) -> tuple[float, float]:
    """Return the intensities to show as black and as white. Outliers and a constant background do not count."""
    sample = image.ravel()[:: max(1, image.size // _WINDOW_SAMPLE)]
    sample = sample[np.isfinite(sample)].astype(np.float32)
    low = float(np.percentile(sample, 0.5)) if sample.size else 0
    brighter = sample[sample > low]
    return low, float(np.percentile(brighter, 99.8)) if brighter.size else low + 1


def outlined_png(grey: np.ndarray, outline: np.ndarray) -> bytes:
    """Draw grey values (rows, columns) from 0 to 1 as a PNG, in orange where the booleans `outline` are true."""
    picture = PIL.Image.fromarray(np.where(outline, _OUTLINE, grey.clip(0, 1) * (_OUTLINE - 1)).astype(np.uint8))
    picture.putpalette(_PALETTE)
    content = io.BytesIO()
    picture.save(content, "png")
    return content.getvalue()
