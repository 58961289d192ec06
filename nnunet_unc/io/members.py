"""members/CASE.npz: each member's probabilities above 0.05, rounded down to steps of 0.005.

For member M and label L (both counted from 0) it holds
    M/L/gaps   uint32   differences between the ascending flat (z, y, x) indices of the stored voxels
    M/L/steps  uint8    the largest k with probability > k * 0.005, so that cutting at any step is exact
    M/L/wins   bool     whether L is the member's argmax; only with several exclusive classes
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

STEPS = 200
FIRST_STEP = 10
EDGES = (np.arange(STEPS + 1) / STEPS).astype(np.float32)
FLOOR = float(EDGES[FIRST_STEP])


@dataclass(frozen=True)
class SparseMap:
    """One member's stored voxels for one label."""

    indices: np.ndarray
    steps: np.ndarray
    wins: np.ndarray | None

    def part(self, where: slice | np.ndarray) -> "SparseMap":
        return SparseMap(self.indices[where], self.steps[where], None if self.wins is None else self.wins[where])

    @classmethod
    def join(cls, parts: Sequence["SparseMap"]) -> "SparseMap":
        """The parts as one map, with its indices ascending."""
        indices = np.concatenate([part.indices for part in parts])
        wins = [part.wins for part in parts if part.wins is not None]
        joined = cls(indices, np.concatenate([part.steps for part in parts]), np.concatenate(wins) if wins else None)
        return joined.part(np.argsort(indices, kind="stable"))


def to_steps(probabilities: np.ndarray) -> np.ndarray:
    nearest = np.rint(probabilities * STEPS).astype(np.uint8)
    return nearest - ((probabilities <= EDGES[nearest]) & (nearest > 0))


def append_member(file: IO[bytes], member: int, maps: Sequence[SparseMap]) -> None:
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for label, sparse in enumerate(maps):
            arrays = {"gaps": np.diff(sparse.indices, prepend=np.uint32(0)), "steps": sparse.steps}
            if sparse.wins is not None:
                arrays["wins"] = sparse.wins
            for name, array in arrays.items():
                with archive.open(f"{member}/{label}/{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
