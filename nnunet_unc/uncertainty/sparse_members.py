"""The file members/CASE.npz: each member's probabilities above 0.05, rounded down to steps of 0.005.

For member M and label L (both counted from 0) it holds
    M/L/runs          uint32   the stored voxels: in turn how many flat (z, y, x) indices are left out and are stored
    M/L/steps         uint8    for each, the largest k with probability > k * 0.005, so that a threshold is exact
    M/L/winning_runs  uint32   the voxels where L is the member's argmax; only with several exclusive classes
A label without any voxels has only the first. Formats 1 and 2 had these in place of the runs:
    M/L/gaps          uint32   the differences between the ascending flat indices of the stored voxels
    M/L/wins          bool     for each of them, whether L is the member's argmax
"""

import math
import shutil
import weakref
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from nnunet_unc.errors import wrap_read_errors
from nnunet_unc.io.nnunet.npz import read_npy_header
from nnunet_unc.lesions.masks import FIRST_STEP, STEPS
from nnunet_unc.lesions.runs import Runs
from nnunet_unc.uncertainty.workspace import Array, discard, temporary_file

FLOOR = float(np.float32(FIRST_STEP / STEPS))
"""Probabilities up to this are not stored."""
_REMEDY = "Delete it and run the command that made it again."


@dataclass(frozen=True)
class SparseMap:
    """One member's stored voxels for one label.

    Attributes:
        indices: the flat (z, y, x) index of each voxel, ascending.
        steps: its probability, as `to_steps` gives it.
    """

    indices: np.ndarray
    steps: np.ndarray


def to_steps(probabilities: Array, xp: Any = np) -> Array:
    """Return, for each float32 probability, the largest k with probability > k / `STEPS` as uint8, or else 0."""
    nearest = xp.round(probabilities * STEPS)
    # The divisor is an array, since CUDA would multiply by a number's reciprocal, which rounds differently.
    edges = nearest / xp.full_like(nearest[:1], STEPS)
    return xp.asarray(xp.where(probabilities > edges, nearest, nearest - 1).clip(0), dtype=xp.uint8)


class MemberWriter:
    """Gathers the members of one case in an unnamed file in `folder`, or else in the system's temporary folder."""

    def __init__(self, folder: Path | None) -> None:
        self._file = temporary_file(self, folder)
        self._archive = zipfile.ZipFile(self._file, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        weakref.finalize(self, discard, self._archive)

    def add(self, member: int, label: int, stored: Runs, steps: np.ndarray, winning: Runs | None) -> None:
        """Add one label of one member, as the module describes. `winning` is None unless classes compete."""
        arrays = {"runs": _lengths(stored)}
        if len(stored) or winning:
            arrays["steps"] = steps
            if winning is not None:
                arrays["winning_runs"] = _lengths(winning)
        for name, array in arrays.items():
            with self._archive.open(f"{member}/{label}/{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)

    def finish(self) -> None:
        """End the adding."""
        self._archive.close()
        self._archive = zipfile.ZipFile(self._file)

    def reader(self, shape: tuple[int, ...]) -> "MemberReader":
        """Open the finished members of a case with this (z, y, x) shape."""
        return MemberReader(self._archive, shape, Path("the members"))

    def save(self, path: Path) -> None:
        """Copy the finished members to a file. No reader may be in use meanwhile."""
        with path.open("wb") as file:
            self._file.seek(0)
            shutil.copyfileobj(self._file, file)


def _lengths(runs: Runs) -> np.ndarray:
    return np.diff(runs.edges, prepend=0).astype(np.uint32)


class MemberReader:
    """A context manager that reads the members of one case, one label of one member at a time.

    Args:
        file: the path of members/CASE.npz, an open file with that content, or such an archive, which is left open.
        shape: the case's (z, y, x) shape.
        name: what error messages call the file.
    """

    def __init__(self, file: Path | IO[bytes] | zipfile.ZipFile, shape: tuple[int, ...], name: Path) -> None:
        self._voxels = math.prod(shape)
        self._name = name
        self._is_borrowed = isinstance(file, zipfile.ZipFile)
        with wrap_read_errors(name, _REMEDY):
            self._archive = file if isinstance(file, zipfile.ZipFile) else zipfile.ZipFile(file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if not self._is_borrowed:
            self._archive.close()

    def _has(self, name: str) -> bool:
        try:
            self._archive.getinfo(f"{name}.npy")
        except KeyError:
            return False
        return True

    def _array(self, name: str, dtype: type[np.generic]) -> np.ndarray:
        """Read an array, after checking its header so that a damaged one cannot ask for any amount of memory."""
        with self._archive.open(f"{name}.npy") as entry:
            (length,), _, stored_dtype = read_npy_header(entry)
            if stored_dtype != dtype or length > 2 * self._voxels:
                raise ValueError(f"{name} claims {length} values of {stored_dtype}")
            return np.frombuffer(entry.read(length * stored_dtype.itemsize), dtype, length)

    def _positions(self, name: str, highest: int) -> np.ndarray:
        positions = self._array(name, np.uint32).cumsum(dtype=np.int64)
        if positions.max(initial=0) > highest:
            raise ValueError("its voxels lie outside the mask's grid")
        return positions

    def _runs(self, name: str) -> Runs:
        return Runs.between(*self._positions(name, self._voxels).reshape(-1, 2).T)

    def read(self, member: int, label: int) -> SparseMap:
        """Return the stored voxels of a member and a label, both counted from 0."""
        name = f"{member}/{label}"
        with wrap_read_errors(self._name, _REMEDY):
            if self._has(f"{name}/gaps"):
                indices = self._positions(f"{name}/gaps", self._voxels - 1)
            else:
                indices = self._runs(f"{name}/runs").indices()
            steps = self._array(f"{name}/steps", np.uint8) if len(indices) else np.zeros(0, np.uint8)
            if len(steps) != len(indices):
                raise ValueError(f"{name} has {len(steps)} probabilities for {len(indices)} voxels")
            return SparseMap(indices, steps)

    def binarize(self, member: int, thresholds: Sequence[float]) -> Callable[[int], Runs]:
        """Return a function from a label's index to its voxels in a member's mask.

        Those are the voxels above the label's threshold, or with several classes those where it is the argmax.
        """

        def voxels_of(label: int) -> Runs:
            name = f"{member}/{label}"
            with wrap_read_errors(self._name, _REMEDY):
                if self._has(f"{name}/winning_runs"):
                    return self._runs(f"{name}/winning_runs")
                wins = self._array(f"{name}/wins", np.bool_) if self._has(f"{name}/wins") else None
            stored = self.read(member, label)
            in_mask = stored.steps >= round(thresholds[label] * STEPS) if wins is None else wins
            return Runs.of_indices(stored.indices[in_mask])

        return voxels_of
