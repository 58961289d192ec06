"""Training settings, and what our trainers record in a checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nnunet_unc.errors import UserError

KEY = "nnunet_unc"
"""The key of our settings in a plans configuration, and of the `RunRecord` in a checkpoint."""
FINAL = "checkpoint_final.pth"
RECORD_FORMAT = 1


def snapshot_name(epochs_completed: int) -> str:
    return f"checkpoint_epoch_{epochs_completed:04d}.pth"


def snapshots_in(fold: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"checkpoint_epoch_([0-9]{4,})\.pth", path.name) for path in fold.iterdir())
    return dict(sorted((int(match[1]), fold / match[0]) for match in matches if match))


class TrainingSettings(BaseModel):
    """The defaults are stock nnU-Net's. A trainer is a preset of these; a plans configuration overrides the preset."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: int = Field(1000, ge=1)
    iterations_per_epoch: int = Field(250, ge=1)
    validation_iterations: int = Field(50, ge=1)
    snapshots: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.snapshots > self.epochs:
            raise ValueError(f"snapshots ({self.snapshots}) cannot exceed epochs ({self.epochs})")
        return self

    @property
    def snapshot_epochs(self) -> tuple[int, ...]:
        """After how many completed epochs a snapshot is kept."""
        return tuple(range(self.epochs - self.snapshots + 1, self.epochs + 1))


TRAINERS: dict[str, dict[str, Any]] = {
    "nnUNetTrainerCheckpointSampling": {"epochs": 200, "snapshots": 10},
}


def resolve_settings(preset: Mapping[str, Any], overrides: Mapping[str, Any], source: object) -> TrainingSettings:
    """A preset with overrides. The error names `source` and the key."""
    try:
        return TrainingSettings(**{**preset, **overrides})
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "extra_forbidden":
            cause = f"there is no setting {problem['loc'][0]!r}. Choose from: {', '.join(TrainingSettings.model_fields)}"
        elif problem["loc"]:
            cause = f"{problem['loc'][0]}={problem['input']!r} is impossible: {problem['msg'].lower()}"
        else:
            cause = problem["msg"].removeprefix("Value error, ")
        raise UserError(f"{source}: {cause}.") from None


class RunRecord(BaseModel):
    """What `predict` believes about a checkpoint, whatever the plans say by then."""

    model_config = ConfigDict(frozen=True)

    format: int = RECORD_FORMAT
    run_id: str
    settings: TrainingSettings
    snapshot_epochs: tuple[int, ...]
    training_cases: tuple[str, ...]
    validation_cases: tuple[str, ...]

    @classmethod
    def read(cls, content: Mapping[str, Any], path: object) -> "RunRecord":
        if content["format"] != RECORD_FORMAT or set(content["settings"]) - set(TrainingSettings.model_fields):
            raise UserError(f"{path} was written by a later nnunet-unc. Upgrade nnunet-unc.")
        return cls(**content)
