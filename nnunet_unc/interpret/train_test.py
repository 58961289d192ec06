"""The runs that `explain` fits on and tests on, and what must hold between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.study import common_labels
from nnunet_unc.io.files import StrPath
from nnunet_unc.results.opening import open_runs
from nnunet_unc.results.provenance import Provenance
from nnunet_unc.results.result import Result

Files = TypeVar("Files")
Folders = StrPath | Sequence[StrPath]


@dataclass(frozen=True)
class TrainTestRuns:
    runs: Mapping[str, Mapping[str, Result]]
    """For each run, named by its training folder, its folder for `train` and perhaps for `test`."""
    labels: Sequence[str]
    split_of: Mapping[str, str]
    """For each case."""

    @classmethod
    def open(cls, train: Sequence[StrPath], test: Sequence[StrPath]) -> "TrainTestRuns":
        if test and len(test) != len(train):
            raise UserError(f"There are {len(train)} --train and {len(test)} --test folders. Give them in pairs.")
        runs = {name: {"train": folder} for name, folder in open_runs(train).items()}
        for run, folder in zip(runs.values(), open_runs(test).values() if test else (), strict=False):
            run["test"] = folder
        split_of: dict[str, str] = {}
        for split, folder in (item for run in runs.values() for item in run.items()):
            for case in folder.cases:
                if split_of.setdefault(case, split) != split:
                    raise UserError(f"{case} is in both --train and --test. Give each patient to one of them.")
        labels = common_labels([folder for run in runs.values() for folder in run.values()])
        return cls(runs, labels, dict(sorted(split_of.items())))

    def folders(self, case: str) -> dict[str, Result]:
        return {name: run[self.split_of[case]] for name, run in self.runs.items()}

    def require_apart(self, identity: Mapping[str, object], what: str) -> None:
        """Refuse a training case and a test case with one `identity`."""
        trained = {identity[case]: case for case in identity if self.split_of[case] == "train"}
        for case in (case for case in identity if self.split_of[case] == "test" and identity[case] in trained):
            raise UserError(
                f"{trained[identity[case]]} in --train and {case} in --test have the same {what}, which would flatter "
                "the test score. Give each patient to one of them."
            )

    def find(self, folders: Sequence[Path], files_in: Callable[[Path], Mapping[str, Files]]) -> dict[str, Files]:
        """Each case's files, which must be in only one of the folders."""
        found: dict[str, tuple[Path, Files]] = {}
        for folder in {folder.resolve(): folder for folder in folders}.values():
            for case, files in files_in(folder).items():
                if case in self.split_of and found.setdefault(case, (folder, files))[0] != folder:
                    raise UserError(f"{case} is in both {found[case][0]} and {folder}. Name only the right folder.")
        return {case: files for case, (_, files) in found.items()}

    def notices(self, cases: Sequence[str]) -> Iterator[str]:
        for name, run in self.runs.items():
            if len({folder.run.ensemble_id for folder in run.values()}) > 1:
                yield (
                    f"{name}: its training and test results come from different ensembles or settings (out-of-fold "
                    "members are not the full ensemble), so the test score also measures that difference."
                )
            if len({folder.thresholds for folder in run.values()}) > 1:
                yield f"{name}: its training and test lesions were cut with different options."
            if seen := sum(run[self.split_of[case]].record(case).provenance == Provenance.TRAINED_ON for case in cases):
                yield f"{name}: its members were trained on {seen} of these cases, and may be less sure of new ones."
