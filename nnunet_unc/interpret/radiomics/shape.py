"""Shape features, in the unit of the spacing. Slice, Column and Row are the planes across z, y and x."""

import numpy as np

from nnunet_unc.interpret.groups import Features, Groups
from nnunet_unc.interpret.radiomics import mesh
from nnunet_unc.interpret.radiomics.voxels import Voxels
from nnunet_unc.metrics.additive import ratio


def _axis_lengths(voxels: Voxels, spacing: np.ndarray) -> np.ndarray:
    """Measure four standard deviations along each principal axis. Returns (3, lesions), from the least to the major."""
    offsets = [voxels.lesions.centred(axis) * step for axis, step in zip(voxels.coordinates, spacing, strict=True)]
    covariance = np.array([[voxels.lesions.mean(a * b) for a in offsets] for b in offsets])
    return 4 * np.sqrt(np.linalg.eigvalsh(covariance.T).clip(0)).T


def shape(voxels: Voxels, spacing: np.ndarray) -> Features:
    """Compute the 14 features for each lesion of a 3D image. `spacing` is the voxel size along (z, y, x)."""
    area, volume = mesh.area_and_volume(voxels, spacing)
    least, minor, major = _axis_lengths(voxels, spacing)
    lesions, halves = mesh.vertices(voxels, [0, 1, 2])
    points = halves * spacing / 2

    def diameter_across(axis: int) -> np.ndarray:
        """Return each lesion's largest diameter within one plane across `axis`."""
        span = halves[:, axis].max(initial=0) + 2
        planes, plane = np.unique(lesions.of * span + halves[:, axis] + 1, return_inverse=True)
        return Groups(planes // span, lesions.count).max(mesh.diameters(Groups(plane, len(planes)), points))

    return {
        "Elongation": ratio(minor, major),
        "Flatness": ratio(least, major),
        "LeastAxisLength": least,
        "MajorAxisLength": major,
        "Maximum2DDiameterColumn": diameter_across(1),
        "Maximum2DDiameterRow": diameter_across(2),
        "Maximum2DDiameterSlice": diameter_across(0),
        "Maximum3DDiameter": mesh.diameters(lesions, points),
        "MeshVolume": volume,
        "MinorAxisLength": minor,
        "Sphericity": np.cbrt(36 * np.pi * volume**2) / area,
        "SurfaceArea": area,
        "SurfaceVolumeRatio": ratio(area, volume),
        "VoxelVolume": voxels.lesions.sizes * spacing.prod(),
    }


def shape2d(voxels: Voxels, spacing: np.ndarray) -> Features:
    """Compute the 9 features for each lesion of an image of one slice. The first entry of `spacing` is not used."""
    perimeter, area = mesh.perimeter_and_area(voxels, spacing)
    _, minor, major = _axis_lengths(voxels, spacing)
    lesions, halves = mesh.vertices(voxels, [1, 2])
    return {
        "Elongation": ratio(minor, major),
        "MajorAxisLength": major,
        "MaximumDiameter": mesh.diameters(lesions, halves * spacing / 2),
        "MeshSurface": area,
        "MinorAxisLength": minor,
        "Perimeter": perimeter,
        "PerimeterSurfaceRatio": perimeter / area,
        "PixelSurface": voxels.lesions.sizes * spacing[1:].prod(),
        "Sphericity": 2 * np.sqrt(np.pi * area) / perimeter,
    }
