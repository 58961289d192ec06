"""A folder of predictions as the commands and users read it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import DamagedFileError, UserError
from nnunet_unc.io.files import sha256
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.results.case import CaseResult, stored_grid
from nnunet_unc.results.layout import Layout
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import REPAIR, CaseRecord, RunRecord


class Result(ABC):
    """The predictions of one ensemble for some cases. `open_result` opens one.

    Attributes:
        folder: where it lies.
        dataset: what dataset.json and plans.json say about its images and labels.
        run: the content of run.json: the settings, the members and the cases. For stock nnU-Net's output, which has
            no such file, it describes an ensemble of one member.
    """

    def __init__(self, folder: Path, dataset: Dataset, run: RunRecord) -> None:
        self.folder = folder
        self.dataset = dataset
        self.run = run

    @property
    def cases(self) -> list[str]:
        """The sorted names of all its cases, including any that are unfinished."""
        return self.run.cases

    @property
    def labels(self) -> list[str]:
        """The labels that it has lesion and case tables for."""
        return self.run.settings.labels

    @property
    def probability_labels(self) -> list[str]:
        """The labels that it has a probability map for."""
        return self.labels if "probability" in self.run.settings.maps else []

    @property
    def input_folders(self) -> list[Path]:
        """The folders that its files are read from, which a command must not write to."""
        return [self.folder]

    @cached_property
    def thresholds(self) -> Thresholds:
        """How its masks and its members' masks were made from the probabilities."""
        return Thresholds.of(self.run.settings.lesion_options, self.dataset.labels, self.run.settings.calibration)

    def require_probabilities(self) -> None:
        """Raise `UserError` unless there is a probability map for every label of the dataset."""
        if self.run.settings.from_masks:
            raise UserError(
                f"{self.folder} has only masks and no probabilities. Predict with --save_probabilities; for a model's "
                "validation folders, run `nnUNetv2_train --val --npz` for each fold."
            )
        if self.probability_labels != list(self.dataset.labels.names):
            raise UserError(
                f"{self.folder} lacks the probability of some labels. Predict again without --maps and --labels."
            )

    def checkpoints(self) -> list[str]:
        """Return the checksums of the checkpoints of all its folds, or none if those are unknown."""
        return self.run.checkpoints

    def image_folder(self) -> Path | None:
        """Return the folder of the images that were predicted, if that is on record."""
        if self.run.images_relative and not Path(self.run.images or "").is_dir():
            return self.folder / self.run.images_relative
        return Path(self.run.images) if self.run.images else None

    @abstractmethod
    def record(self, case: str) -> CaseRecord:
        """Return a case's record, without reading its images. Raises `UserError` if the case is not finished."""

    @abstractmethod
    def mask_path(self, case: str) -> Path:
        """Return the path of a case's mask."""

    def mask_checksums(self, case: str) -> dict[str, str]:
        """Return the checksums, by file name, of a case's mask and of any file that holds its voxels or spacing."""
        mask = self.mask_path(case)
        return {path.name: sha256(path) for path in [mask, *self.dataset.reader.format.companions(mask)]}

    def has_written_mask(self, case: str, record: CaseRecord) -> bool:
        """Say whether the files of a case's mask are, byte for byte, those that its record describes."""
        return self.mask_checksums(case).items() <= record.checksums.items()

    @abstractmethod
    def grid(self, case: str) -> Grid:
        """Return the geometry of a case's maps."""

    @abstractmethod
    def case_for_mask(self, name: str) -> CaseResult:
        """Open a case for work that may need only its mask. Stock probabilities are read if it needs more."""

    def case(self, name: str) -> CaseResult:
        """Open one case. Raises `UserError` if it is not finished, or its mask cannot be used."""
        case = self.case_for_mask(name)
        _ = case.maps  # which checks a stock folder's probabilities against its mask
        return case


class ResultFolder(Result):
    """The folder that `predict`, `combine` and `apply` write."""

    @classmethod
    def open(cls, folder: Path) -> "ResultFolder":
        """Read the folder's run.json, dataset.json and plans.json."""
        run = RunRecord.read(folder)
        return cls(folder, Dataset.read(folder), run)

    @property
    def layout(self) -> Layout:
        """The paths of its files."""
        return Layout(self.folder, self.dataset)

    def record(self, case: str) -> CaseRecord:
        path = self.layout.record_path(case)
        record = CaseRecord.read(path, self.run) if path.is_file() else None
        if record is None or record.run != self.run.id or self.run.has_superseded(case, record.inputs):
            raise UserError(f"{self.folder} has no finished result for {case}. Run `{self.run.command}` for it.")
        if missing := self.missing_files(case, record):
            raise DamagedFileError(f"{self.folder / missing[0]} is missing. {REPAIR}")
        channels = len(self.dataset.channels)
        if len(record.images) > channels:  # up to format 3, a cascade's earlier mask stood among the images
            return record.model_copy(update={"images": record.images[:channels]})
        return record

    def finished_records(self, cases: Iterable[str]) -> Iterator[tuple[str, CaseRecord]]:
        """Yield those of these cases that are finished, each with its record."""
        for case in cases:
            with suppress(UserError):
                yield case, self.record(case)

    def missing_files(self, case: str, record: CaseRecord) -> list[str]:
        """List the recorded files that are gone. A mask that was saved again may keep its voxels in another file."""
        missing = [name for name in record.files if not (self.folder / name).is_file()]
        mask = self.mask_path(case)
        if missing and mask.is_file() and sha256(mask) != record.checksums.get(mask.name):
            return [name for name in missing if self.folder / name not in self.layout.with_sidecars(mask)]
        return missing

    def mask_path(self, case: str) -> Path:
        return self.layout.mask_path(case)

    def grid(self, case: str) -> Grid:
        return stored_grid(self.layout, case, self.record(case))

    def case_for_mask(self, name: str) -> CaseResult:
        return self.open_case(name, self.record(name))

    def open_case(self, name: str, record: CaseRecord) -> CaseResult:
        """Open the files that a record describes, whether or not the case counts as finished."""
        grid = stored_grid(self.layout, name, record)
        open_maps = partial(CaseMaps.stored, self.layout, name, record, grid, self.run.settings.calibration)
        return CaseResult(name, self.layout, self.run, record, grid, self.thresholds, open_maps)
