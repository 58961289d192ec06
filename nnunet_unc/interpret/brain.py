"""A head without its skull. With the skull on, a registration would fit the template's brain to the scalp."""

import itertools
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.atlas import Volume, apply_affine
from nnunet_unc.interpret.foreground import foreground
from nnunet_unc.io.grid import Grid

LPS = np.diag([-1.0, -1, 1, 1])
_SPACING_MM = 2.5
_BORDER = 14  # voxels of background around an image, so that a template that overshoots it is still compared
_BRIDGE_MM = 6
"""Half the width of the tissue bridges between brain and scalp that are cut."""
_LARGEST_BRAIN_ML = 2150
_MAX_EXTENT_MM = 1000


def _isotropic(volume: Volume) -> Volume:
    """On a coarse grid along the world's axes, with 0 as the background."""
    grid = volume.grid
    voxels = np.where(inside := foreground(volume.voxels), volume.voxels, np.nan).astype(np.float32)
    voxels = np.nan_to_num(voxels - voxels.min(where=inside, initial=0))
    voxels = ndimage.gaussian_filter(voxels, np.sqrt(((_SPACING_MM / grid.spacing) ** 2 - 1).clip(0)) / 2.355)
    corners = apply_affine(grid.affine, np.array(list(itertools.product(*[(0, size - 1) for size in grid.shape]))).T)
    if np.ptp(corners, axis=1).max() > _MAX_EXTENT_MM:
        raise UserError(f"{grid.path} spans more than {_MAX_EXTENT_MM} mm, so it is no head. Pass --atlas none.")
    affine = np.diag([_SPACING_MM] * 3 + [1])
    affine[:3, 3] = corners.min(axis=1) - _BORDER * _SPACING_MM
    shape = tuple((np.ptp(corners, axis=1) / _SPACING_MM + 2 * _BORDER + 1).astype(int).tolist())
    mapping = np.linalg.solve(grid.affine, affine)
    return Volume(
        ndimage.affine_transform(voxels, mapping, output_shape=shape, order=1), Grid(shape, affine, True, grid.path)
    )


def _brain(head: np.ndarray) -> np.ndarray:
    """A rough mask: the thick body of tissue that is left when thin bridges are cut, grown back and closed."""

    def depth(mask: np.ndarray) -> np.ndarray:
        return ndimage.distance_transform_edt(mask, _SPACING_MM)

    def closed(mask: np.ndarray) -> np.ndarray:
        return ndimage.binary_fill_holes(depth(depth(~mask) <= 10) > 10)

    deep = depth(ndimage.binary_fill_holes(head > 0))
    level = np.median(head[deep >= deep.max() / 2])
    tissue = head > 0.65 * level
    parts, count = ndimage.label(depth(tissue) > _BRIDGE_MM)
    if not count:
        return tissue
    sizes = np.bincount(parts.ravel())[1:]
    centres = np.array(ndimage.center_of_mass(parts > 0, parts, range(1, count + 1))) * _SPACING_MM
    # The other hemisphere and the cerebellum may have come loose; the neck and the tongue lie farther off.
    near = np.linalg.norm(centres - centres[sizes.argmax()], axis=1) < 80
    core = np.r_[False, near & (sizes > 0.03 * sizes.max())][parts]
    grown = tissue & (depth(~core) <= 2 * _BRIDGE_MM)
    brain, whole = closed(grown), closed(head > 0.4 * level)
    stripped = whole.sum() < min(brain.sum() / 0.7, _LARGEST_BRAIN_ML * 1000 / _SPACING_MM**3)
    return whole if stripped else brain


def _itk(voxels: np.ndarray, grid: Grid, shrink: int) -> sitk.Image:
    """Of an `_isotropic` volume."""
    smooth = ndimage.gaussian_filter(voxels.astype(np.float32), (shrink - 1) / 2.4)[::shrink, ::shrink, ::shrink]
    image = sitk.GetImageFromArray(smooth.T)
    image.SetSpacing([_SPACING_MM * shrink] * 3)
    image.SetOrigin((LPS @ grid.affine)[:3, 3].tolist())
    image.SetDirection(LPS[:3, :3].ravel().tolist())
    return image


@dataclass(frozen=True)
class Brain:
    """A head without its skull, roughly, on an `_isotropic` grid."""

    image: Volume
    mask: Volume

    @classmethod
    def of(cls, head: Volume) -> "Brain":
        coarse = _isotropic(head)
        mask = _brain(coarse.voxels)
        top = np.percentile(coarse.voxels[mask], 99) if mask.any() else 0  # lesions must not crowd the other bins
        return cls(Volume(coarse.voxels.clip(0, top) * mask, coarse.grid), Volume(mask.view(np.uint8), coarse.grid))

    @cached_property
    def points(self) -> np.ndarray:
        """(3, n): its voxels in RAS millimetres."""
        return apply_affine(self.mask.grid.affine, np.array(np.nonzero(self.mask.voxels)))

    def level(self, shrink: int) -> sitk.Image:
        return _itk(self.image.voxels, self.image.grid, shrink)

    def surroundings(self, shrink: int, voxels: int = 8) -> sitk.Image:
        mask = ndimage.binary_dilation(self.mask.voxels, iterations=voxels) if voxels else self.mask.voxels
        return _itk(mask, self.mask.grid, shrink) > 0.5


@lru_cache(2)
def open_template(path: Path) -> Brain:
    return Brain.of(Volume.read(path))
