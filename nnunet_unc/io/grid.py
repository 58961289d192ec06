"""Where voxels lie in the world, and how to move arrays between axis orders.

Arrays are (z, y, x) as SimpleITK and nnU-Net order them; a 2D image is (1, y, x).
"""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.orientations import io_orientation

from nnunet_unc.errors import UserError

MAX_VOXELS = 2**31 - 1
TOLERANCE_VOXELS = 0.05
"""How far two headers may place the same voxel apart: above float32 rounding, far below a visible shift."""


def check_size(shape: tuple[int, ...], what: object) -> None:
    if not 0 < math.prod(shape) <= MAX_VOXELS or min(shape) < 1:
        raise UserError(
            f"{what} claims {' x '.join(map(str, shape))} voxels; the limit is {MAX_VOXELS:,}. "
            "Repair the header, or split the image."
        )


@dataclass(frozen=True, eq=False)
class Grid:
    """An image's geometry. `affine` maps an array index (z, y, x, 1) to RAS, in millimetres if `physical`."""

    shape: tuple[int, ...]
    affine: np.ndarray
    physical: bool
    path: Path
    native: Any = field(default=None, repr=False)
    """The header fields as the file format holds them, so that they are written back without rounding."""
    note: str = ""
    """What nnunet-unc noted in the header. Other software's descriptions are not kept: they may name the patient."""

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        """NaN for images without physical units."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000 if self.physical else math.nan

    def __str__(self) -> str:
        def numbers(values: np.ndarray) -> str:
            return "(" + ", ".join(f"{value + 0:.6g}" for value in values.round(4)) + ")"

        size = " x ".join(map(str, self.shape[::-1]))
        direction = (self.affine[:3, :3] / self.spacing)[:, ::-1].T.ravel()
        return (
            f"size {size}, spacing {numbers(self.spacing[::-1])}, RAS origin {numbers(self.affine[:3, 3])}, "
            f"direction {numbers(direction)}"
        )


@dataclass(frozen=True)
class Reorientation:
    """A view of an array of `full_shape`: axes permuted, then flipped, then cropped to `box`."""

    full_shape: tuple[int, ...]
    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)
    crop: tuple[tuple[int, int], ...] | None = None

    @property
    def box(self) -> tuple[tuple[int, int], ...]:
        return self.crop or tuple((0, self.full_shape[axis]) for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    @property
    def extent(self) -> dict[int, tuple[int, int]]:
        """The box along each axis of the full array."""
        return {
            axis: (self.full_shape[axis] - stop, self.full_shape[axis] - start) if flip else (start, stop)
            for axis, flip, (start, stop) in zip(self.axes, self.flips, self.box, strict=True)
        }

    def compose(self, axes: list[int], crop: tuple[tuple[int, int], ...] | None = None) -> "Reorientation":
        """This uncropped frame, transposed by `axes` and cropped."""
        return Reorientation(
            self.full_shape, tuple(self.axes[a] for a in axes), tuple(self.flips[a] for a in axes), crop
        )

    def view(self, full: np.ndarray) -> np.ndarray:
        flipped = np.flip(full.transpose(self.axes), tuple(axis for axis, flip in enumerate(self.flips) if flip))
        return flipped[tuple(slice(*ends) for ends in self.box)]

    def restore(self, viewed: np.ndarray, fill: float = 0) -> np.ndarray:
        """The inverse of `view`, with `fill` outside the box."""
        if self.axes == (0, 1, 2) and not any(self.flips) and self.shape == self.full_shape:
            return viewed
        full = np.full(self.full_shape, fill, viewed.dtype)
        self.view(full)[...] = viewed
        return full

    def restore_indices(self, flat: np.ndarray) -> np.ndarray:
        """Flat indices into the view, as flat indices into the full array."""
        restored = np.zeros(len(flat), np.int64)
        for axis, flip, (start, _), size in reversed(
            list(zip(self.axes, self.flips, self.box, self.shape, strict=True))
        ):
            flat, index = np.divmod(flat, size)
            index += start
            restored += (self.full_shape[axis] - 1 - index if flip else index) * math.prod(self.full_shape[axis + 1 :])
        return restored


def alignment(source: Grid, target: Grid) -> Reorientation:
    """The frame that shows an array on `source` as one on `target`. Only axis order and flips may differ."""
    mapping = np.linalg.solve(source.affine, target.affine)[:3]  # target index -> source index
    axes = tuple(int(axis) for axis in np.abs(mapping[:, :3]).argmax(axis=0))
    flips = tuple(bool(mapping[axis, column] < 0) for column, axis in enumerate(axes))
    if sorted(axes) == [0, 1, 2] and tuple(source.shape[axis] for axis in axes) == target.shape:
        corners = np.array(list(itertools.product(*[(-0.5, size - 0.5) for size in target.shape])))
        expected = np.where(flips, np.array(target.shape) - 1 - corners, corners)
        found = (corners @ mapping[:, :3].T + mapping[:, 3])[:, axes]
        if np.abs(found - expected).max() <= TOLERANCE_VOXELS:
            return Reorientation(source.shape, axes, flips)
    raise UserError(
        f"{source.path} is not on the grid of {target.path}: it has {source}, against {target}. "
        "Resample it to that grid, or correct its header."
    )


def to_canonical(grid: Grid) -> Reorientation:
    """The frame whose axes run to inferior, posterior and the patient's left, as nearly as the grid allows.

    Each of its planes, drawn row by row, is then in radiological convention. Images without units stay as they are.
    """
    if not grid.physical:
        return Reorientation(grid.shape)
    world_axes, signs = io_orientation(grid.affine).T
    axes = tuple(int(axis) for axis in np.argsort(-world_axes))
    return Reorientation(grid.shape, axes, tuple(bool(signs[axis] > 0) for axis in axes))
