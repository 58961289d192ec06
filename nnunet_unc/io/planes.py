"""Slices as a reader expects to see them."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.io.grid import Grid, to_canonical

PLANES = ("axial", "coronal", "sagittal")
_SIDES = (("R", "L"), ("R", "L"), ("A", "P"))


@dataclass(frozen=True)
class Plane:
    """The slices across one axis of a grid's `to_canonical` frame."""

    grid: Grid
    axis: int

    @classmethod
    def sharpest(cls, grid: Grid) -> "Plane":
        """Across thick slices if there are any, else axial."""
        spacing = grid.spacing[list(to_canonical(grid).axes)]
        return cls(grid, int(spacing.argmax()) if spacing.max() > 2 * spacing.min() else 0)

    @property
    def pixel_size(self) -> tuple[float, float]:
        """Height and width."""
        height, width = np.delete(self.grid.spacing[list(to_canonical(self.grid).axes)], self.axis).tolist()
        return height, width

    @property
    def sides(self) -> tuple[str, str]:
        """What lies at the picture's left and right edge, if the image knows."""
        return _SIDES[self.axis] if self.grid.physical else ("", "")

    def stack(self, volume: np.ndarray) -> np.ndarray:
        """A view (slice, row, column) of an array on the grid."""
        return np.moveaxis(to_canonical(self.grid).view(volume), self.axis, 0)


def grey_window(image: np.ndarray) -> tuple[float, float]:
    """The intensities to show as black and white."""
    sample = image.ravel()[:: max(1, image.size // 200_000)]
    sample = sample[np.isfinite(sample)].astype(np.float32)
    low = float(np.percentile(sample, 0.5)) if sample.size else 0
    brighter = sample[sample > low]
    return low, float(np.percentile(brighter, 99.8)) if brighter.size else low + 1
