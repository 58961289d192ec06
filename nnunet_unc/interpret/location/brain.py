"""A head without its skull. With the skull on, a registration would fit the template's brain to the scalp."""

import itertools
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.foreground import foreground
from nnunet_unc.interpret.location.points import apply_affine
from nnunet_unc.io.images.grid import LPS_TO_RAS, Grid
from nnunet_unc.io.images.medical import Itk
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.results.identity import image_checksums

_SPACING_MM = 2.5
_BORDER = 14  # voxels of background around an image, so that a template that overshoots it is still compared
_BRIDGE_MM = 6
"""Half the width of the tissue bridges between brain and scalp that are cut."""
_CLOSING_MM = 10
_LARGEST_BRAIN_ML = 2150
_MAX_EXTENT_MM = 1000
_FWHM_PER_SIGMA = 2.355


def _isotropic(volume: Volume) -> Volume:
    """Resample a head to a coarse grid along the world's axes, with 0 as the background."""
    grid = volume.grid
    inside = foreground(volume.voxels)
    voxels = np.where(inside, volume.voxels, np.nan).astype(np.float32)
    voxels = np.nan_to_num(voxels - voxels.min(where=inside, initial=0))
    blur = np.sqrt(((_SPACING_MM / grid.spacing) ** 2 - 1).clip(0)) / _FWHM_PER_SIGMA
    voxels = ndimage.gaussian_filter(voxels, blur)
    corners = apply_affine(grid.affine, np.array(list(itertools.product(*[(0, size - 1) for size in grid.shape]))).T)
    extent = np.ptp(corners, axis=1)
    if extent.max() > _MAX_EXTENT_MM:
        raise UserError(f"{grid.path} spans more than {_MAX_EXTENT_MM} mm, so it is no head. Pass --atlas none.")
    affine = np.diag([_SPACING_MM] * 3 + [1])
    affine[:3, 3] = corners.min(axis=1) - _BORDER * _SPACING_MM
    shape = tuple((extent / _SPACING_MM + 2 * _BORDER + 1).astype(int).tolist())
    resampled = ndimage.affine_transform(voxels, np.linalg.solve(grid.affine, affine), output_shape=shape, order=1)
    return Volume(resampled, Grid(shape, affine, physical=True, path=grid.path))


def _depth_mm(mask: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(mask, _SPACING_MM)


def _closed(mask: np.ndarray) -> np.ndarray:
    dilated = _depth_mm(~mask) <= _CLOSING_MM
    return ndimage.binary_fill_holes(_depth_mm(dilated) > _CLOSING_MM)


def _brain_mask(head: np.ndarray) -> np.ndarray:
    """Find the thick body of tissue that is left when thin bridges are cut, then grow it back and close it."""
    depth = _depth_mm(ndimage.binary_fill_holes(head > 0))
    brain_intensity = np.median(head[depth >= depth.max() / 2])
    tissue = head > 0.65 * brain_intensity
    parts, count = ndimage.label(_depth_mm(tissue) > _BRIDGE_MM)
    if not count:
        return tissue
    sizes = np.bincount(parts.ravel())[1:]
    centres = np.array(ndimage.center_of_mass(parts > 0, parts, range(1, count + 1))) * _SPACING_MM
    # The other hemisphere and the cerebellum may have come loose; the neck and the tongue lie farther off.
    is_near = np.linalg.norm(centres - centres[sizes.argmax()], axis=1) < 80
    core = np.isin(parts, np.flatnonzero(is_near & (sizes > 0.03 * sizes.max())) + 1)
    brain = _closed(tissue & (_depth_mm(~core) <= 2 * _BRIDGE_MM))
    whole_head = _closed(head > 0.4 * brain_intensity)
    is_stripped_already = whole_head.sum() < min(brain.sum() / 0.7, _LARGEST_BRAIN_ML * 1000 / _SPACING_MM**3)
    return whole_head if is_stripped_already else brain


def _to_itk(voxels: np.ndarray, grid: Grid, shrink: int) -> sitk.Image:
    """Smooth voxels on an `_isotropic` grid, and keep every `shrink`th along each axis."""
    smooth = ndimage.gaussian_filter(voxels.astype(np.float32), (shrink - 1) / 2.4)[::shrink, ::shrink, ::shrink]
    image = sitk.GetImageFromArray(smooth.T)
    image.SetSpacing([_SPACING_MM * shrink] * 3)
    image.SetOrigin((LPS_TO_RAS @ grid.affine)[:3, 3].tolist())
    image.SetDirection(LPS_TO_RAS[:3, :3].ravel().tolist())
    return image


@dataclass(frozen=True)
class Brain:
    """A head that is roughly stripped of its skull, on a grid of 2.5 mm along the world's axes.

    Attributes:
        image: the intensities, which are 0 outside the brain.
        mask: 1 within the brain, and 0 outside.
    """

    image: Volume
    mask: Volume

    @classmethod
    def of(cls, head: Volume) -> "Brain":
        """Extract the brain from an MR image, with or without its skull."""
        coarse = _isotropic(head)
        mask = _brain_mask(coarse.voxels)
        top = np.percentile(coarse.voxels[mask], 99) if mask.any() else 0  # lesions must not crowd the other bins
        voxels = np.where(mask, coarse.voxels.clip(0, top), 0)
        return cls(Volume(voxels, coarse.grid), Volume(mask.view(np.uint8), coarse.grid))

    @cached_property
    def points(self) -> np.ndarray:
        """The brain's voxels in RAS millimetres, with shape (3, voxels)."""
        return apply_affine(self.mask.grid.affine, np.array(np.nonzero(self.mask.voxels)))

    def itk_image(self, shrink: int) -> sitk.Image:
        """Return the intensities on a grid that is `shrink` times as coarse."""
        return _to_itk(self.image.voxels, self.image.grid, shrink)

    def itk_mask(self, shrink: int, dilation: int) -> sitk.Image:
        """Return the mask, grown by `dilation` voxels, on a grid that is `shrink` times as coarse."""
        mask = ndimage.binary_dilation(self.mask.voxels, iterations=dilation) if dilation else self.mask.voxels
        return _to_itk(mask, self.mask.grid, shrink) > 0.5


def template_checksums(path: Path) -> tuple[str, ...]:
    """Return the checksums of all files of a template."""
    return tuple(image_checksums([path], Itk()))


def open_template(path: Path) -> Brain:
    """Read a template's brain. It is kept in memory for as long as its files do not change."""
    return _read_template(path, template_checksums(path))


@lru_cache(2)
def _read_template(path: Path, checksums: tuple[str, ...]) -> Brain:
    return Brain.of(Volume.read(path))
