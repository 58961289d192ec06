"""Real lesions from low to high along size, and along features at a similar size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.interpret.glossary import describe
from nnunet_unc.interpret.regression.design_matrix import DesignMatrix
from nnunet_unc.io.images.planes import Plane, grey_window
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.runtime.parallel import run_all

VOXELS = "voxels"
"""The name of the gallery along size."""
_FEATURES = 4
_LESIONS = 6
_FIELD_VOXELS = 32
_SIMILAR_SIZE = (0.5, 0.8)
"""The quantiles of size between which a feature's lesions lie. Smaller ones would show too few pixels."""


@dataclass(frozen=True)
class Crop:
    """A lesion's largest slice.

    Attributes:
        image: (rows, columns) grey values, with 0 as black and 1 as white.
        mask: the same shape, true within the lesion.
        aspect: a pixel's height over its width.
    """

    image: np.ndarray
    mask: np.ndarray
    aspect: float


@dataclass(frozen=True)
class Exhibit:
    """One picture of a gallery: the lesion `lesion` of `case`, with its `value` of the feature and of the `target`."""

    crop: Crop
    value: float
    target: float
    case: str
    lesion: int


def galleries(
    rows: DesignMatrix,
    features: Sequence[str],
    target: str,
    read_case: Callable[[str], tuple[Volume, np.ndarray]],
    workers: int,
) -> dict[str, list[Exhibit]]:
    """Pick lesions that are evenly spaced in rank, so that they are not picked to please, and cut them out.

    Args:
        rows: the lesions.
        features: the features to show, the most important first. Those of the patient cannot be seen, and are skipped.
        target: the column of `rows.measures` that is explained.
        read_case: gives a case's image, and the lesion numbers (z, y, x) on the same grid.
        workers: the number of threads.

    Returns:
        The exhibits from low to high: first for `VOXELS`, then by feature.
    """
    sizes = rows.measures.loc[rows.measures[target].notna(), VOXELS]
    similar = sizes.index[sizes.between(*sizes.quantile(_SIMILAR_SIZE))]
    chosen = {VOXELS: _evenly_ranked(sizes)}
    for feature in [name for name in features if describe(name).family != "patient"][:_FEATURES]:
        values = rows.features.loc[similar, feature].dropna()
        if describe(feature).family == "location":  # it is 0 for the lesions of other structures
            values = values[values > 0]
        if values.nunique() > 1:
            chosen[feature] = _evenly_ranked(values)
    wanted = sorted({key for values in chosen.values() for key in values.index})

    def crop_case(case: str) -> dict[int, Crop]:
        image, numbers = read_case(case)
        plane = Plane.sharpest(image.grid)
        (black, white) = grey_window(image.voxels)
        crops = {}
        for number in [number for name, number in wanted if name == case]:
            mask = plane.stack(numbers) == number
            window = _window(mask, np.array(plane.pixel_size))
            grey = (plane.stack(image.voxels)[window] - black) / (white - black)
            crops[number] = Crop(grey, mask[window].copy(), aspect=plane.pixel_size[0] / plane.pixel_size[1])
        return crops

    cases = sorted({case for case, _ in wanted})
    crops = dict(zip(cases, run_all(crop_case, cases, workers), strict=True))
    return {
        feature: [
            Exhibit(crops[case][lesion], value, rows.measures.loc[(case, lesion), target], case, lesion)
            for (case, lesion), value in values.items()
        ]
        for feature, values in chosen.items()
    }


def _evenly_ranked(values: pd.Series) -> pd.Series:
    ranks = np.linspace(0.02, 0.98, _LESIONS) * (len(values) - 1)
    return values.sort_values(kind="stable").iloc[np.unique(ranks.round().astype(int))]


def _window(mask: np.ndarray, pixel_size: np.ndarray) -> tuple[int | slice, ...]:
    """Index a square around the largest slice of a lesion's `mask` (slices, rows, columns)."""
    largest = int(np.count_nonzero(mask, axis=(1, 2)).argmax())
    pixels = np.argwhere(mask[largest])
    first = pixels.min(axis=0)
    last = pixels.max(axis=0)
    field_mm = max(_FIELD_VOXELS * pixel_size.min(), 1.3 * ((last - first + 1) * pixel_size).max())
    spans = np.minimum(np.ceil(field_mm / pixel_size), mask.shape[1:]).astype(int)
    starts = ((first + last + 1 - spans) // 2).clip(0, mask.shape[1:] - spans)
    return largest, *map(slice, starts, starts + spans)
