"""Training settings, and what our trainers record in a checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from nnunet_unc.errors import UserError

KEY = "nnunet_unc"
"""The key of our settings in a plans configuration, and of the `TrainingRecord` in a checkpoint."""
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

    epochs: PositiveInt = 1000
    iterations_per_epoch: PositiveInt = 250
    validation_iterations: PositiveInt = 50
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None

    snapshots: NonNegativeInt = 0
    keep: Literal["last", "best"] = "last"
    early_stop_patience: PositiveInt | None = None

    loss: Literal["dice_ce", "focal", "dice_focal"] = "dice_ce"
    focal_gamma: NonNegativeFloat = 2
    class_weights: tuple[PositiveFloat, ...] | None = None

    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 3e-5
    warmup_iterations: NonNegativeInt = 0
    schedule: Literal["poly", "cyclic", "plateau"] = "poly"
    cycles: PositiveInt = 1
    restart_learning_rate: PositiveFloat = 0.1
    plateau_patience: PositiveInt = 10
    min_learning_rate: NonNegativeFloat = 1e-7

    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    dropout_kind: Literal["element", "channel"] = "element"
    features: Annotated[tuple[PositiveInt, ...], Field(min_length=2)] | None = None
    norm: Literal["instance", "batch"] | None = None
    patch_size: PositiveInt | tuple[PositiveInt, ...] | None = None
    batch_size: PositiveInt | None = None

    augmentation: Literal["nnunet", "lesion_preserving"] = "nnunet"
    lesion_patch_share: Annotated[float, Field(ge=0, le=1)] | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("no setting is true or false")  # pydantic would take true for 1
        return value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        idle = {
            "focal_gamma": self.loss == "dice_ce" and "loss=focal",
            "class_weights": self.loss == "dice_ce" and "loss=focal",
            "cycles": self.schedule != "cyclic" and "schedule=cyclic",
            "restart_learning_rate": self.schedule != "cyclic" and "schedule=cyclic",
            "plateau_patience": self.schedule != "plateau" and "schedule=plateau",
            "min_learning_rate": self.schedule != "plateau" and "schedule=plateau",
            "dropout_kind": not self.dropout and "dropout above 0",
        }
        for key, needs in idle.items():
            if needs and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key}={getattr(self, key)} has no effect without {needs}")
        if self.epochs % self.cycles:
            raise ValueError(f"epochs ({self.epochs}) must be a multiple of cycles ({self.cycles})")
        if self.snapshots > self.cycle_epochs:
            raise ValueError(f"snapshots ({self.snapshots}) cannot exceed the epochs of a cycle ({self.cycle_epochs})")
        if self.warmup_iterations >= self.epochs * self.iterations_per_epoch:
            raise ValueError(f"warmup_iterations ({self.warmup_iterations}) must end before the training does")
        if self.schedule == "plateau" and self.min_learning_rate > self.learning_rate:
            raise ValueError("min_learning_rate cannot exceed learning_rate")
        return self

    @property
    def cycle_epochs(self) -> int:
        return self.epochs // self.cycles


_SMALL_LESION = {
    "epochs": 400,
    "keep": "best",
    "early_stop_patience": 100,
    "loss": "focal",
    "optimizer": "adam",
    "weight_decay": 0.01,
    "warmup_iterations": 400,
    "schedule": "plateau",
    "features": (32, 64, 128, 256),
    "norm": "batch",
    "patch_size": 96,
    "batch_size": 8,
    "augmentation": "lesion_preserving",
    "lesion_patch_share": 0.8,
}
TRAINERS: dict[str, dict[str, Any]] = {
    "nnUNetTrainerCheckpointSampling": {"epochs": 200, "snapshots": 10},
    "nnUNetTrainerCyclicSampling": {"epochs": 1200, "schedule": "cyclic", "cycles": 3, "snapshots": 10},
    "nnUNetTrainerFocal": {"loss": "focal"},
    "nnUNetTrainerDropout": {"dropout": 0.1},
    "nnUNetTrainerSmallLesion": _SMALL_LESION,
    "nnUNetTrainerSmallLesionDropout": {**_SMALL_LESION, "dropout": 0.1},
}


def resolve_settings(preset: Mapping[str, Any], overrides: Mapping[str, Any], source: object) -> TrainingSettings:
    """A preset with overrides. The error names `source` and the key."""
    try:
        return TrainingSettings(**{**preset, **overrides})
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            cause = (
                f"there is no setting {problem['loc'][0]!r}. Choose from: {', '.join(TrainingSettings.model_fields)}"
            )
        elif problem["loc"]:
            cause = f"{problem['loc'][0]}={problem['input']!r} is impossible: {message[0].lower()}{message[1:]}"
        else:
            cause = message
        raise UserError(f"{source}: {cause}.") from None


class TrainingRecord(BaseModel):
    """What `predict` believes about a checkpoint, whatever the plans say by then."""

    model_config = ConfigDict(frozen=True)

    format: int = RECORD_FORMAT
    run_id: str
    settings: TrainingSettings
    weights_epoch: int
    """After how many epochs the network had these weights."""
    snapshot_epochs: tuple[int, ...]
    """The snapshots that belong to the run, if it ended here."""
    training_cases: tuple[str, ...]
    validation_cases: tuple[str, ...]

    @classmethod
    def read(cls, content: Mapping[str, Any], path: object) -> "TrainingRecord":
        if content["format"] != RECORD_FORMAT or set(content["settings"]) - set(TrainingSettings.model_fields):
            raise UserError(f"{path} was written by a later nnunet-unc. Upgrade nnunet-unc.")
        return cls(**content)
