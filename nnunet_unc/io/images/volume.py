"""An image and its geometry as one value."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_unc.io.images.grid import Grid, alignment
from nnunet_unc.io.images.medical import Itk, Nibabel


@dataclass(frozen=True, eq=False)
class Volume:
    """One channel of an image, or a mask, with the grid that says where its voxels lie.

    Attributes:
        voxels: The values, of shape `grid.shape`, which is (z, y, x).
        grid: Their geometry.
    """

    voxels: np.ndarray
    grid: Grid

    @classmethod
    def read(cls, path: Path) -> "Volume":
        """Read a file that belongs to no model, such as an atlas, in the format that its ending names."""
        image_format = Nibabel() if path.name.lower().endswith(Nibabel.endings) else Itk()
        grid = image_format.grid(path)
        return cls(image_format.read(path, grid), grid)

    def aligned_to(self, grid: Grid) -> "Volume":
        """Return a view in the axis order of `grid`, which must cover the same voxels. Nothing is resampled."""
        return Volume(alignment(self.grid, grid).view(self.voxels), grid)
