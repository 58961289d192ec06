"""Shape features, in the unit of the spacing. Slice, Column and Row are the planes across z, y and x.

A lesion's surface is that of marching cubes, summed from a table of the 256 kinds of cube.
"""

import itertools
from functools import cache

import numpy as np
from scipy.spatial.distance import cdist
from skimage.measure import marching_cubes

from nnunet_unc.interpret.radiomics.groups import Features, Groups
from nnunet_unc.interpret.radiomics.voxels import Voxels
from nnunet_unc.metrics.additive import ratio

_FEW_POINTS = 20
_BLOCK_DISTANCES = 2**18
_FULL_CUBE = 255
_CORNERS = np.array([(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)])


@cache
def _triangles() -> np.ndarray:
    """Triangulate each kind of cube. Bit n of a kind says that corner n is in the lesion.

    Returns:
        (kinds, triangles, vertices, axes). Where a kind has fewer triangles, the others have no area.
    """
    table = np.zeros((256, 5, 3, 3))
    for kind in range(1, 128):
        cube = np.zeros((2, 2, 2))
        cube[*_CORNERS.T] = kind >> np.arange(8) & 1
        vertices, faces, *_ = marching_cubes(cube, 0.5, method="lorensen", gradient_direction="ascent")
        table[kind, : len(faces)] = vertices[faces]
        table[255 - kind, : len(faces)] = vertices[faces[:, ::-1]]
    return table


def _cells(voxels: Voxels, corners: np.ndarray) -> tuple[Groups, np.ndarray, np.ndarray]:
    """Find the cubes or squares that have one of their `corners` (corners, 3) in a lesion, but for the full cubes.

    Returns:
        Their lesions, their kinds (cells,), and the array indices of their first corners (cells, 3).
    """
    has_neighbour = cache(lambda *step: voxels.has_neighbour(np.array(step)))
    lesions = []
    kinds = []
    origins = []
    for number, corner in enumerate(corners):  # each cell is listed by the first of its corners that is in the lesion
        kind = np.zeros(len(voxels.lesions.of), np.uint8)
        for bit, step in enumerate((corners - corner).tolist()):
            kind |= has_neighbour(*step).astype(np.uint8) << bit
        listed = (kind % 2**number == 0) & (kind != _FULL_CUBE)
        lesions.append(voxels.lesions.of[listed])
        kinds.append(kind[listed])
        origins.append(voxels.coordinates.T[listed] - corner)
    return Groups(np.concatenate(lesions), voxels.lesions.count), np.concatenate(kinds), np.concatenate(origins)


