"""The calibration file: what `calibrate` fitted, and how it is applied."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, ValidationError, model_validator
from scipy.special import expit, logit

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest, read_json
from nnunet_unc.lesions.masks import LesionOptions

FORMAT = 1
Method = Literal["none", "temperature", "platt", "isotonic"]
Share = Annotated[float, Field(ge=0, lt=1)]
_REMEDY = "Make it again with `nnunet-unc calibrate`."
_SHAPING = ("step_size", "mirror", "average", "fast", "samples", "seed", "out_of_fold", "bias_corrected")


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Recalibration(_Part):
    """A strictly increasing map of the logit: a line, or straight pieces between knots with slope 1 beyond them."""

    method: Method = "none"
    slope: PositiveFloat = 1
    """1 / temperature."""
    intercept: float = 0
    knots: tuple[tuple[float, float], ...] = ()

    @model_validator(mode="after")
    def _increasing(self) -> Self:
        if len(self.knots) > 1 and np.diff(self.knots, axis=0).min() <= 0:
            raise ValueError("the knots must increase")
        return self

    def __call__(self, probability: np.ndarray) -> np.ndarray:
        """0 stays 0, as outside the crop."""
        if self.method == "none":
            return probability
        with np.errstate(divide="ignore"):
            return expit(self.logits(logit(np.minimum(probability, 1 - 2**-25, dtype=np.float64)))).astype(np.float32)

    def logits(self, raw: np.ndarray) -> np.ndarray:
        if not self.knots:
            return self.slope * raw + self.intercept
        x, y = np.array(self.knots).T
        return raw + np.interp(raw, x, y - x)

    def inverse(self) -> "Recalibration":
        knots = tuple((y, x) for x, y in self.knots)
        return Recalibration(
            method=self.method, slope=1 / self.slope, intercept=-self.intercept / self.slope, knots=knots
        )


class LesionModel(_Part):
    """The log-odds that a lesion is a true positive, from one measure of doubt and the logarithm of its size."""

    doubt: Literal["lsu", "mean_entropy"]
    size: Literal["volume_ml", "voxels"]
    coefficients: tuple[float, float]
    intercept: float

    def __call__(self, lesions: pd.DataFrame) -> np.ndarray:
        return expit(lesion_features(lesions, self.doubt, self.size) @ self.coefficients + self.intercept)


def lesion_features(lesions: pd.DataFrame, doubt: str, size: str) -> np.ndarray:
    return np.column_stack([lesions[doubt].to_numpy(float), np.log(lesions[size].to_numpy(float))])


class Bounds(_Part):
    """Conformal bounds. Both are in terms of the raw probability, so they depend on nothing else that was fitted."""

    level: Share
    volume_factor: NonNegativeFloat
    generous_threshold: Share | None
    """None if too few patients have this label."""


class LabelCalibration(_Part):
    recalibration: Recalibration
    threshold: Share | None
    """On the raw probability. None with several exclusive classes."""
    lesion_model: LesionModel | None = None
    bounds: Bounds | None = None
    cross_validation: dict[str, float] = {}
    """The scores behind each choice, for the reader."""


def ensemble_id(ensemble: str, settings: Mapping[str, Any]) -> str:
    """A hash of the members and of every setting that shapes their probability."""
    return digest([ensemble, {key: settings[key] for key in _SHAPING if settings.get(key)}])


def case_marks(case: str, checksums: list[str]) -> set[str]:
    """Short hashes of a case's name and of its input files, by which it is known again without being named."""
    return {digest(mark)[:12] for mark in (case, checksums) if mark}


class Calibration(_Part):
    """The content of a calibration file; `read` opens one."""

    format: int = FORMAT
    version: str
    ensemble: str
    """Its `ensemble_id`."""
    members: int
    out_of_fold: bool
    patients: int
    connectivity: Literal[6, 18, 26]
    min_lesion_voxels: Annotated[int, Field(ge=1)]
    label_values: dict[str, tuple[int, ...]]
    labels: dict[str, LabelCalibration]
    fitted_on: tuple[str, ...]
    """The `case_marks` of the cases."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if set(self.labels) != set(self.label_values):
            raise ValueError("labels and label_values must name the same labels")
        return self

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        return cls.parse(read_json(path, _REMEDY), path)

    @classmethod
    def parse(cls, content: Any, path: Path) -> "Calibration":
        if isinstance(content, dict) and "fitted_on" in content and content.get("format") != FORMAT:
            raise UserError(f"{path} has calibration format {content.get('format')}, not {FORMAT}. Upgrade nnunet-unc.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
            raise UserError(f"{path} is no calibration file ({cause}). {_REMEDY}") from None

    @property
    def lesion_options(self) -> LesionOptions:
        return LesionOptions(None, self.connectivity, self.min_lesion_voxels)

    def was_fitted_on(self, case: str, checksums: list[str]) -> bool:
        return not case_marks(case, checksums).isdisjoint(self.fitted_on)


def volume_guess(probability: np.ndarray) -> tuple[int, float]:
    """In voxels, the centre and the unit of a volume interval: the volume above 0.5, and 1 + sum of p (1 - p)."""
    spread = math.fsum(float((plane * (1 - plane)).sum(dtype=np.float64)) for plane in probability)
    return int(np.count_nonzero(probability > 0.5)), 1 + spread
