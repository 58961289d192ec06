"""Runs and their reference masks, as `report` and `calibrate` read them."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError, name_some
from nnunet_unc.io.dataset import Dataset
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.grid import Grid
from nnunet_unc.results.opening import open_runs
from nnunet_unc.results.result import Result

logger = logging.getLogger(__name__)
MAX_RUNS_IN_ALL_PAIRS = 5


@dataclass(frozen=True)
class Study:
    """Runs of one dataset, and the references that they are scored against.

    Attributes:
        runs: each run by its name.
        labels: the labels that any run has.
        cases: the sorted cases that any run has, and that have a reference.
        unreferenced: the runs' other cases.
        references: each reference's path by case, including those that no run has.
    """

    runs: Mapping[str, Result]
    labels: Sequence[str]
    cases: Sequence[str]
    unreferenced: Sequence[str]
    references: Mapping[str, Path]

    @classmethod
    def open(cls, folders: Sequence[StrPath], reference: Path) -> "Study":
        """Open the runs, as `open_runs` does, and find their references in the folder `reference`."""
        runs = open_runs(folders, reference)
        dataset = next(iter(runs.values())).dataset
        references = dataset.masks(reference)
        for run in runs.values():
            if references.keys().isdisjoint(run.cases):
                raise UserError(
                    f"No mask in {reference} (such as {next(iter(references))}) is named like a case of {run.folder} "
                    f"(such as {run.cases[0]}). Check --reference."
                )
        cases = {case for run in runs.values() for case in run.cases}
        if unreferenced := sorted(cases - references.keys()):
            shown = name_some(unreferenced)
            logger.warning("%d case(s) have no mask in %s and are left out: %s", len(unreferenced), reference, shown)
        labels = [label for label in dataset.labels.names if any(label in run.labels for run in runs.values())]
        return cls(runs, labels, sorted(cases & references.keys()), unreferenced, references)

    @property
    def first(self) -> Result:
        """The run that was named first."""
        return next(iter(self.runs.values()))

    def runs_with(self, label: str) -> list[str]:
        """Name the runs that have a label."""
        return [name for name, run in self.runs.items() if label in run.labels]

    def pairs(self, label: str) -> list[tuple[str, str]]:
        """List the baseline and the later run of each comparison: all pairs, or with many runs those of the first."""
        runs = self.runs_with(label)
        if len(runs) > MAX_RUNS_IN_ALL_PAIRS:
            return [(runs[0], run) for run in runs[1:]]
        return list(itertools.combinations(runs, 2))

    def reference(self, case: str, grid: Grid) -> tuple[np.ndarray, np.ndarray | None]:
        """Read the reference of one of `cases`, as `read_reference` does."""
        return read_reference(self.first.dataset, self.references[case], grid)


def read_reference(dataset: Dataset, path: Path, grid: Grid) -> tuple[np.ndarray, np.ndarray | None]:
    """Read a reference on `grid`.

    Returns:
        The label map (z, y, x), and the booleans that say where it is annotated, or None if it is so everywhere.
    """
    reference = np.ascontiguousarray(dataset.read_mask(path, grid))
    if dataset.labels.ignore is None:
        return reference, None
    annotated = reference != dataset.labels.ignore
    return reference, None if annotated.all() else annotated
