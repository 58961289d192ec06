"""Runs and their reference masks, as `report` and `calibrate` read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.nnunet import Dataset
from nnunet_unc.results.opening import open_runs
from nnunet_unc.results.result import Result


@dataclass(frozen=True)
class Study:
    runs: Mapping[str, Result]
    labels: Sequence[str]
    cases: Sequence[str]
    reference_folder: Path
    references: Mapping[str, Path]

    @classmethod
    def open(cls, folders: Sequence[StrPath], reference: Path) -> "Study":
        runs = open_runs(folders, reference)
        first, labels = next(iter(runs.values())), common_labels(list(runs.values()))
        cases = sorted({case for run in runs.values() for case in run.cases})
        references = first.dataset.masks(reference)
        if not set(cases) & set(references):
            raise UserError(
                f"No mask in {reference} (such as {next(iter(references))}) is named like a case of {first.folder} "
                f"(such as {cases[0]}). Check --reference."
            )
        return cls(runs, labels, cases, reference, references)

    @property
    def first(self) -> Result:
        return next(iter(self.runs.values()))

    def reference(self, case: str, grid: Grid) -> tuple[np.ndarray, np.ndarray | None]:
        if case not in self.references:
            raise UserError(f"{self.reference_folder} has no mask {case}{self.first.dataset.ending}. Add it.")
        return read_reference(self.first.dataset, self.references[case], grid)


def common_labels(runs: Sequence[Result]) -> list[str]:
    for run in runs:
        runs[0].dataset.require_same_labels(run.dataset, runs[0].folder, run.folder)
    if not (labels := [label for label in runs[0].labels if all(label in run.probability_labels for run in runs)]):
        raise UserError("No label has a probability map in every run. Predict again without --maps and --labels.")
    return labels


def read_reference(dataset: Dataset, path: Path, grid: Grid) -> tuple[np.ndarray, np.ndarray | None]:
    """The reference on `grid`, and where it is annotated, or None if it is everywhere."""
    reference = np.ascontiguousarray(dataset.labels.validated(dataset.reader.format.read(path, grid), path))
    annotated = None if dataset.labels.ignore is None else reference != dataset.labels.ignore
    return reference, None if annotated is None or annotated.all() else annotated
