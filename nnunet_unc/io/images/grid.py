"""Where voxels lie: boxes within an image, its place in the world, and moving arrays between axis orders.

Arrays are (z, y, x), as SimpleITK and nnU-Net order them. A 2D image is (1, y, x).
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from nnunet_unc.errors import UserError

Box = tuple[slice, ...]
"""For each axis of an image, a slice with a start and a stop. A box may be empty."""


def box_shape(box: Box) -> tuple[int, ...]:
    """Return the number of voxels along each axis of a box."""
    return tuple(part.stop - part.start for part in box)


def whole_box(shape: tuple[int, ...]) -> Box:
    """Return the box that holds all of an image."""
    return tuple(slice(0, size) for size in shape)


def bounding_box(mask: np.ndarray) -> Box:
    """Return the smallest box that holds all true voxels of a boolean image. It is empty if there are none."""
    dimensions = mask.ndim
    box = []
    for _ in range(dimensions):
        occupied = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
        if not len(occupied):
            return (slice(0, 0),) * dimensions
        box.append(slice(int(occupied[0]), int(occupied[-1]) + 1))
        mask = np.logical_or.reduce(mask[box[-1]], axis=0)
    return tuple(box)


def enclosing_box(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that holds all these boxes. Empty ones do not count, and none give one of three axes."""
    filled = [box for box in boxes if all(box_shape(box))] or [(slice(0, 0),) * 3]
    return tuple(
        slice(min(part.start for part in parts), max(part.stop for part in parts))
        for parts in zip(*filled, strict=True)
    )


def shift_box(box: Box, steps: Iterable[int]) -> Box:
    """Move a box by so many voxels along each axis."""
    return tuple(slice(part.start + step, part.stop + step) for part, step in zip(box, steps, strict=True))


