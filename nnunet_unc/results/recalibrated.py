"""A case's maps as a calibration changes them: the probability, and what the conformal bounds add."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunet_unc.calibration.fitted import Bounds, Calibration, volume_guess
from nnunet_unc.io.grid import Grid
from nnunet_unc.results.layout import GENEROUS
from nnunet_unc.results.maps import CaseMaps, binarize_maps
from nnunet_unc.uncertainty.sparse_members import MemberReader


class Recalibrated:
    """Uncertainty stays that of the raw members. `bounded` says whether the calibration's bounds hold for them."""

    def __init__(self, raw: CaseMaps, calibration: Calibration, grid: Grid, *, bounded: bool) -> None:
        self.labels, self._raw, self._fits, self._grid, self._bounded = (
            raw.labels,
            raw,
            calibration.labels,
            grid,
            bounded,
        )
        self._total: np.ndarray | None = None
        self._summing = threading.Lock()

    @property
    def members(self) -> int:
        return self._raw.members

    def _bounds(self, label: str) -> Bounds | None:
        return self._fits[label].bounds if self._bounded else None

    def has(self, kind: str, label: str) -> bool:
        if kind == GENEROUS:
            return (bounds := self._bounds(label)) is not None and bounds.generous_threshold is not None
        return self._raw.has(kind, label)

    def map(self, kind: str, label: str) -> np.ndarray:
        if kind == GENEROUS and (bounds := self._bounds(label)):
            return (self._raw.map("probability", label) >= np.float32(bounds.generous_threshold)).astype(np.uint8)
        if kind != "probability":
            return self._raw.map(kind, label)
        if not self.labels.several_classes:
            return self._alone(label)
        with self._summing:
            if self._total is None:  # the background takes what is left, so only a sum above 1 needs renormalising
                self._total = np.maximum(sum(self._alone(name) for name in self.labels.names), 1)
        return self._alone(label) / self._total

    def _alone(self, label: str) -> np.ndarray:
        return np.stack([self._fits[label].recalibration(plane) for plane in self._raw.map("probability", label)])

    def stored_at(self, kind: str, label: str) -> Path | None:
        return None if kind in ("probability", GENEROUS) else self._raw.stored_at(kind, label)

    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]:
        return binarize_maps(self, self._grid, thresholds)

    def sparse_members(self) -> MemberReader:
        return self._raw.sparse_members()

    def save_members(self, path: Path) -> None:
        self._raw.save_members(path)

    def case_scores(self) -> dict[str, dict[str, float]]:
        scores = self._raw.case_scores()
        for label in (label for label in scores if self._bounds(label)):
            centre, unit = volume_guess(self._raw.map("probability", label))
            margin = math.floor(self._fits[label].bounds.volume_factor * unit + 1e-6)  # type: ignore[union-attr]
            name, voxel = ("ml", self._grid.voxel_ml) if self._grid.physical else ("voxels", 1)
            scores[label] |= {
                f"volume_low_{name}": max(centre - margin, 0) * voxel,
                f"volume_high_{name}": (centre + margin) * voxel,
            }
        return scores
