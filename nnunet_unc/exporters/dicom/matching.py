"""Which series a case was converted from.

Positions say where a case would lie in a series. They do not say whose series it is: two patients, or two sequences of
one study, can have the same. So the pixels are compared too, and an ambiguous case is refused.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine
from scipy import ndimage

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.exporters.dicom.placement import MisfitError, OtherPlaneError, Placement, place
from nnunet_unc.exporters.dicom.stacks import Stack
from nnunet_unc.io.images import itk
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.images.itk import ITK_FILE_LOCK

MAX_MISMATCH = 1e-4
"""The share of an image's variance that its own series may leave unexplained. A conversion leaves none."""
MAX_RESAMPLED_MISMATCH = 0.02
"""The same for an image that was interpolated. dcm2niix's correction of a head CT leaves 0.002."""
_CLEAR_FACTOR = 4
_ROUNDING = 1e-9
_GIVE_IMAGES = "Give the converted images with --images, so that their pixels can be compared."


def placements_of(grid: Grid, stacks: Sequence[Stack]) -> list[Placement]:
    """Place a case in every stack that it fits. If it fits none, the error gives the cause for the most alike."""
    if not grid.physical:
        raise UserError(f"{grid.path} has no position in millimetres, which DICOM SEG needs. Use --format slicer.")
    placements = []
    misfits = {}
    for stack in stacks:
        try:
            placements.append(place(grid, stack))
        except MisfitError as misfit:
            misfits[stack] = misfit
    if not placements:
        centre = apply_affine(grid.affine, (np.array(grid.shape) - 1) / 2)
        in_plane = [stack for stack in stacks if not isinstance(misfits[stack], OtherPlaneError)]
        nearest = min(in_plane or stacks, key=lambda stack: np.linalg.norm(stack.centre - centre))
        raise UserError(
            f"No series fits {grid.path}. The most alike is {nearest}, but {misfits[nearest]}. Give the whole series "
            "with --source, and predict an image that was converted from it and not moved or resampled since."
        )
    return placements


def choose_by_position(placements: Sequence[Placement], other_cases: Collection[str]) -> Placement:
    """Choose for a case whose image is not available. `other_cases` are those that fit one of the same series."""
    chosen = _of_one_series(placements, f"the position of the case. {_GIVE_IMAGES}")
    if other_cases:
        raise UserError(f"The case {min(other_cases)} lies in {chosen.stack} as well. {_GIVE_IMAGES}")
    if chosen.resampled:
        raise UserError(f"The case may have been resampled from {chosen.stack}, or from another. {_GIVE_IMAGES}")
    return chosen


def compare_pixels(placements: Sequence[Placement], image: np.ndarray) -> dict[Placement, float]:
    """Return each stack's mismatch with `image` (z, y, x). It is infinite if the stack shows another image."""
    return {placement: _mismatch(placement, image) for placement in placements}


def choose_by_pixels(mismatches: Mapping[Placement, float]) -> Placement:
    """Choose the stack whose pixels are the case's voxels but for their scale and offset, from `compare_pixels`."""
    placements = list(mismatches)
    best = min(mismatches.values())
    if math.isinf(best):
        others = f" (as do all {len(placements)} that lie there)" if len(placements) > 1 else ""
        raise UserError(
            f"The case has the position of {placements[0].stack}, but that shows another image{others}. Add the case's "
            "own series to --source. If its image was processed after the conversion, predict the unprocessed one or, "
            "for a folder of nnUNetv2_predict, give it with --images."
        )
    as_good = [placement for placement in placements if mismatches[placement] <= _CLEAR_FACTOR * best + _ROUNDING]
    as_good.sort(key=mismatches.__getitem__)
    return _of_one_series(as_good, "the position and the pixels of the case. Leave only the right one in --source.")


def _of_one_series(placements: Sequence[Placement], shared_and_remedy: str) -> Placement:
    """Return the first placement, unless another is in a different series."""
    first = placements[0]
    for other in placements:
        if other.stack.series != first.stack.series:
            raise UserError(f"Both {first.stack} and {other.stack} have {shared_and_remedy}")
    return first


def _mismatch(placement: Placement, image: np.ndarray) -> float:
    """Return the share of the image's variance that the stack does not explain, or infinity once that is too much.

    Each slice gets a regression line of its own, since DICOM may scale each on its own, as it does for PET.
    """
    slices = placement.to_slices.view(image)
    count = len(placement.frames)
    voxels = [_voxels_at(placement, number, slices) for number in range(count)]
    variation = sum(np.var(plane, dtype=float) for plane in voxels)
    allowed = variation * (MAX_RESAMPLED_MISMATCH if placement.resampled else MAX_MISMATCH)
    read_pixels = lru_cache(1)(_read_pixels)
    unexplained = 0.0
    for number in sorted(range(count), key=lambda number: abs(number - count // 2)):  # a wrong series shows soonest
        frame = placement.frames[number]
        pixels = read_pixels(frame.path)[frame.index][_compared_part(placement, number)]
        unexplained += _residual_variance(voxels[number], pixels)
        if not unexplained <= allowed:
            return math.inf
    return unexplained / variation if variation else 0.0


def _compared_part(placement: Placement, number: int) -> tuple[slice, slice]:
    """Return the rows and columns of a frame that are compared. Resampling mixes its padding into the outer ones."""
    if not placement.resampled:
        return placement.window(number)
    rows, columns = (slice(size // 8, size - size // 8, 2) for size in placement.stack.shape)
    return rows, columns


def _voxels_at(placement: Placement, number: int, slices: np.ndarray) -> np.ndarray:
    """Return the case's intensities (rows, columns) at the pixels of the `_compared_part` of a frame."""
    if not placement.resampled:
        return slices[number]
    indices = np.mgrid[:1, *_compared_part(placement, number)][:, 0] + placement.corners[number][:, None, None]
    return ndimage.map_coordinates(slices, indices, np.float32, order=1, mode="nearest")


def _residual_variance(voxels: np.ndarray, pixels: np.ndarray) -> float:
    """Return the variance of `voxels` about their regression line on `pixels`."""
    y, x = (values.ravel() - values.mean(dtype=float) for values in (voxels, pixels))
    slope = (x @ y) / (x @ x) if x.any() else 0.0
    return float(np.mean((y - slope * x) ** 2))


def _read_pixels(path: Path) -> np.ndarray:
    """Read a file's pixels as (frames, rows, columns). ITK decodes every usual compression without a plugin."""
    with wrap_read_errors(path, "Copy or export the series again."), itk.readable_path(path) as readable, ITK_FILE_LOCK:
        pixels = sitk.GetArrayFromImage(sitk.ReadImage(str(readable), imageIO="GDCMImageIO"))
    return pixels.mean(axis=-1) if pixels.ndim == 4 else pixels
