"""Dice and volumes of one label in one case."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Overlap:
    """Voxel counts, and the volume of a voxel (NaN for images without physical units)."""

    predicted: int
    reference: int
    both: int
    voxel_ml: float

    @classmethod
    def of(cls, predicted: np.ndarray, reference: np.ndarray, voxel_ml: float) -> "Overlap":
        mine, theirs, both = (int(np.count_nonzero(mask)) for mask in (predicted, reference, predicted & reference))
        return cls(mine, theirs, both, voxel_ml)

    @property
    def dice(self) -> float:
        """As in nnU-Net, NaN if both masks are empty, and 0 if only one is."""
        total = self.predicted + self.reference
        return 2 * self.both / total if total else math.nan

    @property
    def avd_voxels(self) -> int:
        return abs(self.predicted - self.reference)

    @property
    def avd_ml(self) -> float:
        """Absolute volume difference."""
        return self.avd_voxels * self.voxel_ml
