"""A source of members, which is all that `predict`, `combine` and `apply` differ in."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.pipeline.folder_writer import ResultWriter
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.records import CaseInputs, CaseReview, MemberRecord, Provenance
from nnunet_unc.runtime.parallel import Progress, Workers
from nnunet_unc.uncertainty.prediction import Prediction

logger = logging.getLogger(__name__)
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class SourceDescription:
    """What a source tells a result about itself. Most of it goes into the `RunRecord` under the same name.

    Attributes:
        settings: the fields of `RunSettings` that the source decides.
        inputs: the files and folders that it reads, which must not be written to.
    """

    command: str
    dataset: Dataset
    cases: list[str]
    members: list[MemberRecord]
    ensemble: str
    settings: dict[str, Any]
    inputs: list[Path]
    images: Path | None = None
    source: Path | None = None


@dataclass(frozen=True)
class CaseInput:
    """What is known of a case before its voxels are read. `seconds` gathers the time that each step then takes."""

    name: str
    grid: Grid
    inputs: CaseInputs
    provenance: Provenance
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class CaseOutput:
    """What a source computed for a case.

    Attributes:
        maps: the members' moments and sparse probabilities.
        is_calibrated: whether the run's calibration is in `maps` already.
        mask: the label map (z, y, x), if it is not to be made from the probabilities.
        edited: whether that mask was edited by hand.
        review: what readers have said about the case, if anyone has reviewed it.
        scan: what is known of the case's image.
        device, precision: what the network ran on.
        network: which form of it ran, as in `CaseRecord`.
        write_more: a function that writes further files into the case's staging folder.
    """

    maps: Prediction | CaseResult
    is_calibrated: bool = False
    mask: np.ndarray | None = None
    edited: bool = False
    scan: ScanRecord | None = None
    device: str | None = None
    precision: str | None = None
    network: str | None = None
    review: CaseReview | None = None
    write_more: Callable[[Path], None] | None = None


class MemberSource(ABC, Generic[Loaded]):
    """Where the members of each case come from. `pipeline.write_result` makes a result folder of any source."""

    description: SourceDescription

    @abstractmethod
    def inspect(self, name: str) -> CaseInput:
        """Check a case's files and headers. Raises `UserError` if the case cannot be done."""

    def check_together(self, cases: Sequence[CaseInput]) -> None:
        """Raise `UserError` for what should stop the whole run, before anything is written."""

    @abstractmethod
    def start(self, writer: ResultWriter, todo: Sequence[CaseInput], done: int, workers: Workers) -> None:
        """Say what is about to happen, and do what must precede the cases. `done` cases were finished before."""

    @abstractmethod
    def read(self, case: CaseInput) -> Loaded:
        """Read what `compute` needs. This may run in another thread, ahead of it."""

    @abstractmethod
    def compute(self, case: CaseInput, loaded: Loaded, scratch: Path, progress: Progress) -> CaseOutput:
        """Run or read the members. Temporary files go to `scratch`, and `progress` counts the members."""


def warn_if_alone(members: int) -> None:
    """Say what a result lacks if it has only one member."""
    if members == 1:
        logger.warning(
            "With one member there is no variance, mutual information or LSU, so those are left out. "
            "Use several folds, snapshots or samples to get them."
        )
