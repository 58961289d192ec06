"""Slices as a reader expects to see them."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.io.grid import Grid, to_canonical

PLANES = ("axial", "coronal", "sagittal")
"""The name of the slices across each axis."""
_SIDES = (("R", "L"), ("R", "L"), ("A", "P"))
_WINDOW_SAMPLE = 200_000


@dataclass(frozen=True)
class Plane:
    """The slices of a volume in one direction.

    Attributes:
        grid: the volume's geometry.
        axis: the axis that the slices lie across, in the grid's `to_canonical` frame. `PLANES` names each.
    """

    grid: Grid
    axis: int

    @classmethod
    def sharpest(cls, grid: Grid) -> "Plane":
        """Choose the plane in which thick slices were acquired, or the axial one if the voxels are about cubic."""
        spacing = grid.spacing[list(to_canonical(grid).axes)]
        return cls(grid, int(spacing.argmax()) if spacing.max() > 2 * spacing.min() else 0)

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
