"""One case's maps and members, whether just predicted or stored, and the one way from them to its lesions."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.masks import binarize_slabs, lesions_of
from nnunet_unc.results.folder import Predictions, ResultFolder, StockFolder, record_table
from nnunet_unc.results.stored import combine_case
from nnunet_unc.uncertainty import sparse_members as sparse
from nnunet_unc.uncertainty.lesion_measures import Assessment, assess
from nnunet_unc.uncertainty.storage import Workspace


class CaseMaps(Protocol):
    """`Prediction`, `StoredCase` and `Recalibrated`."""

    labels: LabelScheme

    @property
    def members(self) -> int: ...
    def has(self, kind: str, label: str) -> bool: ...
    def map(self, kind: str, label: str) -> np.ndarray: ...
    def stored_at(self, kind: str, label: str) -> Path | None: ...
    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]: ...
    def sparse_members(self) -> sparse.MemberReader: ...
    def save_members(self, path: Path) -> None: ...
    def case_scores(self) -> dict[str, dict[str, float]]:
        """For each label, the columns of cases.csv that do not depend on the mask."""


def cut_maps(maps: CaseMaps, grid: Grid, thresholds: Sequence[float]) -> list[np.ndarray]:
    """`binarize` for a case that gives its probabilities only as whole maps."""
    whole = (maps.map("probability", label) for label in maps.labels.names)
    return binarize_slabs(Workspace().regroup(whole, (len(maps.labels.names), *grid.shape)), maps.labels, thresholds)


class StoredCase:
    """A finished case of a result folder."""

    def __init__(self, folder: ResultFolder, case: str, grid: Grid) -> None:
        self.labels, self.folder, self.case, self._grid = folder.dataset.labels, folder, case, grid
        self.record: dict[str, Any] = folder.require(case)

    @property
    def members(self) -> int:
        return len(self.record["inputs"]["members"])

    def has(self, kind: str, label: str) -> bool:
        return self.stored_at(kind, label).is_file()

    def map(self, kind: str, label: str) -> np.ndarray:
        return self.folder.format.read(self.stored_at(kind, label), self._grid)

    def stored_at(self, kind: str, label: str) -> Path:
        return self.folder.map_path(kind, label, self.case)

    def binarize(self, thresholds: Sequence[float]) -> list[np.ndarray]:
        return cut_maps(self, self._grid, thresholds)

    def sparse_members(self) -> sparse.MemberReader:
        path = self.folder.members_path(self.case)
        return sparse.MemberReader(path, self._grid.shape, path)

    def save_members(self, path: Path) -> None:
        shutil.copyfile(self.folder.members_path(self.case), path)

    def case_scores(self) -> dict[str, dict[str, float]]:
        rows = {label: record_table(self.record, label, "cases").iloc[0] for label in self.record["tables"]}
        return {label: row.filter(regex="between_fold|volume_low|volume_high").to_dict() for label, row in rows.items()}


def open_case(folder: Predictions, case: str, grid: Grid) -> CaseMaps:
    """`grid` is that of the case's mask. A stock case is an ensemble of one."""
    if isinstance(folder, ResultFolder):
        return StoredCase(folder, case, grid)
    assert isinstance(folder, StockFolder)
    folder.require(case)
    return combine_case([folder], case, grid, "probabilities", None)


def assess_label(maps: CaseMaps, mask: np.ndarray, label: str, grid: Grid, cut: Thresholds) -> Assessment:
    """The lesions that `mask` has of a label, against the members cut alike."""

    def members() -> Iterator[Components]:
        with maps.sparse_members() as stored:
            for member in range(maps.members if maps.members > 1 else 0):
                yield lesions_of(stored.binarize(member, cut.members), label, grid.shape, maps.labels, cut.options)

    lesions = Components.of_mask(maps.labels.mask(mask, label), cut.options.connectivity)
    return assess(lesions, members, grid, cut.options.connectivity)
