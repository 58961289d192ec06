"""What our trainers leave in a fold's folder: the names of its checkpoints, and the record inside each."""

import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest
from nnunet_unc.models.orientation import Orientation
from nnunet_unc.settings import TrainingSettings

CASES_FILE = "training_cases.json"
"""The names of a fold's cases. They lie beside the checkpoints, so that publishing a checkpoint gives none away."""
RECORD_FORMAT = 3
"""Formats 1 and 2 name their cases. Format 1 lacks the orientation, and reads as a record that knows of none."""
MIN_HASHED_CASES = 20
"""Case names are often record numbers, so the hash of a shorter list might be reversed by trying them all."""


def snapshot_name(epochs_completed: int) -> str:
    """Return the file name of the snapshot that is taken after so many epochs."""
    return f"checkpoint_epoch_{epochs_completed:04d}.pth"


def snapshots_in(fold: Path) -> dict[int, Path]:
    """Return the snapshots in a fold's folder by their epoch, in rising order."""
    matches = (re.fullmatch(r"checkpoint_epoch_([0-9]{4,})\.pth", path.name) for path in fold.iterdir())
    return dict(sorted((int(match[1]), fold / match[0]) for match in matches if match))


class CaseListSummary(BaseModel):
    """What a checkpoint keeps of a list of cases. It names none, and tells whether a given list is the same.

    Attributes:
        count: The number of cases.
        digest: One hash of the whole list and the run's id, or None if the list is too short for that to be safe.
    """

    model_config = ConfigDict(frozen=True)

    count: int
    digest: str | None

    @classmethod
    def of(cls, cases: Set[str], run_id: str) -> "CaseListSummary":
        """Summarise the cases of the training run `run_id`."""
        return cls(count=len(cases), digest=_hash(cases, run_id) if len(cases) >= MIN_HASHED_CASES else None)

    def matches(self, cases: Set[str], run_id: str) -> bool:
        """Return whether these are the summarised cases, as far as the summary can tell."""
        return len(cases) == self.count and self.digest in (None, _hash(cases, run_id))


def _hash(cases: Set[str], run_id: str) -> str:
    return digest([run_id, sorted(cases)])


class TrainingRecord(BaseModel):
    """What our trainers note in each checkpoint. `predict` believes it, whatever the plans say by then.

    Attributes:
        format: The version of this layout.
        run_id: A random name of the training run, which `--c` keeps.
        settings: The trainer's preset with the overrides of the plans.
        weights_epoch: After how many epochs the network had these weights.
        snapshot_epochs: The snapshots that belong to the run, if it ended here.
        orientation: The orientation that the training images share, or None if they share none or it is unknown.
        training: The cases that the network has seen. It is None before format 3, or if some of them are unknown.
        held_out: The validation cases that the network has not seen. It is None whenever `training` is.
        training_cases: The names of the training cases in formats 1 and 2. They are never written again.
        validation_cases: The names of the validation cases, likewise.
    """

    model_config = ConfigDict(frozen=True)

    format: int = RECORD_FORMAT
    run_id: str
    settings: TrainingSettings
    weights_epoch: int
    snapshot_epochs: tuple[int, ...]
    orientation: Orientation | None = None
    training: CaseListSummary | None = None
    held_out: CaseListSummary | None = None
    training_cases: tuple[str, ...] | None = Field(default=None, exclude=True, repr=False)
    validation_cases: tuple[str, ...] | None = Field(default=None, exclude=True, repr=False)

    @classmethod
    def read(cls, content: Mapping[str, Any], path: Path) -> "TrainingRecord":
        """Parse the record of the checkpoint at `path`, in any format up to the current one."""
        unknown_settings = set(content["settings"]) - set(TrainingSettings.model_fields)
        if content["format"] not in range(1, RECORD_FORMAT + 1) or unknown_settings:
            raise UserError(f"{path} was written by a later nnunet-unc. Upgrade nnunet-unc.")
        return cls(**content)

    @property
    def names_cases(self) -> bool:
        """Whether the record holds the names of its cases, as those of formats 1 and 2 do."""
        return self.training_cases is not None

    def matches_training(self, cases: Set[str]) -> bool:
        """Return whether the summary in the record agrees that the network has seen these cases and no others."""
        return self.training is not None and self.training.matches(cases, self.run_id)

    def matches_held_out(self, cases: Set[str]) -> bool:
        """Return whether the summary in the record agrees that these are the fold's held-out cases."""
        return self.held_out is not None and self.held_out.matches(cases, self.run_id)
