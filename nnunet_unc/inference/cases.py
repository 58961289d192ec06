"""One case's maps and members, whether just predicted or stored, and the one way from them to its lesions."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nnunet_unc.inference.storage import Workspace
from nnunet_unc.inference.stored import combine_case
from nnunet_unc.io import members as sparse
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.results import Predictions, ResultFolder, StockFolder
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import LesionOptions, cut_slabs, lesions_of
from nnunet_unc.lesions.uncertainty import Assessment, assess


class CaseMaps(Protocol):
    """`Prediction` and `StoredCase`."""

    labels: LabelScheme

    @property
    def members(self) -> int: ...
    def has(self, kind: str, label: str) -> bool: ...
    def map(self, kind: str, label: str) -> np.ndarray: ...
    def claims(self, threshold: float) -> list[np.ndarray]: ...
    def sparse_members(self) -> sparse.MemberReader: ...
    def save_members(self, path: Path) -> None: ...
    def between_fold_share(self) -> dict[str, float]: ...


class StoredCase:
    """A finished case of a result folder."""

    def __init__(self, folder: ResultFolder, case: str, grid: Grid) -> None:
        self.labels, self.folder, self.case, self._grid = folder.dataset.labels, folder, case, grid
        self.record: dict[str, Any] = folder.require(case)

    @property
    def members(self) -> int:
        return len(self.record["inputs"]["members"])

    def has(self, kind: str, label: str) -> bool:
        return self.folder.map_path(kind, label, self.case).is_file()

    def map(self, kind: str, label: str) -> np.ndarray:
        return self.folder.format.read(self.folder.map_path(kind, label, self.case), self._grid)

    def claims(self, threshold: float) -> list[np.ndarray]:
        maps = (self.map("probability", label) for label in self.labels.names)
        return cut_slabs(Workspace().regroup(maps, (len(self.labels.names), *self._grid.shape)), self.labels, threshold)

    def sparse_members(self) -> sparse.MemberReader:
        path = self.folder.members_path(self.case)
        return sparse.MemberReader(path, self._grid.shape, path)

    def save_members(self, path: Path) -> None:
        shutil.copyfile(self.folder.members_path(self.case), path)

    def between_fold_share(self) -> dict[str, float]:
        return {label: np.nan if share is None else share for label, share in self.record["between_fold_share"].items()}


def open_case(folder: Predictions, case: str, grid: Grid) -> CaseMaps:
    """`grid` is that of the case's mask. A stock case is an ensemble of one."""
    if isinstance(folder, ResultFolder):
        return StoredCase(folder, case, grid)
    assert isinstance(folder, StockFolder)
    folder.require(case)
    return combine_case([folder], case, grid, "probabilities", None)


def assess_label(maps: CaseMaps, mask: np.ndarray, label: str, grid: Grid, options: LesionOptions) -> Assessment:
    """The lesions that `mask` has of a label, against the members cut with `options`."""

    def members() -> Iterator[Components]:
        with maps.sparse_members() as stored:
            for member in range(maps.members if maps.members > 1 else 0):
                yield lesions_of(stored.claims(member, options.cut), label, grid.shape, maps.labels, options)

    lesions = Components.of_mask(maps.labels.mask(mask, label), options.connectivity)
    return assess(lesions, members, grid, options.connectivity)
