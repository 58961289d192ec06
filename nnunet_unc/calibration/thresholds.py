"""The thresholds that lesion options and a calibration come to."""

from dataclasses import dataclass

import numpy as np

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.calibration.threshold_search import DEFAULT_THRESHOLD
from nnunet_unc.errors import UserError
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import FIRST_STEP, STEPS, LesionOptions


@dataclass(frozen=True)
class Thresholds:
    """How a result's masks are made. Each tuple has one entry for each label of the dataset.

    Several exclusive classes take the argmax, and use no threshold.

    Attributes:
        options: the connectivity, the smallest lesion, and the user's threshold if there is one.
        mask: the threshold on the probability map.
        members: the threshold on each member's raw probability.
        on_raw: whether the mask is made from the probability before its recalibration.
    """

    options: LesionOptions
    mask: tuple[float, ...]
    members: tuple[float, ...]
    on_raw: bool = False

    @classmethod
    def of(cls, options: LesionOptions, labels: LabelScheme, calibration: Calibration | None) -> "Thresholds":
        """Work them out. A calibration moves a mask only by its threshold, never by recalibrating the probability.

        A threshold in `options` is on the recalibrated scale, and takes the place of the calibration's.
        """
        if calibration:
            calibration.require_labels(labels)
        count = len(labels.names)
        if calibration is None or labels.several_classes:
            options = options.for_results(labels)
            thresholds = (options.threshold_or_default,) * count
            return cls(options, mask=thresholds, members=thresholds, on_raw=calibration is not None)

        fits = {name: calibration.labels[name] for name in labels.names}
        if options.threshold is None:
            raw = tuple(_nearest_step(fit.threshold or DEFAULT_THRESHOLD, name) for name, fit in fits.items())
            return cls(options, mask=raw, members=raw, on_raw=True)
        chosen = np.array([options.threshold], np.float32)
        raw = tuple(_nearest_step(float(fit.recalibration.inverse()(chosen)[0]), name) for name, fit in fits.items())
        return cls(options, mask=(options.threshold,) * count, members=raw)

    def raw(self, label: str, labels: LabelScheme) -> float | None:
        """Return a label's threshold on the raw probability, or None if it takes the argmax."""
        return None if labels.several_classes else self.members[labels.index(label)]


def _nearest_step(threshold: float, label: str) -> float:
    """Round a threshold on the raw probability to the steps that members are stored in."""
    step = round(threshold * STEPS)
    if not FIRST_STEP <= step < STEPS:
        raise UserError(
            f"The threshold for {label} is a raw probability of {threshold:.4f}, but members are stored from "
            f"{FIRST_STEP / STEPS} to {1 - 1 / STEPS}. Choose a threshold nearer the middle."
        )
    return step / STEPS
