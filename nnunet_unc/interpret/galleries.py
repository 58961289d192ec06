"""Real lesions from low to high along a feature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunet_unc.interpret.design_matrix import DesignMatrix
from nnunet_unc.interpret.features import Extractor
from nnunet_unc.interpret.glossary import describe
from nnunet_unc.io.planes import Plane, grey_window
from nnunet_unc.parallel import run_all
from nnunet_unc.results.result import Result

_FEATURES, _LESIONS, _FIELD_VOXELS = 5, 7, 40


@dataclass(frozen=True)
class Tile:
    """A lesion's largest slice, with grey values from 0 to 1."""

    image: np.ndarray
    mask: np.ndarray
    aspect: float
    value: float
    target: float
    case: str
    lesion: int


def galleries(
    rows: DesignMatrix,
    leading: Sequence[str],
    target: str,
    label: str,
    folders: Mapping[str, Result],
    extractor: Extractor,
    workers: int,
) -> dict[str, list[Tile]]:
    """The lesions are evenly spaced in rank, so that they are not picked to please. `folders` is by split."""
    chosen = {}
    for feature in [name for name in leading if describe(name)[0] != "patient"][:_FEATURES]:
        values = rows.features[feature][rows.measures[target].notna()].dropna().sort_values(kind="stable")
        values = values[values > 0] if describe(feature)[0] == "location" else values
        ranks = np.linspace(0.02, 0.98, _LESIONS) * (len(values) - 1)
        chosen[feature] = values.iloc[np.unique(ranks.round().astype(int))]
    wanted = sorted({key for values in chosen.values() for key in values.index})

    def cut(name: str) -> dict[tuple[str, int], tuple[np.ndarray, np.ndarray, float]]:
        case = folders[rows.measures.loc[name, "split"].iloc[0]].case(name)
        plane, image = Plane.sharpest(case.grid), extractor.channels(name, case.grid)[extractor.channel]
        numbers, (low, high) = plane.stack(case.assessment(label).lesions.components.volume()), grey_window(image)
        crops = {}
        for key in (key for key in wanted if key[0] == name):
            index = np.bincount(np.nonzero(numbers == key[1])[0]).argmax()
            pixels, size = np.array(np.nonzero(numbers[index] == key[1])), np.array(plane.pixel_size)
            field = max(_FIELD_VOXELS * size.min(), 1.3 * ((np.ptp(pixels, axis=1) + 1) * size).max())
            spans = np.minimum(np.ceil(field / size), numbers.shape[1:]).astype(int)
            starts = ((pixels.min(axis=1) + pixels.max(axis=1) + 1 - spans) // 2).clip(0, numbers.shape[1:] - spans)
            window: Any = (index, *map(slice, starts, starts + spans))
            crops[key] = (plane.stack(image)[window] - low) / (high - low), numbers[window] == key[1], size[0] / size[1]
        return crops

    crops = {k: crop for own in run_all(cut, sorted({name for name, _ in wanted}), workers) for k, crop in own.items()}
    return {
        feature: [Tile(*crops[key], value, rows.measures.loc[key, target], *key) for key, value in values.items()]
        for feature, values in chosen.items()
    }