MAX_VOXELS = 2**31 - 1
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""From the positions of DICOM and ITK to those of NIfTI and of `Grid`. It is its own inverse."""
TOLERANCE_VOXELS = 0.05
"""How far apart two headers may place the same voxel: above float32 rounding, and far below a visible shift."""


def check_size(shape: tuple[int, ...], what: object) -> None:
    """Refuse a shape that has no voxels or too many. `what` names the image in the message."""
    size = " x ".join(map(str, shape))
    header = "the size, the spacing and its unit (millimetre, micron or metre) in the header"
    if min(shape) < 1:
        raise UserError(f"{what} has {size} voxels, which is too small. Check {header}.")
    if math.prod(shape) > MAX_VOXELS:
        raise UserError(
            f"{what} has {size} voxels; the limit is {MAX_VOXELS:,}. Check {header}, or else split the image."
        )


def reverse_axes(affine: np.ndarray) -> np.ndarray:
    """Turn a 4 x 4 affine that takes indices (x, y, z), as in file headers, into one that takes (z, y, x), or back."""
    return affine[:, [2, 1, 0, 3]]


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of an image.

    Attributes:
        shape: The number of voxels along (z, y, x).
        affine: The 4 x 4 matrix from an index (z, y, x, 1) to a position (right, anterior, superior, 1). For NIfTI it
            is the sform if the header has one, and otherwise the qform.
        physical: Whether positions are in millimetres. They are not for 2D images and TIFF stacks.
        path: The file whose geometry this is.
        native: The header's own geometry fields, so that they are written back without rounding.
        note: What nnunet-unc noted in the header. Other software's descriptions are not kept, since they may name
            the patient.
        other_affines: Where other software places the voxels, if the header can be read in several ways. The usual
            case is a qform that differs from the sform.
        voxel_size: The size of a voxel along (z, y, x), if the header states one that `affine` does not have. An
            sform that was fitted to a template is scaled, while the patient is not.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    physical: bool
    path: Path
    native: Any = field(default=None, repr=False)
    note: str = ""
    other_affines: tuple[np.ndarray, ...] = ()
    voxel_size: tuple[float, ...] | None = None

    @property
    def spacing(self) -> np.ndarray:
        """The size of a voxel along (z, y, x), in millimetres if the grid is physical."""
        return voxel_sizes(self.affine) if self.voxel_size is None else np.array(self.voxel_size)

    @property
    def voxel_ml(self) -> float:
        """The volume of a voxel in millilitres, or NaN if the grid is not physical."""
        if not self.physical:
            return math.nan
        if self.voxel_size is not None:
            return math.prod(self.voxel_size) / 1000
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def __str__(self) -> str:
        def numbers(values: np.ndarray) -> str:
            return "(" + ", ".join(f"{value:z.6g}" for value in values.round(4)) + ")"

        size = " x ".join(map(str, self.shape[::-1]))
        steps = voxel_sizes(self.affine)
        direction = (self.affine[:3, :3] / steps)[:, ::-1].T.ravel()
        return (
            f"size {size}, spacing {numbers(steps[::-1])}, RAS origin {numbers(self.affine[:3, 3])}, "
            f"direction {numbers(direction)}"
        )


@dataclass(frozen=True)
class Reorientation:
    """A way to view an array: its axes are permuted, then flipped, and then cropped.

    Attributes:
        full_shape: The shape of the array that is viewed.
        axes: For each axis of the view, the axis of the full array that it shows.
        flips: For each axis of the view, whether it runs backwards.
        crop: For each axis of the view, the start and stop of the part that is kept, or None to keep all.
    """

    full_shape: tuple[int, ...]
    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)
    crop: tuple[tuple[int, int], ...] | None = None

    @property
    def box(self) -> tuple[tuple[int, int], ...]:
        """The start and stop along each axis of the view, whether or not it is cropped."""
        return self.crop or tuple((0, self.full_shape[axis]) for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the view."""
        return tuple(stop - start for start, stop in self.box)

    @property
    def extent(self) -> dict[int, tuple[int, int]]:
        """The start and stop of the box along each axis of the full array, by the number of that axis."""
        return {
            axis: (self.full_shape[axis] - stop, self.full_shape[axis] - start) if flip else (start, stop)
            for axis, flip, (start, stop) in zip(self.axes, self.flips, self.box, strict=True)
        }

    @property
    def keeps_order(self) -> bool:
        """Whether no axis is permuted or flipped."""
        return self.axes == (0, 1, 2) and not any(self.flips)

    def compose(self, axes: Sequence[int], crop: tuple[tuple[int, int], ...] | None = None) -> "Reorientation":
        """Return this uncropped view, transposed by `axes` and then cropped to `crop`."""
        return Reorientation(
            self.full_shape, tuple(self.axes[a] for a in axes), tuple(self.flips[a] for a in axes), crop
        )

    def view(self, full: np.ndarray) -> np.ndarray:
        """Return the view, of shape `shape`, of an array of shape `full_shape`. Nothing is copied."""
        flipped = np.flip(full.transpose(self.axes), tuple(axis for axis, flip in enumerate(self.flips) if flip))
        return flipped[tuple(slice(*ends) for ends in self.box)]

    def restore(self, viewed: np.ndarray, fill: float = 0) -> np.ndarray:
        """Undo `view`, and return an array of shape `full_shape` that has `fill` outside the box."""
        if self.keeps_order and self.shape == self.full_shape:
            return viewed
        full = np.full(self.full_shape, fill, viewed.dtype)
        self.view(full)[...] = viewed
        return full

    def restore_indices(self, flat: np.ndarray) -> np.ndarray:
        """Turn flat indices into the view into flat indices into the full array."""
        restored = np.zeros(len(flat), np.int64)
        for view_axis in (2, 1, 0):  # one axis at a time, which needs less memory than np.unravel_index
            flat, index = np.divmod(flat, self.shape[view_axis])
            index += self.box[view_axis][0]
            axis = self.axes[view_axis]
            if self.flips[view_axis]:
                index = self.full_shape[axis] - 1 - index
            restored += index * math.prod(self.full_shape[axis + 1 :])
        return restored


