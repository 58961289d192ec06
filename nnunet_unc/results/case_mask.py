"""A case's mask alone, for work that needs none of its probabilities."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.results.result import Result


@dataclass(frozen=True, eq=False)
class CaseMask:
    """The part of a `CaseResult` that is quick to read. For stock nnU-Net's output, the rest takes far longer.

    Attributes:
        name: the case's name.
        mask: its label map (z, y, x), as it is in the folder now.
        grid: the geometry.
        labels: the dataset's labels.
    """

    name: str
    mask: np.ndarray
    grid: Grid
    labels: LabelScheme

    @classmethod
    def read(cls, result: Result, name: str) -> "CaseMask":
        """Read the mask of a finished case."""
        grid = result.grid(name)
        return cls(name, result.dataset.read_mask(result.mask_path(name), grid), grid, result.dataset.labels)
