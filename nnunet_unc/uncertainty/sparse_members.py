"""members/CASE.npz: each member's probabilities above 0.05, rounded down to steps of 0.005.

For member M and label L (both counted from 0) it holds
    M/L/gaps   uint32   differences between the ascending flat (z, y, x) indices of the stored voxels
    M/L/steps  uint8    the largest k with probability > k * 0.005, so that cutting at any step is exact
    M/L/wins   bool     whether L is the member's argmax; only with several exclusive classes
"""

import math
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np

from nnunet_unc.errors import wrap_read_errors
from nnunet_unc.lesions.masks import FIRST_STEP, STEPS

EDGES = (np.arange(STEPS + 1) / STEPS).astype(np.float32)
FLOOR = float(EDGES[FIRST_STEP])
_REMEDY = "Delete it and run the command that made it again."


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


class MemberReader:
    def __init__(self, file: Path | IO[bytes], shape: tuple[int, ...], name: Path) -> None:
        self._voxels, self._name = math.prod(shape), name
        with wrap_read_errors(name, _REMEDY):
            self._archive = zipfile.ZipFile(file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._archive.close()

    def _array(self, name: str, dtype: type[np.generic]) -> np.ndarray:
        with self._archive.open(f"{name}.npy") as entry:
            np.lib.format.read_magic(entry)
            (length,), _, found = np.lib.format.read_array_header_1_0(entry)
            if found != dtype or length > self._voxels:
                raise ValueError(f"{name} claims {length} values of {found}")
            return np.frombuffer(entry.read(length * found.itemsize), dtype, length)

    def read(self, member: int, label: int) -> SparseMap:
        name = f"{member}/{label}"
        with wrap_read_errors(self._name, _REMEDY):
            indices = self._array(f"{name}/gaps", np.uint32).cumsum(dtype=np.int64)
            if indices.max(initial=0) >= self._voxels:
                raise ValueError("its voxels lie outside the mask's grid")
            wins = self._array(f"{name}/wins", np.bool_) if f"{name}/wins.npy" in self._archive.NameToInfo else None
            return SparseMap(indices, self._array(f"{name}/steps", np.uint8), wins)

    def binarize(self, member: int, thresholds: Sequence[float]) -> Callable[[int], np.ndarray]:
        """For a label's index, the voxels that it has in a member: those it wins, or else those above its threshold."""

        def claimed(label: int) -> np.ndarray:
            stored = self.read(member, label)
            return stored.indices[
                stored.steps >= round(thresholds[label] * STEPS) if stored.wins is None else stored.wins
            ]

        return claimed
