"""Reading a folder of predictions: our result folder, or stock nnU-Net's output with .npz files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError, reading
from nnunet_unc.io import npz
from nnunet_unc.io.files import listing, read_json
from nnunet_unc.io.grid import Grid, alignment
from nnunet_unc.io.nnunet import Dataset

FORMAT = 1
MAPS = ("probability", "variance", "entropy", "mutual_information")
NUMBERED_MAPS = ("lesions", "candidates")
SPREAD_MAPS = ("variance", "mutual_information")
"""The maps that one member cannot give."""


def file_name(label: str) -> str:
    """A label as one path component on any system: characters that cannot stand there are percent-encoded."""
    return re.sub(r'[%/\\:*?"<>|\x00-\x1f]|^\.|[. ]$', lambda match: f"%{ord(match[0]):02X}", label) or "%"


class Predictions(ABC):
    """Masks and probabilities of some cases."""

    def __init__(self, folder: Path, dataset: Dataset) -> None:
        self.folder = folder
        self.dataset = dataset
        self.format = dataset.reader.format

    def mask_path(self, case: str) -> Path:
        return self.folder / f"{case}{self.dataset.ending}"

    def grid(self, case: str) -> Grid:
        return self.format.grid(self.mask_path(case))

    def segmentation(self, case: str, like: Grid) -> np.ndarray:
        path = self.mask_path(case)
        return self.dataset.labels.validated(self.format.read(path, like), path)

    @abstractmethod
    def cases(self) -> list[str]:
        """The cases that are there to be read."""

    @abstractmethod
    def require(self, case: str) -> dict[str, Any]:
        """Refuse a case that is not among them. Returns its record, which for a stock case is empty."""

    @abstractmethod
    def unfinished(self) -> list[str]:
        """The cases that the folder should hold and does not hold whole."""

    @abstractmethod
    def labels(self) -> Sequence[str]:
        """The labels that have a probability map."""

    @abstractmethod
    def probabilities(self, case: str, like: Grid, labels: Sequence[str]) -> Iterator[np.ndarray]:
        """The probability maps of some labels, which must be in the order of `labels()`."""

    def read_map(self, kind: str, label: str, case: str, like: Grid) -> np.ndarray | None:
        """One of `MAPS`, or None if the folder does not have it."""
        return next(self.probabilities(case, like, [label])) if kind == "probability" else None

    @abstractmethod
    def image_folder(self) -> Path | None:
        """Where the input images were, if that is on record."""


class StockFolder(Predictions):
    """What `nnUNetv2_predict --save_probabilities` or `nnUNetv2_train --npz` wrote. No .pkl is ever opened."""

    def __init__(self, folder: Path) -> None:
        self._cases = [path.stem for path in listing(folder) if path.suffix == ".npz"]
        if not self._cases:
            raise UserError(
                f"{folder} holds neither a run.json nor .npz files. Make it with `nnunet-unc predict`, or with "
                "`nnUNetv2_predict --save_probabilities`."
            )
        in_fold = not (folder / "dataset.json").exists() and folder.resolve().parent.name.startswith("fold_")
        super().__init__(folder, Dataset.read(folder.resolve().parents[1] if in_fold else folder))

    def cases(self) -> list[str]:
        return sorted(self._cases)

    def unfinished(self) -> list[str]:
        return sorted(set(self.dataset.masks(self.folder)) - set(self._cases))

    def require(self, case: str) -> dict[str, Any]:
        if not self.npz_path(case).is_file():
            raise UserError(f"{self.npz_path(case)} is missing. Predict the case with --save_probabilities.")
        return {}

    def labels(self) -> Sequence[str]:
        return self.dataset.labels.names

    def npz_path(self, case: str) -> Path:
        return self.folder / f"{case}.npz"

    def heads(self, case: str, like: Grid) -> Iterator[np.ndarray]:
        """Every output of the network, the background included."""
        grid = self.grid(case)
        to_like, frame = alignment(grid, like), self.dataset.reader.frame(grid)
        for head in npz.read_heads(self.npz_path(case), (self.dataset.labels.heads, *frame.shape)):
            yield to_like.view(frame.restore(head))

    def probabilities(self, case: str, like: Grid, labels: Sequence[str]) -> Iterator[np.ndarray]:
        scheme = self.dataset.labels
        for index, head in enumerate(self.heads(case, like), -scheme.first_head):
            if index >= 0 and scheme.names[index] in labels:
                yield head

    def image_folder(self) -> Path | None:
        arguments = self.folder / "predict_from_raw_data_args.json"
        source = read_json(arguments).get("list_of_lists_or_source_folder") if arguments.exists() else None
        return Path(source) if isinstance(source, str) else None


class ResultFolder(Predictions):
    """The folder that `predict` and `combine` write. members/CASE.json is written last and says that CASE is done."""

    def __init__(self, folder: Path, dataset: Dataset, run: dict[str, Any]) -> None:
        super().__init__(folder, dataset)
        self.run = run

    @classmethod
    def open(cls, folder: Path) -> "ResultFolder":
        return cls(folder, Dataset.read(folder), read_run(folder))

    def map_path(self, kind: str, label: str | None, case: str) -> Path:
        """With exclusive labels, entropy and mutual information are one map for all, whatever `label` is."""
        shared = kind in ("entropy", "mutual_information") and not self.dataset.labels.regions
        folder = self.folder / kind if shared or label is None else self.folder / kind / file_name(label)
        return folder / f"{case}{self.format.map_ending(self.dataset.ending)}"

    def members_path(self, case: str) -> Path:
        return self.folder / "members" / f"{case}.npz"

    def record_path(self, case: str) -> Path:
        return self.folder / "members" / f"{case}.json"

    def record(self, case: str) -> dict[str, Any] | None:
        """What is known of a case, or None unless all its files are there and belong to this run."""
        path = self.record_path(case)
        if not path.is_file():
            return None
        with reading(path, "Delete it and run the command again."):
            record = read_json(path, "Delete it and run the command again.")
            whole = all((self.folder / name).is_file() for name in record["files"])
            return dict(record) if whole and record["run"] == self.run["id"] else None

    def started(self) -> list[str]:
        """Every case that has any file here: members/CASE.npz is the first to appear."""
        folder = self.folder / "members"
        return sorted({p.stem for p in listing(folder) if p.suffix in (".npz", ".json")}) if folder.is_dir() else []

    def cases(self) -> list[str]:
        return [case for case in self.started() if self.record(case)]

    def unfinished(self) -> list[str]:
        return sorted(set(self.run["cases"]) - set(self.cases()))

    def require(self, case: str) -> dict[str, Any]:
        if not (record := self.record(case)):
            raise UserError(f"{self.folder} has no finished result for {case}. Run `{self.run['command']}` for it.")
        return record

    def labels(self) -> Sequence[str]:
        return self.run["settings"]["labels"] if "probability" in self.run["settings"]["maps"] else []

    def read_map(self, kind: str, label: str, case: str, like: Grid) -> np.ndarray | None:
        path = self.map_path(kind, label, case)
        return self.format.read(path, like) if path.exists() else None

    def probabilities(self, case: str, like: Grid, labels: Sequence[str]) -> Iterator[np.ndarray]:
        for label in labels:
            yield self.format.read(self.map_path("probability", label, case), like)

    def image_folder(self) -> Path | None:
        return Path(self.run["images"]) if self.run.get("images") else None


def record_table(record: dict[str, Any], label: str, name: str) -> pd.DataFrame:
    """A case's rows of the table `name` for one label, indexed from 1."""
    table = pd.DataFrame(record["tables"][label][name], dtype=float)
    return table.set_axis(table.index + 1)


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    run = read_json(path)
    if not isinstance(run, dict) or not {"format", "versions"} <= set(run) or "nnunet-unc" not in run["versions"]:
        raise UserError(f"{path} was not written by nnunet-unc. Choose another folder.")
    if run["format"] != FORMAT:
        raise UserError(f"{path} has format {run['format']}; this release reads format {FORMAT}. Upgrade nnunet-unc.")
    if missing := {"id", "command", "settings", "members", "ensemble", "cases"} - set(run):
        raise UserError(f"{path} lacks {', '.join(sorted(missing))}. Restore the file from where it came.")
    return run


def open_predictions(folder: Path) -> Predictions:
    return ResultFolder.open(folder) if (folder / "run.json").is_file() else StockFolder(folder)
