"""The runs that `explain` fits on and tests on, and what must hold between them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.results.opening import open_runs
from nnunet_unc.results.records import Provenance
from nnunet_unc.results.result import Result

Files = TypeVar("Files")
_VERBS = {"train": "fit", "test": "test"}


@dataclass(frozen=True)
class TrainTestRuns:
    """One or more runs on the same cases, each with a result to fit on and perhaps one to test on.

    Attributes:
        runs: for each run, named by its training folder, its result for "train" and perhaps for "test".
        labels: the labels that all results have.
        split_of: "train" or "test" for each case, in the order of their names.
    """

    runs: Mapping[str, Mapping[str, Result]]
    labels: Sequence[str]
    split_of: Mapping[str, str]

    @classmethod
    def open(cls, train: Sequence[Path], test: Sequence[Path]) -> "TrainTestRuns":
        """Open the folders, and pair the runs in order. A case on both sides is refused."""
        runs = {name: {"train": result} for name, result in open_runs(train).items()}
        if test:
            test_results = open_runs(test).values()
            if len(test_results) != len(runs):
                raise UserError(
                    f"There are {len(runs)} --train and {len(test_results)} --test runs. Give them in pairs."
                )
            for run, result in zip(runs.values(), test_results, strict=True):
                run["test"] = result
        split_of: dict[str, str] = {}
        for run in runs.values():
            for split, result in run.items():
                for case in result.cases:
                    if split_of.setdefault(case, split) != split:
                        raise UserError(f"{case} is in both --train and --test. Give each patient to one of them.")
        labels = _common_labels([result for run in runs.values() for result in run.values()])
        return cls(runs, labels, dict(sorted(split_of.items())))

    @property
    def dataset(self) -> Dataset:
        """The dataset of the first run. All have the same labels."""
        return next(iter(self.runs.values()))["train"].dataset

    def describe_model(self, run: str) -> str:
        """Say in a phrase which members made a run, and how many cases it has."""
        record = self.runs[run]["train"].run
        models = dict.fromkeys(member.name.partition("/")[0] for member in record.members if member.fold is not None)
        source = f" of {', '.join(models)}" if models else ""
        manner = ", out of fold" if record.settings.out_of_fold else ""
        cases = " and ".join(
            f"{len(result.cases)} cases to {_VERBS[split]} on" for split, result in self.runs[run].items()
        )
        return f"{len(record.members)} member(s){source}{manner}; {cases}"

    @property
    def input_folders(self) -> list[Path]:
        """All folders that the results are read from."""
        return [folder for run in self.runs.values() for result in run.values() for folder in result.input_folders]

    def results_of(self, case: str) -> dict[str, Result]:
        """Return the result that holds a case, by run."""
        return {name: run[self.split_of[case]] for name, run in self.runs.items()}

    def grid(self, case: str) -> Grid:
        """Return a case's grid in the first run. Raises `UserError` unless every run has finished the case."""
        results = list(self.results_of(case).values())
        for result in results:
            result.record(case)
        return results[0].grid(case)

    def require_apart(self, identity: Mapping[str, Hashable], what: str) -> None:
        """Refuse a training case and a test case with the same `identity`. `what` names that, such as "patient"."""
        training_case = {identity[case]: case for case in identity if self.split_of[case] == "train"}
        for case in identity:
            if self.split_of[case] == "test" and identity[case] in training_case:
                raise UserError(
                    f"{training_case[identity[case]]} in --train and {case} in --test have the same {what}, which "
                    "would flatter the test score. Give each patient to one of them."
                )

    def find(self, folders: Sequence[Path], files_in: Callable[[Path], Mapping[str, Files]]) -> dict[str, Files]:
        """Gather the files of our cases from several folders. A case that is in two of them is refused.

        Args:
            folders: where to look.
            files_in: lists one folder's files by case.
        """
        files: dict[str, Files] = {}
        folder_of: dict[str, Path] = {}
        for folder in {folder.resolve(): folder for folder in folders}.values():
            for case, case_files in files_in(folder).items():
                if case not in self.split_of:
                    continue
                if case in files:
                    raise UserError(f"{case} is in both {folder_of[case]} and {folder}. Name only the right folder.")
                files[case] = case_files
                folder_of[case] = folder
        return files

    def notices(self, cases: Collection[str]) -> Iterator[str]:
        """Yield what a reader must know about how the runs were made, as far as it bears on `cases`."""
        for name, run in self.runs.items():
            if len({result.run.ensemble_id for result in run.values()}) > 1:
                yield (
                    f"{name}: its training and test results come from different ensembles or settings (out-of-fold "
                    "members are not the full ensemble), so the test score also measures that difference."
                )
            if len({result.thresholds for result in run.values()}) > 1:
                yield f"{name}: its training and test lesions were cut with different options."
            for caveat in dict.fromkeys(caveat for result in run.values() for caveat in result.run.caveats):
                yield f"{name}: {caveat}"
            counts = Counter(run[self.split_of[case]].record(case).provenance for case in cases)
            if seen := counts[Provenance.TRAINED_ON]:
                yield f"{name}: its members were trained on {seen} of these cases, and may be less confident on others."
            if unknown := counts[Provenance.UNKNOWN]:
                yield (
                    f"{name}: for {unknown} case(s) it could not be checked whether its members were trained on them. "
                    "If they were, the model is more confident on these cases than it would be on new ones."
                )


def _common_labels(runs: Sequence[Result]) -> list[str]:
    """List the labels that every run has a probability map for, and refuse the runs if there is none."""
    for run in runs:
        runs[0].dataset.require_same_labels(run.dataset, runs[0].folder, run.folder)
    labels = [label for label in runs[0].labels if all(label in run.probability_labels for run in runs)]
    if not labels:
        raise UserError("No label has a probability map in every run. Predict again without --maps and --labels.")
    return labels
