"""A source of members, which is all that `predict`, `combine` and `apply` differ in."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import CaseRecord, MemberRecord
from nnunet_unc.runtime.parallel import Progress

logger = logging.getLogger(__name__)
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class PendingCase:
    """A case before its voxels are read. Its `record` holds what is known by then, such as its inputs."""

    name: str
    grid: Grid
    record: CaseRecord


class MemberSource(ABC, Generic[Loaded]):
    """Where the members of each case come from. `run.write_result` makes a result folder of any source.

    Attributes:
        command, cases, members, ensemble: as in `RunRecord`.
        dataset: the labels, and the format of the images.
        settings: the fields of `RunSettings` that the source decides.
        inputs: the files and folders that it reads, which must not be written to.
        images: the folder of the images, if that is known.
        validated_checkpoints: as in `RunRecord`.
        earlier_result: the result that it reads, if it is one.
    """

    command: str
    dataset: Dataset
    cases: list[str]
    members: list[MemberRecord]
    ensemble: str
    settings: dict[str, Any]
    inputs: list[Path]
    images: Path | None = None
    validated_checkpoints: Sequence[str] = ()
    earlier_result: Path | None = None

    @abstractmethod
    def inspect(self, name: str) -> PendingCase:
        """Check a case's files and headers. Raises `UserError` if the case cannot be done."""

    def check_together(self, cases: Sequence[PendingCase]) -> None:
        """Raise `UserError` for what should stop the whole run, before anything is written."""

    def announce(self, todo: Sequence[PendingCase], done: int, *, on_cluster: bool) -> None:
        """Say what is about to happen. `done` cases were finished before."""

    @abstractmethod
    def read(self, case: PendingCase) -> Loaded:
        """Read what `compute` needs. This may run in another thread, ahead of it."""

    @abstractmethod
    def compute(
        self, case: PendingCase, loaded: Loaded, scratch: Path, progress: Progress
    ) -> tuple[CaseMaps, CaseRecord]:
        """Run or read the members, and return their maps with the case's record, which has no tables yet.

        Temporary files go to `scratch`, and `progress` counts the members.
        """


@contextmanager
def timed(step: str, record: CaseRecord) -> Iterator[None]:
    """Note in a case's record how many seconds a step takes."""
    start = time.perf_counter()
    yield
    record.seconds[step] = round(time.perf_counter() - start, 3)


def warn_if_alone(members: int) -> None:
    """Say what a result lacks if it has only one member."""
    if members == 1:
        logger.warning(
            "With one member there is no variance, mutual information or LSU, so those are left out. "
            "Use several folds, snapshots or samples to get them."
        )
