"""What our trainers leave in a fold's folder: the names of its checkpoints, and the record inside each."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from nnunet_unc.errors import UserError
from nnunet_unc.models.orientation import Orientation
from nnunet_unc.settings import TrainingSettings

FINAL = "checkpoint_final.pth"
RECORD_FORMAT = 2
"""Format 1 lacks the orientation, and reads as a record that knows of none."""


def snapshot_name(epochs_completed: int) -> str:
    """Return the file name of the snapshot that is taken after so many epochs."""
    return f"checkpoint_epoch_{epochs_completed:04d}.pth"


def snapshots_in(fold: Path) -> dict[int, Path]:
    """Return the snapshots in a fold's folder by their epoch, in rising order."""
    matches = (re.fullmatch(r"checkpoint_epoch_([0-9]{4,})\.pth", path.name) for path in fold.iterdir())
    return dict(sorted((int(match[1]), fold / match[0]) for match in matches if match))


class TrainingRecord(BaseModel):
    """What our trainers note in each checkpoint. `predict` believes it, whatever the plans say by then.

    Attributes:
        format: The version of this layout.
        run_id: A random name of the training run, which `--c` keeps.
        settings: The trainer's preset with the overrides of the plans.
        weights_epoch: After how many epochs the network had these weights.
        snapshot_epochs: The snapshots that belong to the run, if it ended here.
        training_cases: The names of the cases that the network has seen.
        validation_cases: The names of the cases that the fold holds out.
        orientation: The orientation that the training images share, or None if they share none or it is unknown.
    """

    model_config = ConfigDict(frozen=True)

    format: int = RECORD_FORMAT
    run_id: str
    settings: TrainingSettings
    weights_epoch: int
    snapshot_epochs: tuple[int, ...]
    training_cases: tuple[str, ...]
    validation_cases: tuple[str, ...]
    orientation: Orientation | None = None

    @classmethod
    def read(cls, content: Mapping[str, Any], path: Path) -> "TrainingRecord":
        """Parse the record of the checkpoint at `path`, in any format up to the current one."""
        unknown_settings = set(content["settings"]) - set(TrainingSettings.model_fields)
        if content["format"] not in range(1, RECORD_FORMAT + 1) or unknown_settings:
            raise UserError(f"{path} was written by a later nnunet-unc. Upgrade nnunet-unc.")
        return cls(**content)
