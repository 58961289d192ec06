"""Reading a folder of predictions: our result folder, or stock nnU-Net's output with .npz files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io import npz
from nnunet_unc.io.files import digest, listing, read_json
from nnunet_unc.io.grid import Grid, alignment
from nnunet_unc.io.nnunet import Dataset

FORMAT = 1
NUMBERED_MAPS = ("lesions", "candidates")
GENEROUS = "generous"


def file_name(label: str) -> str:
    """A label as one path component on any system: characters that cannot stand there are percent-encoded."""
    return re.sub(r'[%/\\:*?"<>|\x00-\x1f]|^\.|[. ]$', lambda match: f"%{ord(match[0]):02X}", label) or "%"


class Predictions(ABC):
    """Masks and probabilities of some cases."""

    def __init__(self, folder: Path, dataset: Dataset, run: dict[str, Any]) -> None:
        """`run` is the content of run.json."""
        self.folder, self.run = folder, run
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
        """Refuse a case that is not among them. Returns its record."""

    @abstractmethod
    def unfinished(self) -> list[str]:
        """The cases that the folder should hold and does not hold whole."""

    @abstractmethod
    def labels(self) -> Sequence[str]:
        """The labels that have a probability map."""

    def image_folder(self) -> Path | None:
        """Where the input images were, if that is on record."""
        return Path(self.run["images"]) if self.run.get("images") else None


class StockFolder(Predictions):
    """What `nnUNetv2_predict --save_probabilities` or `nnUNetv2_train --npz` wrote. No .pkl is ever opened."""

    def __init__(self, folder: Path) -> None:
        self._cases = [path.stem for path in listing(folder) if path.suffix == ".npz"]
        if not self._cases:
            raise UserError(
                f"{folder} holds neither a run.json nor .npz files. Make it with `nnunet-unc predict`, or with "
                "`nnUNetv2_predict --save_probabilities`."
            )
        in_fold = folder.resolve().parent.name.startswith("fold_") and not (folder / "dataset.json").exists()
        dataset = Dataset.read(folder.resolve().parents[1] if in_fold else folder)
        arguments = folder / "predict_from_raw_data_args.json"
        images = read_json(arguments).get("list_of_lists_or_source_folder") if arguments.exists() else None
        held_out = in_fold and folder.resolve().parent.name != "fold_all"
        self._trained_on = in_fold and not held_out  # fold_all validates on its training cases
        run = {  # as if `combine` had made an ensemble of one from it
            "command": "stock",
            "settings": {
                "average": "probabilities",
                "out_of_fold": held_out,
                "threshold": None,
                "connectivity": 18,
                "min_lesion_voxels": 1,
            },
            "ensemble": digest([dataset.plans]),
            "members": [{"name": str(folder.absolute())}],
            "images": images if isinstance(images, str) else None,
        }
        super().__init__(folder, dataset, run)

    def cases(self) -> list[str]:
        return sorted(self._cases)

    def unfinished(self) -> list[str]:
        return sorted(set(self.dataset.masks(self.folder)) - set(self._cases))

    def require(self, case: str) -> dict[str, Any]:
        if not self.npz_path(case).is_file():
            raise UserError(f"{self.npz_path(case)} is missing. Predict the case with --save_probabilities.")
        return {
            "inputs": {"files": [npz.checksum(self.npz_path(case))], "members": [0]},
            "trained_on": self._trained_on,
        }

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


class ResultFolder(Predictions):
    """The folder that `predict` and `combine` write. members/CASE.json is written last and says that CASE is done."""

    @classmethod
    def open(cls, folder: Path) -> "ResultFolder":
        return cls(folder, Dataset.read(folder), read_run(folder))

    def map_path(self, kind: str, label: str, case: str) -> Path:
        owner = self.dataset.labels.owner(kind, label)
        folder = self.folder / kind if owner is None else self.folder / kind / file_name(owner)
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
        with wrap_read_errors(path, "Delete it and run the command again."):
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
