"""What users choose: the settings of a training, and the options of an ensemble. Neither needs torch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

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

if TYPE_CHECKING:
    import torch

KEY = "nnunet_unc"
"""The key of our settings in a plans configuration, and of our record in a checkpoint."""
DEFAULT_SAMPLES = 10
MAX_SAMPLES = 1000
MAX_PASSES = 1000


class TrainingSettings(BaseModel):
    """How one of our trainers trains. docs/training.md explains each setting.

    The defaults are stock nnU-Net's. A trainer is a preset of these, and a plans configuration overrides the preset.
    """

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
        prerequisites = [
            ("loss=focal", self.loss != "dice_ce", ("focal_gamma", "class_weights")),
            ("schedule=cyclic", self.schedule == "cyclic", ("cycles", "restart_learning_rate")),
            ("schedule=plateau", self.schedule == "plateau", ("plateau_patience", "min_learning_rate")),
            ("dropout above 0", self.dropout > 0, ("dropout_kind",)),
        ]
        for prerequisite, is_met, keys in prerequisites:
            for key in keys:
                if not is_met and getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key}={getattr(self, key)} has no effect without {prerequisite}")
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
        """The number of epochs in one cycle of the learning rate."""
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
"""The preset of each of our trainers, by the name that `nnUNetv2_train -tr` takes."""


def resolve_settings(preset: Mapping[str, Any], overrides: Mapping[str, Any], source: object) -> TrainingSettings:
    """Apply overrides to a trainer's preset. A mistake raises a `UserError` that names `source` and the setting."""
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


Average = Literal["probabilities", "logits"]
"""What the members are averaged as, for the ensemble's probability and mask."""


def check_average(average: str) -> None:
    """Refuse a value that is no `Average`."""
    if average not in get_args(Average):
        raise UserError(f"average must be 'probabilities' or 'logits', not {average!r}.")


_RECORDED = {"recorded": True}
"""Marks an option that a result folder records, so that a rerun with another value is noticed."""
_SHAPES_PROBABILITIES = {**_RECORDED, "shapes_probabilities": True}
"""Marks an option under whose other values a calibration no longer holds. A new one must default to a false value."""


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions:
    """Which members an `Ensemble` has, and how they are run. Each field is also a keyword of `Ensemble`.

    Attributes:
        folds: The folds to use, as numbers or "all". By default these are the numbered folds that are there.
        checkpoint: A file name or glob that chooses each fold's checkpoints. By default these are the fold's
            snapshots if it has any, and else `checkpoint_final.pth`.
        device: "cuda", "cuda:N", "mps" or "cpu". By default it is the best there is.
        step_size: The distance between tiles, as a share of the patch.
        mirror: Whether each tile is averaged over the mirrors that the model was trained with.
        average: With "logits", the probability and the mask come from the mean logits, as in stock nnU-Net.
        precision: "auto", "fp32", "bf16" or "fp16".
        passes: The number of forward passes for each tile, each of which is then a member. They are dealt evenly over
            the folds, then over checkpoints and dropout samples, then over views: mirrors and, once those are used up,
            small shifts with mild changes of intensity. By default every checkpoint and sample runs on all mirrors.
        fast: Whether `passes` is one for each checkpoint or sample, and at least ten where the mirrors allow it.
        samples: The number of dropout samples of each checkpoint. By default it is 10 for our dropout trainers, and
            0 turns dropout off.
        seed: The seed of those samples. It draws the same ones on every device.
        bias_corrected: Whether the inputs have had N4 already. If not, a model that was trained on the output of
            `correct_bias` corrects each input whose header does not say that it was.
        network_from_plans: Whether to build the network from plans.json and never ask the model's trainer, which
            then need not be installed. The weights must fit exactly. The result is right only if the trainer changed
            nothing else about the network, such as its activation.
        reorient: Whether a scan that is stored in another axis order than the training images is brought to theirs.
            The results are on the scan's own grid either way.
        plain_network: Whether the network runs untouched, as in stock nnU-Net. By default it is rewritten for speed,
            and that version is used if it matches the untouched one on the first tiles and is no slower.
        on_device: If false, everything but the network stays in main memory.
        trust: Packages besides torch.nn and dynamic_network_architectures whose network classes the plans may name.
        tune_process: Whether settings of the whole process may be changed for speed, as the command does: glibc's
            allocator for a CPU, which cannot be put back exactly, and cuDNN's autotuning for CUDA.
    """

    folds: Sequence[int | str] | None = None
    checkpoint: str | None = None
    device: "str | torch.device | None" = None
    step_size: float = field(default=0.5, metadata=_SHAPES_PROBABILITIES)
    mirror: bool = field(default=True, metadata=_SHAPES_PROBABILITIES)
    average: Average = field(default="probabilities", metadata=_SHAPES_PROBABILITIES)
    precision: str = field(default="auto", metadata=_RECORDED)
    passes: int | None = field(default=None, metadata=_SHAPES_PROBABILITIES)
    fast: bool = False  # results record the `passes` that it chose
    samples: int | None = field(default=None, metadata=_SHAPES_PROBABILITIES)
    seed: int = field(default=0, metadata=_SHAPES_PROBABILITIES)
    bias_corrected: bool = field(default=False, metadata=_SHAPES_PROBABILITIES)
    network_from_plans: bool = field(default=False, metadata=_SHAPES_PROBABILITIES)
    reorient: bool = True
    plain_network: bool = field(default=False, metadata=_RECORDED)
    on_device: bool = True
    trust: Collection[str] = ()
    tune_process: bool = False

    def __post_init__(self) -> None:
        if not 0.01 <= self.step_size <= 1:
            raise UserError(f"The step size must be between 0.01 and 1, not {self.step_size}.")
        if self.samples is not None and not 0 <= self.samples <= MAX_SAMPLES:
            raise UserError(f"--samples must be from 0 to {MAX_SAMPLES}, not {self.samples}.")
        if self.passes is not None and not 1 <= self.passes <= MAX_PASSES:
            raise UserError(f"--passes must be from 1 to {MAX_PASSES}, not {self.passes}.")
        if self.passes is not None and self.fast:
            raise UserError("--fast chooses the number of passes itself. Pass either it or --passes.")
        check_average(self.average)
        for name in ("folds", "trust"):  # as tuples, which the caller cannot change afterwards
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, str | int) else tuple(value))

    def recorded(self) -> dict[str, Any]:
        """Return the options that a result folder records, as JSON data."""
        return {option.name: getattr(self, option.name) for option in fields(self) if option.metadata.get("recorded")}


PROBABILITY_OPTIONS = tuple(
    option.name for option in fields(EnsembleOptions) if option.metadata.get("shapes_probabilities")
)
"""The names of the options that shape an ensemble's probabilities, and so belong to a calibration's identity."""
