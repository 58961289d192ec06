"""All families as one table."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.radiomics.firstorder import firstorder
from nnunet_unc.interpret.radiomics.glcm import glcm
from nnunet_unc.interpret.radiomics.gldm import gldm
from nnunet_unc.interpret.radiomics.glrlm import glrlm
from nnunet_unc.interpret.radiomics.glszm import glszm
from nnunet_unc.interpret.radiomics.groups import Features
from nnunet_unc.interpret.radiomics.ngtdm import ngtdm
from nnunet_unc.interpret.radiomics.shape import shape, shape2d
from nnunet_unc.interpret.radiomics.voxels import BATCH_VOXELS, GreyLevels, Voxels
from nnunet_unc.lesions.components import Components

_TEXTURES = {"glcm": glcm, "gldm": gldm, "glrlm": glrlm, "glszm": glszm, "ngtdm": ngtdm}
HUGE_VOXELS = 2**20
_HUGE_LESIONS = threading.Semaphore(2)
"""Only two threads at a time work on a lesion of more than `HUGE_VOXELS`, so that memory does not grow with them."""


def radiomics_table(
    lesions: Components, images: Mapping[str, np.ndarray], spacing: np.ndarray, bin_width: float, *, planar: bool
) -> pd.DataFrame:
    """Compute PyRadiomics' default features for all lesions of one image.

    Args:
        lesions: the lesions.
        images: each channel's (z, y, x) voxels, by the prefix of its columns.
        spacing: (3,) the size of a voxel along (z, y, x).
        bin_width: the width of a grey level.
        planar: whether the image is 2D, and so gets the shape2D features. A single slice of some thickness is 3D.

    Returns:
        A row for each lesion number, with the shape features and then each channel's intensity and texture.
    """
    tables = []
    for batch in _batches(lesions):
        with _HUGE_LESIONS if len(batch.indices) > HUGE_VOXELS else nullcontext():
            tables.append(_batch_table(Voxels(batch), images, spacing, bin_width, planar=planar))
    return pd.concat(tables).set_axis(pd.RangeIndex(1, len(lesions) + 1))


def _batches(lesions: Components) -> Iterator[Components]:
    """Yield the lesions in order, as many at a time as have `BATCH_VOXELS` together, and a larger one alone."""
    batch_of_lesion = np.zeros(len(lesions), int)
    batch = 0
    filled = 0
    for index, size in enumerate(lesions.sizes.tolist()):
        if filled and filled + size > BATCH_VOXELS:
            batch = batch + 1
            filled = 0
        batch_of_lesion[index] = batch
        filled += size
    for number in range(batch + 1):
        yield lesions.select(batch_of_lesion == number)


def _batch_table(
    voxels: Voxels, images: Mapping[str, np.ndarray], spacing: np.ndarray, bin_width: float, *, planar: bool
) -> pd.DataFrame:
    families: dict[str, Features] = {}
    if planar:
        families["original_shape2D"] = shape2d(voxels, spacing)
    else:
        families["original_shape"] = shape(voxels, spacing)
    for prefix, image in images.items():
        values = image[*voxels.coordinates].astype(float)
        if not np.isfinite(values).all():
            raise UserError("The image holds NaN or infinite values within a lesion. Replace them.")
        grey = GreyLevels.of(voxels, values, bin_width)
        families[f"{prefix}original_firstorder"] = firstorder(grey, values, spacing.prod())
        for family, compute in _TEXTURES.items():
            families[f"{prefix}original_{family}"] = compute(grey)
    columns = {f"{family}_{name}": features[name] for family, features in families.items() for name in features}
    return pd.DataFrame(np.column_stack(list(columns.values())), columns=list(columns))


def lesion_radiomics(
    image: np.ndarray, lesions: np.ndarray, *, spacing: Sequence[float] | None = None, bin_width: float = 25
) -> pd.DataFrame:
    """Compute PyRadiomics' default features for every lesion of an image.

    Args:
        image: the intensities, (z, y, x) or (y, x). They are used as they are.
        lesions: of the same shape, with each lesion's number in its voxels and 0 elsewhere.
        spacing: the size of a voxel along the same axes, in millimetres. By default it is 1.
        bin_width: the width of a grey level, in the unit of `image`. For z-scores, 0.1 suits.

    Returns:
        A row for each lesion number, and a column for each of the 107 features under PyRadiomics' name. An image of
        one slice gets the shape2D features, and so 102. What a tiny lesion does not define is NaN.

    Examples:
        >>> lesions = np.array([[1, 1, 0, 0], [1, 1, 0, 7]])
        >>> lesion_radiomics(np.arange(8).reshape(2, 4), lesions)["original_firstorder_Mean"].to_dict()
        {1: 2.5, 7: 7.0}
    """
    image = np.asarray(image)
    lesions = np.asarray(lesions)
    steps = np.ones(image.ndim) if spacing is None else np.array(spacing, float)
    if image.shape != lesions.shape or image.ndim not in (2, 3) or steps.shape != (image.ndim,):
        raise UserError(
            f"The image and the lesions need one 2D or 3D shape and a spacing for each axis, not {image.shape}, "
            f"{lesions.shape} and {spacing}."
        )
    if not all(0 < value < math.inf for value in (bin_width, *steps)):
        raise UserError(f"The bin width and the spacing must be positive, not {bin_width} and {spacing}.")
    indices = np.flatnonzero(lesions != 0)
    numbers, ranks = np.unique(lesions.ravel()[indices], return_inverse=True)
    if not (np.isfinite(numbers).all() and (numbers > 0).all() and (numbers == numbers.astype(int)).all()):
        raise UserError("The lesions must be numbered with whole numbers from 1, and 0 elsewhere.")
    if image.ndim == 2:
        image = image[None]
        steps = np.insert(steps, 0, 1)
    components = Components(image.shape, indices, ranks + 1)
    table = radiomics_table(components, {"": image}, steps, bin_width, planar=len(image) == 1)
    return table.set_axis(pd.Index(numbers.astype(int), name="lesion"))