def area_and_volume(voxels: Voxels, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the area and the volume of each lesion's mesh, in the unit of `spacing`."""
    cubes, kinds, origins = _cells(voxels, _CORNERS)
    a, b, c = np.moveaxis(_triangles() * spacing, 2, 0)
    normals = np.cross(b - a, c - a) / 2
    # Where a cube is ambiguous the mesh has a gap, so the volume depends on the origin. This one is PyRadiomics'.
    origins = (origins - np.array([cubes.min(axis) for axis in origins.T]).T[cubes.of]) * spacing
    volumes = (a * normals).sum(axis=(1, 2))[kinds] + (origins * normals.sum(axis=1)[kinds]).sum(axis=1)
    return cubes.sum(np.linalg.norm(normals, axis=2).sum(axis=1)[kinds]), cubes.sum(volumes) / 3


def perimeter_and_area(voxels: Voxels, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the perimeter and the area of each lesion in an image of one slice, by marching squares.

    Pixels that touch only at a corner get separate outlines.
    """
    squares, kinds, _ = _cells(voxels, _CORNERS[:4])
    _, height, width = spacing
    cut = np.hypot(height, width) / 2
    perimeters, areas = np.zeros((2, 16))
    for kinds_alike, perimeter, area in (
        ([1, 2, 4, 8], cut, 1 / 8),
        ([3, 12], width, 1 / 2),
        ([6, 9], height, 1 / 2),
        ([5, 10], 2 * cut, 2 / 8),
        ([7, 11, 13, 14], cut, 7 / 8),
        ([15], 0, 1),
    ):
        perimeters[kinds_alike] = perimeter
        areas[kinds_alike] = area * height * width
    return squares.sum(perimeters[kinds]), squares.sum(areas[kinds])


def vertices(voxels: Voxels, axes: list[int]) -> tuple[Groups, np.ndarray]:
    """Find the mesh's vertices, which are the centres of the voxel faces that lie open along `axes`.

    Returns:
        Their lesions, and their positions (vertices, 3) in half voxels.
    """
    owners = []
    points = []
    for axis, sign in itertools.product(axes, (-1, 1)):
        step = sign * np.eye(3, dtype=int)[axis]
        exposed = ~voxels.has_neighbour(step)
        owners.append(voxels.lesions.of[exposed])
        points.append(2 * voxels.coordinates.T[exposed] + step)
    return Groups(np.concatenate(owners), voxels.lesions.count), np.concatenate(points)


def diameters(groups: Groups, points: np.ndarray) -> np.ndarray:
    """Return the largest distance between two of the `points` (points, 3) of each group."""

    def distances_from(origins: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points - origins[groups.of], axis=1)

    box_centres = np.array([groups.max(axis) + groups.min(axis) for axis in points.T]).T / 2
    radii = distances_from(box_centres)
    largest_radius = groups.max(radii)[groups.of]
    outermost = np.zeros((groups.count, 3))
    outermost[groups.of[radii == largest_radius]] = points[radii == largest_radius]
    lower_bound = groups.max(distances_from(outermost))
    # Two points are no farther apart than their radii add up to, which rules most of them out.
    remaining = np.flatnonzero(radii + largest_radius > lower_bound[groups.of])
    remaining = remaining[np.argsort(groups.of[remaining], kind="stable")]
    squared = _largest_squared_distance(Groups(groups.of[remaining], groups.count), points[remaining])
    return np.sqrt(np.maximum(lower_bound**2, squared))


def _largest_squared_distance(groups: Groups, points: np.ndarray) -> np.ndarray:
    """Compare every two points of each group. The points are sorted by group."""
    farthest = np.zeros(len(points))
    is_large = groups.sizes > _FEW_POINTS
    for start, size in zip(groups.starts[is_large], groups.sizes[is_large], strict=True):
        members = points[start : start + size]
        step = max(1, _BLOCK_DISTANCES // size)
        for block in range(0, size, step):
            squared = cdist(members[block : block + step], members[block:], "sqeuclidean")
            farthest[start] = max(farthest[start], squared.max())
    # In all the small groups at once, compare each point with the one that comes `lag` places later.
    group_of = np.append(groups.of, -1)
    first = np.flatnonzero(~is_large[groups.of])
    for lag in range(1, _FEW_POINTS):
        first = first[group_of[first + lag] == group_of[first]]
        farthest[first] = np.maximum(farthest[first], np.square(points[first] - points[first + lag]).sum(axis=1))
    return groups.max(farthest)


def _axis_lengths(voxels: Voxels, spacing: np.ndarray) -> np.ndarray:
    """Measure four standard deviations along each principal axis. Returns (3, lesions), from the least to the major."""
    offsets = [voxels.lesions.centred(axis) * step for axis, step in zip(voxels.coordinates, spacing, strict=True)]
    covariance = np.array([[voxels.lesions.mean(a * b) for a in offsets] for b in offsets])
    return 4 * np.sqrt(np.linalg.eigvalsh(covariance.T).clip(0)).T


def shape(voxels: Voxels, spacing: np.ndarray) -> Features:
    """Compute the 14 features for each lesion of a 3D image. `spacing` is the voxel size along (z, y, x)."""
    area, volume = area_and_volume(voxels, spacing)
    least, minor, major = _axis_lengths(voxels, spacing)
    lesions, halves = vertices(voxels, [0, 1, 2])
    points = halves * spacing / 2

    def diameter_across(axis: int) -> np.ndarray:
        """Return each lesion's largest diameter within one plane across `axis`."""
        span = halves[:, axis].max(initial=0) + 2
        planes, plane = np.unique(lesions.of * span + halves[:, axis] + 1, return_inverse=True)
        return Groups(planes // span, lesions.count).max(diameters(Groups(plane, len(planes)), points))

    return {
        "Elongation": ratio(minor, major),
        "Flatness": ratio(least, major),
        "LeastAxisLength": least,
        "MajorAxisLength": major,
        "Maximum2DDiameterColumn": diameter_across(1),
        "Maximum2DDiameterRow": diameter_across(2),
        "Maximum2DDiameterSlice": diameter_across(0),
        "Maximum3DDiameter": diameters(lesions, points),
        "MeshVolume": volume,
        "MinorAxisLength": minor,
        "Sphericity": np.cbrt(36 * np.pi * volume**2) / area,
        "SurfaceArea": area,
        "SurfaceVolumeRatio": ratio(area, volume),
        "VoxelVolume": voxels.lesions.sizes * spacing.prod(),
    }


def shape2d(voxels: Voxels, spacing: np.ndarray) -> Features:
    """Compute the 9 features for each lesion of an image of one slice. The first entry of `spacing` is not used."""
    perimeter, area = perimeter_and_area(voxels, spacing)
    _, minor, major = _axis_lengths(voxels, spacing)
    lesions, halves = vertices(voxels, [1, 2])
    return {
        "Elongation": ratio(minor, major),
        "MajorAxisLength": major,
        "MaximumDiameter": diameters(lesions, halves * spacing / 2),
        "MeshSurface": area,
        "MinorAxisLength": minor,
        "Perimeter": perimeter,
        "PerimeterSurfaceRatio": perimeter / area,
        "PixelSurface": voxels.lesions.sizes * spacing[1:].prod(),
        "Sphericity": 2 * np.sqrt(np.pi * area) / perimeter,
    }
