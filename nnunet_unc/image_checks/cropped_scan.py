"""A scan as the checks of its content see it: in one orientation, and without the zeros that nnU-Net crops away."""

import math
from dataclasses import dataclass

import numpy as np

from nnunet_unc.io.images.grid import to_canonical
from nnunet_unc.io.nnunet.readers import Scan

_PROBES = 64
"""Whether a plane is zero is judged from at most this many rows and columns, so that a large scan costs no more."""


@dataclass(frozen=True, eq=False)
class CroppedScan:
    """A view of a scan that does not depend on the axis order of its files. No voxel is copied.

    Attributes:
        channels: The voxels within the box around the non-zero ones, of shape (channels, z, y, x). The axes run to
            inferior, posterior and left; an image without an orientation stays as it is stored.
        spacing: The size of a voxel along (z, y, x), in the unit that nnU-Net's reader and thus the plans have.
        physical: Whether the file has a position and an orientation in millimetres.
    """

    channels: np.ndarray
    spacing: np.ndarray
    physical: bool

    @classmethod
    def of(cls, scan: Scan) -> "CroppedScan":
        """Reorient and crop a scan. A blank one keeps its size."""
        canonical = to_canonical(scan.grid)
        axes = [scan.frame.axes.index(file_axis) for file_axis in canonical.axes]
        flipped = tuple(1 + new for new, old in enumerate(axes) if canonical.flips[new] != scan.frame.flips[old])
        channels = np.flip(scan.channels.transpose(0, *(1 + axis for axis in axes)), flipped)
        box = [_nonzero_range(channels, axis) for axis in (1, 2, 3)]
        spacing = np.abs(np.array(scan.properties["spacing"], float))[axes]
        return cls(channels[:, *box], spacing, scan.grid.physical)

    @property
    def field_of_view(self) -> np.ndarray:
        """The extent of the box along (z, y, x), in the unit of `spacing`."""
        return self.spacing * self.channels.shape[1:]


def spread_indices(size: int, count: int) -> np.ndarray:
    """Return `count` evenly spread indices into an axis of `size`, or all of them if there are no more."""
    count = min(size, count)
    return (2 * np.arange(count) + 1) * size // (2 * count)


def _nonzero_range(channels: np.ndarray, axis: int) -> slice:
    """Find the range along an axis of (channels, z, y, x) outside which all probed voxels are zero."""
    planes = np.moveaxis(channels, axis, 1)
    row_step, column_step = (math.ceil(size / _PROBES) for size in planes.shape[2:])
    occupied = np.flatnonzero(planes[:, :, ::row_step, ::column_step].any(axis=(0, 2, 3)))
    return slice(occupied[0], occupied[-1] + 1) if len(occupied) else slice(None)
