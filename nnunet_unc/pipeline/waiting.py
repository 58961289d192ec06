"""Finished cases that wait out of sight while their folder still holds the whole result of another run."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import DamagedFileError
from nnunet_unc.io.files import digest
from nnunet_unc.results.layout import Layout
from nnunet_unc.results.records import CaseRecord
from nnunet_unc.results.result import ResultFolder


@dataclass(frozen=True)
class WaitingCases:
    """A hidden folder with a complete staging folder for each case of `result` that waits."""

    root: Path
    result: ResultFolder

    @property
    def _folder(self) -> Path:
        return self.root / self.result.run.id[:8]

    def layout(self, case: str) -> Layout:
        """Return where a case waits. The names are short, since Windows limits the length of a path."""
        return Layout(self._folder / digest(case)[:16], self.result.dataset)

    def add(self, case: str, stage: Layout) -> None:
        """Take over a case's staging folder, in one step."""
        self.discard(case)
        self._folder.mkdir(parents=True, exist_ok=True)
        stage.folder.rename(self.layout(case).folder)

    def record(self, case: str) -> CaseRecord | None:
        """Return the record of a case that waits with all its files, and otherwise None."""
        layout = self.layout(case)
        if not layout.record_path(case).is_file():
            return None
        try:
            record = CaseRecord.read(layout.record_path(case), self.result.run)
        except DamagedFileError:
            return None
        is_whole = all((layout.folder / name).is_file() for name in record.files)
        return record if is_whole and record.run == self.result.run.id else None

    def discard(self, case: str) -> None:
        """Delete what waits of a case."""
        shutil.rmtree(self.layout(case).folder, ignore_errors=True)

    def discard_other_runs(self) -> None:
        """Delete the cases of runs that were given up."""
        for folder in self.root.glob("*"):
            if folder != self._folder:
                shutil.rmtree(folder, ignore_errors=True)
