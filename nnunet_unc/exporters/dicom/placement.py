"""Where the voxels of a case lie in a stack of DICOM slices. Only positions count, and never the order of an array."""

import math
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes

from nnunet_unc.exporters.dicom.stacks import Frame, Stack
from nnunet_unc.io.images.grid import TOLERANCE_VOXELS, Grid, Reorientation

_EDGE_VOXELS = 1.0
"""How far a slice may reach beyond an image that was resampled from it."""


class MisfitError(Exception):
    """A case does not lie on a stack. The message is a clause that gives the cause, and calls the series "it"."""


class OtherPlaneError(MisfitError):
    """Not even the direction and the size of the pixels are those of the case."""


@dataclass(frozen=True, eq=False)
class Placement:
    """A case in a stack.

    Attributes:
        stack: The stack.
        to_slices: Views an array of the case as (slices, rows, columns), in the directions of the stack.
        affine: The 4 x 4 matrix from an index of that view to RAS millimetres.
        frames: The slices of the stack that the case reaches into, in order.
        corners: (frames, 3) the index in that view of each one's first pixel.
        resampled: Whether the case was resampled from a tilted or uneven stack. If not, each of its voxels is a pixel,
            `corners` are whole numbers, and there is a frame for each of its slices.
    """

    stack: Stack
    to_slices: Reorientation
    affine: np.ndarray
    frames: list[Frame]
    corners: np.ndarray
    resampled: bool

    def window(self, number: int) -> tuple[slice, slice]:
        """Return the rows and columns of the frame at `number` that a case covers which was not resampled."""
        _, rows, columns = self.to_slices.shape
        _, top, left = (-self.corners[number]).astype(int)
        return slice(top, top + rows), slice(left, left + columns)


def place(grid: Grid, stack: Stack) -> Placement:
    """Place a case in a stack, by the first affine of its header that fits. A qform may fit where an sform does not.

    Raises:
        MisfitError: If none fits, with the cause for the first.
    """
    misfits = []
    for affine in (grid.affine, *grid.other_affines):
        try:
            return _place(affine, grid.shape, stack)
        except MisfitError as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _place(affine: np.ndarray, shape: tuple[int, ...], stack: Stack) -> Placement:
    to_slices, affine = _turned_to(stack, affine, shape)
    corners = apply_affine(np.linalg.inv(affine), stack.positions)
    try:
        numbers = _frames_of_slices(corners, to_slices.shape, stack, voxel_sizes(affine))
    except MisfitError:
        irregularity = _irregularity(stack)
        is_on_lattice = np.abs(corners - corners.round()).max() <= TOLERANCE_VOXELS
        lacks_slices = is_on_lattice and not corners[:, 1:].round().any()
        if not irregularity or lacks_slices:
            raise
        _require_resampled(corners, to_slices.shape, affine, stack, irregularity)
        return Placement(stack, to_slices, affine, stack.frames, corners, resampled=True)
    frames = [stack.frames[number] for number in numbers]
    return Placement(stack, to_slices, affine, frames, corners[numbers].round(), resampled=False)


def _turned_to(stack: Stack, affine: np.ndarray, shape: tuple[int, ...]) -> tuple[Reorientation, np.ndarray]:
    """Find the view of the case that has the stack's rows and columns, and the affine of that view."""
    steps = np.linalg.solve(affine[:3, :3], stack.steps.T).T
    row_axis, column_axis = np.abs(steps).argmax(axis=1).tolist()
    if row_axis == column_axis:
        raise OtherPlaneError("its slices lie at an angle to those of the case")
    axes = (3 - row_axis - column_axis, row_axis, column_axis)
    directions = affine[:3, axes].T
    signs = np.sign((directions * [stack.normal, *stack.steps]).sum(axis=1))
    to_slices = Reorientation(shape, axes, tuple(bool(sign < 0) for sign in signs))

    whole_steps = np.diag(signs)[1:]
    drift = np.abs(steps[:, axes] - whole_steps) * np.array(to_slices.shape[1:])[:, None]
    if drift.max() > TOLERANCE_VOXELS:
        sizes = np.linalg.norm(stack.steps, axis=1)
        case_sizes = np.linalg.norm(directions[1:], axis=1)
        cosine = np.abs((stack.steps * directions[1:]).sum(axis=1) / sizes / case_sizes).min()
        if np.abs((sizes / case_sizes - 1) * to_slices.shape[1:]).max() > TOLERANCE_VOXELS:
            raise OtherPlaneError(
                "its pixels measure {:.5g} x {:.5g} mm, and those of the case {:.5g} x {:.5g} mm".format(
                    *sizes, *case_sizes
                )
            )
        raise OtherPlaneError(f"its slices are turned by {math.degrees(math.acos(min(cosine, 1))):.2g} degrees")

    turned = np.eye(4)
    turned[:3, :3] = directions.T * signs
    turned[:3, 3] = affine[:3, 3] + np.where(signs < 0, np.array(to_slices.shape) - 1, 0) @ directions
    return to_slices, turned


