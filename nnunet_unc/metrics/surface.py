"""Normalised surface distance (NSD) and the 95th percentile Hausdorff distance (HD95), weighted by surface area.

A surface element is a cube of 2 x 2 x 2 neighbouring voxels of which some, but not all, are in the mask. It lies at
the corner that they share, and its area is that of the triangles that marching cubes draws in it. In 2D it is a square
of 2 x 2 pixels, and has a length. These are the definitions of DeepMind's package `surface-distance`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import bounding_box, enclosing_box

HAUSDORFF_QUANTILE = 0.95
_REACH = 3
"""The other surface is first looked for within this many voxels along each axis, which is cheaper than a KD-tree."""


@dataclass(frozen=True)
class SurfaceScores:
    """How close two masks' surfaces are.

    Attributes:
        nsd: the share of both surfaces' area that lies within the tolerance of the other surface, from 0 to 1.
        hd95_mm: the smallest distance from the other surface within which 95% of each surface's area lies.
    """

    nsd: float
    hd95_mm: float


def surface_scores(
    predicted: np.ndarray, reference: np.ndarray, spacing: Sequence[float] | np.ndarray, tolerance_mm: float
) -> SurfaceScores:
    """Compare the surfaces of two masks. The outside of the image counts as background.

    Args:
        predicted, reference: binary masks (z, y, x). A single slice (1, y, x) is a 2D image, and has contours.
        spacing: the voxel size (z, y, x) in millimetres.
        tolerance_mm: the largest distance at which NSD counts two surfaces as agreeing.

    Returns:
        NSD and HD95. If one mask is empty, NSD is 0 and HD95 is infinite. If both are, both are NaN, as Dice is.
    """
    predicted = np.asarray(predicted, bool)
    reference = np.asarray(reference, bool)
    spacing = np.asarray(spacing, float)
    if predicted.ndim != 3 or predicted.shape != reference.shape:
        raise UserError(f"The masks need one shape (z, y, x), not {predicted.shape} and {reference.shape}.")
    if spacing.shape != (3,) or not (np.isfinite(spacing) & (spacing > 0)).all():
        raise UserError(f"The spacing must be three positive numbers (z, y, x), not {spacing}.")
    if not 0 <= tolerance_mm < math.inf:
        raise UserError(f"The surface tolerance must be a finite distance of at least 0 mm, not {tolerance_mm}.")
    if len(predicted) == 1:
        predicted = predicted[0]
        reference = reference[0]
        spacing = spacing[1:]

    boxes = [bounding_box(mask) for mask in (predicted, reference) if mask.any()]
    if not boxes:
        return SurfaceScores(nsd=math.nan, hd95_mm=math.nan)
    if len(boxes) == 1:
        return SurfaceScores(nsd=0.0, hd95_mm=math.inf)
    box = enclosing_box(boxes)
    area_of_kind = _element_areas(spacing)
    first = _Surface.of_mask(predicted[box], area_of_kind)
    second = _Surface.of_mask(reference[box], area_of_kind)

    close_area = 0.0
    hd95_mm = 0.0
    for source, target in ((first, second), (second, first)):
        distances = _distances(source, target, spacing)
        close_area += source.areas[distances <= tolerance_mm].sum()
        quantile = np.quantile(distances, HAUSDORFF_QUANTILE, weights=source.areas, method="inverted_cdf")
        hd95_mm = max(hd95_mm, float(quantile))
    return SurfaceScores(nsd=float(close_area / (first.areas.sum() + second.areas.sum())), hd95_mm=hd95_mm)


@cache
def _triangles() -> np.ndarray:
    """Return the triangles in each kind of unit cube as (kind, triangle, vertex, axis), padded with points.

    Bit 4z + 2y + x of a kind says that corner (z, y, x) is in the mask. Where a cube can be drawn in two ways, the
    surface encloses the minority of its corners, or the mask's corners if there are four of each.
    """
    from skimage.measure import marching_cubes  # slow to import, and only `report` needs it

    triangles = np.zeros((256, 5, 3, 3))
    for kind in range(1, 255):
        corners = (kind >> np.arange(8) & 1).reshape(2, 2, 2)
        if corners.sum() > 4:
            corners = 1 - corners
        vertices, faces, *_ = marching_cubes(corners, 0.5, method="lorensen")
        triangles[kind, : len(faces)] = vertices[faces]
    return triangles


def _element_areas(spacing: np.ndarray) -> np.ndarray:
    """Return the area of each of the 256 kinds of cube or, for a 2D spacing, the length of the 16 kinds of square."""
    if len(spacing) == 2:  # A contour's length is the area of a wall of height 1 that stands on it.
        squares = np.arange(16)
        return _element_areas(np.array([1, *spacing]))[squares << 4 | squares]
    a, b, c = np.moveaxis(_triangles() * spacing, 2, 0)
    return np.linalg.norm(np.cross(b - a, c - a), axis=2).sum(axis=1) / 2


@dataclass(frozen=True)
class _Surface:
    """A mask's surface elements.

    Attributes:
        is_element: an image of the voxels' corners, true on the surface, which keeps `_REACH` away from its edges.
        indices: (elements,) flat indices into that image.
        areas: (elements,) in square millimetres, or lengths in millimetres in 2D.
    """

    is_element: np.ndarray
    indices: np.ndarray
    areas: np.ndarray

    @classmethod
    def of_mask(cls, mask: np.ndarray, area_of_kind: np.ndarray) -> "_Surface":
        """Find the elements of a 2D or 3D mask, given `_element_areas`."""
        padded = np.zeros(np.add(mask.shape, 2 * _REACH + 1), np.uint8)
        padded[(slice(_REACH + 1, -_REACH),) * mask.ndim] = mask
        kinds = padded.ravel()
        # Each pass doubles the corners that a kind describes: from voxels to edges, to squares, and to cubes.
        for stride, factor in zip(padded.strides[::-1], (2, 4, 16), strict=False):
            kinds[:-stride] += kinds[stride:] * factor
        is_element = (kinds != 0) & (kinds != len(area_of_kind) - 1)
        indices = np.flatnonzero(is_element)
        return cls(is_element.reshape(padded.shape), indices, area_of_kind[kinds[indices]])

    def coordinates(self, indices: np.ndarray) -> np.ndarray:
        """Turn flat indices into array indices, with shape (elements, axes)."""
        return np.column_stack(np.unravel_index(indices, self.is_element.shape))


def _distances(source: _Surface, target: _Surface, spacing: np.ndarray) -> np.ndarray:
    """Return the distance in millimetres from each element of `source` to the nearest element of `target`.

    Distances come from whole steps times the spacing, so that one of exactly the tolerance is not rounded past it.
    """
    from scipy.spatial import KDTree  # slow to import, and only `report` needs it

    distances = np.empty(len(source.indices))
    pending = np.arange(len(source.indices))
    is_target = target.is_element.ravel()

    steps = np.argwhere(np.ones((2 * _REACH + 1,) * len(spacing))) - _REACH
    lengths = np.linalg.norm(steps * spacing, axis=1)
    flat_steps = steps @ target.is_element.strides
    # From this length on, a step beyond the reach could be shorter.
    limit = (_REACH + 1) * spacing.min()
    for length in np.unique(lengths[lengths < limit]):
        arrived = is_target[flat_steps[lengths == length, None] + source.indices[pending]].any(axis=0)
        distances[pending[arrived]] = length
        pending = pending[~arrived]
        if not len(pending):
            return distances

    starts = source.coordinates(source.indices[pending])
    ends = target.coordinates(target.indices)
    _, nearest = KDTree(ends * spacing, leafsize=32, balanced_tree=False, compact_nodes=False).query(starts * spacing)
    distances[pending] = np.linalg.norm((ends[nearest] - starts) * spacing, axis=1)
    return distances
