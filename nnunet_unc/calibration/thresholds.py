"""The thresholds that lesion options and a calibration come to."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.calibration.fitted import Calibration
from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import FIRST_STEP, STEPS, LesionOptions


@dataclass(frozen=True)
class Thresholds:
    """For each label, where its probability map is cut, and where the members' raw probabilities are."""

    options: LesionOptions
    mask: tuple[float, ...]
    members: tuple[float, ...]

    @classmethod
    def of(cls, options: LesionOptions, labels: LabelScheme, calibration: Calibration | None) -> "Thresholds":
        if calibration and calibration.label_values != dict(zip(labels.names, labels.values, strict=True)):
            raise UserError(
                f"The calibration is for the labels {calibration.label_values}, but the model has {labels.names} "
                f"with the values {labels.values}. Use a calibration of this dataset."
            )
        if calibration is None or labels.several_classes:
            options = options.for_results(labels)
            return cls(options, *[(options.threshold_or_default,) * len(labels.names)] * 2)
        mask, members = [], []
        for name in labels.names:
            fit = calibration.labels[name]
            raw = fit.threshold or 0.5
            if options.threshold is not None:
                raw = float(fit.recalibration.inverse()(np.array([options.threshold], np.float32))[0])
            if not FIRST_STEP <= (step := round(raw * STEPS)) < STEPS:
                raise UserError(
                    f"The threshold for {name} is a raw probability of {raw:.4f}, but members are stored from "
                    f"{FIRST_STEP / STEPS} to {1 - 1 / STEPS}. Choose a threshold nearer the middle."
                )
            members.append(step / STEPS)
            mask.append(options.threshold or float(fit.recalibration(np.array([step / STEPS], np.float32))[0]))
        return cls(options, tuple(mask), tuple(members))
