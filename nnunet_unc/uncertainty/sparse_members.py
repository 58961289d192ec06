"""The file members/CASE.npz: each member's probabilities above 0.05, rounded down to steps of 0.005.

For member M and label L (both counted from 0) it holds
    M/L/gaps   uint32   differences between the ascending flat (z, y, x) indices of the stored voxels
    M/L/steps  uint8    the largest k with probability > k * 0.005, so that a threshold at any step is exact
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
"""The probability at which each step begins."""
FLOOR = float(EDGES[FIRST_STEP])
"""Probabilities up to this are not stored."""
_REMEDY = "Delete it and run the command that made it again."


@dataclass(frozen=True)
class SparseMap:
    """One member's stored voxels for one label.

    Attributes:
        indices: the flat (z, y, x) index of each voxel.
        steps: its probability, as `to_steps` gives it.
        wins: whether the label is the member's argmax there, or None unless there are several exclusive classes.
    """

    indices: np.ndarray
    steps: np.ndarray
    wins: np.ndarray | None

    def part(self, where: slice | np.ndarray) -> "SparseMap":
        """Return the voxels that a slice, a boolean array or an array of positions selects."""
        return SparseMap(self.indices[where], self.steps[where], None if self.wins is None else self.wins[where])

    @classmethod
    def join(cls, parts: Sequence["SparseMap"]) -> "SparseMap":
        """Return the parts as one map, with its indices ascending."""
        indices = np.concatenate([part.indices for part in parts])
        wins = [part.wins for part in parts if part.wins is not None]
        joined = cls(indices, np.concatenate([part.steps for part in parts]), np.concatenate(wins) if wins else None)
        return joined.part(np.argsort(indices, kind="stable"))


def to_steps(probabilities: np.ndarray) -> np.ndarray:
    """Return, for each probability, the largest k with probability > `EDGES[k]` as uint8, or 0 if there is none."""
    nearest = np.rint(probabilities * STEPS).astype(np.uint8)
    return np.where(probabilities > EDGES[nearest], nearest, np.maximum(nearest, 1) - 1)


def append_member(file: IO[bytes], member: int, maps: Sequence[SparseMap]) -> None:
    """Add the member with this number to an open file, which may be empty. `maps` has one map for each label."""
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for label, sparse in enumerate(maps):
            arrays = {"gaps": np.diff(sparse.indices, prepend=np.uint32(0)), "steps": sparse.steps}
            if sparse.wins is not None:
                arrays["wins"] = sparse.wins
            for name, array in arrays.items():
                with archive.open(f"{member}/{label}/{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)


class MemberReader:
    """A context manager that reads the members of one case, one label of one member at a time.

    Args:
        file: the path of members/CASE.npz, or an open file with that content.
        shape: the case's (z, y, x) shape.
        name: what error messages call the file.
    """

    def __init__(self, file: Path | IO[bytes], shape: tuple[int, ...], name: Path) -> None:
        self._voxels, self._name = math.prod(shape), name
        with wrap_read_errors(name, _REMEDY):
            self._archive = zipfile.ZipFile(file)
        self._entries = set(self._archive.namelist())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._archive.close()

    def _array(self, name: str, dtype: type[np.generic]) -> np.ndarray:
        """Read an array, after checking its header so that a damaged one cannot ask for any amount of memory."""
        with self._archive.open(f"{name}.npy") as entry:
            np.lib.format.read_magic(entry)
            (length,), _, stored_dtype = np.lib.format.read_array_header_1_0(entry)
            if stored_dtype != dtype or length > self._voxels:
                raise ValueError(f"{name} claims {length} values of {stored_dtype}")
            return np.frombuffer(entry.read(length * stored_dtype.itemsize), dtype, length)

    def read(self, member: int, label: int) -> SparseMap:
        """Return the stored voxels of a member and a label, both counted from 0."""
        name = f"{member}/{label}"
        with wrap_read_errors(self._name, _REMEDY):
            indices = self._array(f"{name}/gaps", np.uint32).cumsum(dtype=np.int64)
            if indices.max(initial=0) >= self._voxels:
                raise ValueError("its voxels lie outside the mask's grid")
            wins = self._array(f"{name}/wins", np.bool_) if f"{name}/wins.npy" in self._entries else None
            return SparseMap(indices, self._array(f"{name}/steps", np.uint8), wins)

    def binarize(self, member: int, thresholds: Sequence[float]) -> Callable[[int], np.ndarray]:
        """Return a function from a label's index to the ascending flat indices of its voxels in a member's mask.

        Those are the voxels above the label's threshold, or with several classes those where it is the argmax.
        """

        def voxels_of(label: int) -> np.ndarray:
            stored = self.read(member, label)
            if stored.wins is not None:
                return stored.indices[stored.wins]
            return stored.indices[stored.steps >= round(thresholds[label] * STEPS)]

        return voxels_of