def alignment(source: Grid, target: Grid) -> Reorientation:
    """Find the reorientation that shows an array on `source` as one on `target`.

    The two grids must cover the same voxels, and may differ only in the order and direction of their axes. A header
    with one affine may match any affine of a header with several, since it may have been derived from that image by
    software that read the sform or by software that read the qform. If that leaves a choice, the stored order is kept,
    as such software keeps it. Two headers with several affines must agree in their sforms.

    Raises:
        UserError: If the grids do not cover the same voxels.
    """
    pairs = [(source.affine, target.affine)]
    if not source.other_affines:
        pairs += [(source.affine, other) for other in target.other_affines]
    if not target.other_affines:
        pairs += [(other, target.affine) for other in source.other_affines]
    matches = []
    for source_affine, target_affine in pairs:
        match = _same_voxels(np.linalg.solve(source_affine, target_affine), source.shape, target.shape)
        if match is not None:
            matches.append(match)
    if not matches:
        raise UserError(
            f"{source.path} is not on the grid of {target.path}: it has {source}, against {target}. "
            "Resample it to that grid, or correct its header."
        )
    return next((match for match in matches if match.keeps_order), matches[0])


def _same_voxels(
    mapping: np.ndarray, source_shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> Reorientation | None:
    """Return the reorientation that `mapping`, from target to source indices, amounts to, or None if it is none."""
    axes = tuple(int(axis) for axis in np.abs(mapping[:3, :3]).argmax(axis=0))
    flips = tuple(bool(mapping[axis, column] < 0) for column, axis in enumerate(axes))
    if sorted(axes) != [0, 1, 2] or tuple(source_shape[axis] for axis in axes) != target_shape:
        return None
    corners = _corners(target_shape)
    expected = np.where(flips, np.array(target_shape) - 1 - corners, corners)
    if np.abs(apply_affine(mapping, corners)[:, axes] - expected).max() > TOLERANCE_VOXELS:
        return None
    return Reorientation(source_shape, axes, flips)


def _corners(shape: tuple[int, ...]) -> np.ndarray:
    """Return the eight outer corners of an array, as indices of shape (8, 3)."""
    return np.array(list(itertools.product(*[(-0.5, size - 0.5) for size in shape])))


def same_position(affine: np.ndarray, other: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Tell whether two affines put each voxel of an array of `shape` in the same place, within the tolerance."""
    match = _same_voxels(np.linalg.solve(affine, other), shape, shape)
    return match is not None and match.keeps_order


def lattice_indices(source: Grid, target: Grid) -> np.ndarray | None:
    """Relate two grids whose voxels have the same size and centres, although their extents may differ.

    Returns:
        The 4 x 4 matrix of whole numbers from an index of `source` to the index of the same voxel in `target`, or
        None if the voxels of `source` lie off those of `target`.
    """
    corners = _corners(source.shape)
    for affine in (target.affine, *target.other_affines):
        mapping = np.linalg.solve(affine, source.affine)
        rounded = mapping.round()
        steps = np.abs(rounded[:3, :3])
        permutes = (steps.sum(axis=0) == 1).all() and (steps.sum(axis=1) == 1).all()
        if permutes and np.abs(apply_affine(mapping - rounded, corners)).max() <= TOLERANCE_VOXELS:
            return rounded.astype(np.int64)
    return None


def to_orientation(grid: Grid, codes: str) -> Reorientation:
    """Find the reorientation whose axes (z, y, x) run most nearly towards the three sides in `codes`, such as "SAR"."""
    # nibabel gets the axes in the header's order, so that it settles ties as it does for the file itself.
    stored = io_orientation(reverse_axes(grid.affine))[::-1]
    destinations, signs = ornt_transform(stored, axcodes2ornt(codes)).T
    axes = tuple(int(axis) for axis in np.argsort(destinations))
    return Reorientation(grid.shape, axes, tuple(bool(signs[axis] < 0) for axis in axes))


def to_canonical(grid: Grid) -> Reorientation:
    """Find the reorientation whose axes run most nearly to inferior, posterior and the patient's left.

    Each plane of that view, drawn row by row, is in radiological convention. A grid without units stays as it is.
    """
    return to_orientation(grid, "IPL") if grid.physical else Reorientation(grid.shape)