def _frames_of_slices(corners: np.ndarray, shape: tuple[int, ...], stack: Stack, spacing: np.ndarray) -> np.ndarray:
    """Return the number of the frame that each slice of the case lies on. The case may be a part of the stack."""
    slices = shape[0]
    numbers = np.flatnonzero((corners[:, 0] >= -0.5) & (corners[:, 0] <= slices - 0.5))
    if not len(numbers):
        distance = np.abs(corners[:, 0] - corners[:, 0].clip(0, slices - 1)).min() * spacing[0]
        raise MisfitError(f"its nearest slice lies {distance:.3g} mm from the case")
    nearest = corners[numbers].round()
    offsets = np.abs(corners[numbers] - nearest)
    if offsets.max() > TOLERANCE_VOXELS:
        distance = np.linalg.norm(offsets * spacing, axis=1).max()
        raise MisfitError(f"its pixels lie up to {distance:.3g} mm off the voxels of the case")
    if (nearest[:, 1:] > 0).any() or (nearest[:, 1:] + stack.shape < shape[1:]).any():
        raise MisfitError("the case reaches beyond the edge of its slices")
    if missing := np.setdiff1d(np.arange(slices), nearest[:, 0]).size:
        raise MisfitError(f"it has no image for {missing} of the case's {slices} slices, as when files are missing")
    if len(numbers) > slices:
        raise MisfitError("several of its images lie side by side in one slice of the case")
    return numbers


def _irregularity(stack: Stack) -> str:
    """Say why no upright, evenly spaced image can hold the stack, or return "" if one can."""
    if len(stack.frames) < 2:
        return ""
    depths = stack.positions @ stack.normal
    faults = []
    length = stack.positions[-1] - stack.positions[0]
    sideways = np.linalg.norm(length - (depths[-1] - depths[0]) * stack.normal)
    if sideways > TOLERANCE_VOXELS * np.linalg.norm(stack.steps, axis=1).min():
        faults.append(f"a gantry tilt of {math.degrees(math.atan2(sideways, depths[-1] - depths[0])):.3g} degrees")
    gaps = np.diff(depths)
    if np.abs(depths - np.linspace(depths[0], depths[-1], len(depths))).max() > TOLERANCE_VOXELS * gaps.mean():
        faults.append(f"uneven gaps of {gaps.min():.3g} to {gaps.max():.3g} mm between its slices")
    return " and ".join(faults)


def _require_resampled(
    corners: np.ndarray, shape: tuple[int, ...], affine: np.ndarray, stack: Stack, irregularity: str
) -> None:
    """Refuse a case unless it is an upright, even image that holds all of an irregular stack, as dcm2niix makes it."""
    sideways = np.linalg.norm(np.cross(affine[:3, 0], stack.normal)) * shape[0]
    if shape == (len(stack.frames), *stack.shape) or sideways > TOLERANCE_VOXELS * voxel_sizes(affine).min():
        raise MisfitError(
            f"it has {irregularity}, which the header of the case does not follow (dcm2niix writes a second, "
            "corrected image of such a series, with _Tilt or _Eq in its name)"
        )
    last_voxel = np.subtract(shape, 1)
    end_offset = min(abs(corners[0, 0]), abs(corners[-1, 0] - last_voxel[0]))
    if end_offset > TOLERANCE_VOXELS:
        raise MisfitError(
            f"it has {irregularity}, and the header of the case puts its outer slices "
            f"{end_offset * voxel_sizes(affine)[0]:.3g} mm from those of the series"
        )
    far_corners = corners + np.subtract((1, *stack.shape), 1)
    if (corners < -_EDGE_VOXELS).any() or (far_corners > last_voxel + _EDGE_VOXELS).any():
        raise MisfitError(f"it has {irregularity}, and the case holds only a part of it")
