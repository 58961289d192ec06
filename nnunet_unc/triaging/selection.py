"""Learn then Test (Angelopoulos et al. 2021): the score from which on scans are accepted at a stated risk.

A scan's score is the lowest of its labels', and it is bad if any label's Dice is below `min_dice`. The risk of a
threshold is the share of bad scans among those that reach it. Thresholds are tested in a fixed sequence, from a high
one downwards, until the Clopper-Pearson upper bound of that share exceeds the risk. The bound is on the effective
number of scans (Korn and Graubard), since a patient's scans are not independent.

Scans whose empty masks are of the same labels form a stratum, which has a threshold of its own. The strata share the
error probability 1 - level in proportion to their scans (weighted Bonferroni). So with the probability `level`, the
risk holds in every stratum at once, for new patients who are exchangeable with those of the calibration.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from nnunet_unc.calibration.case_model import CaseModel
from nnunet_unc.calibration.conformal import scans_per_patient
from nnunet_unc.errors import UserError

Stratum = tuple[str, ...]
"""The labels whose masks are empty in a scan."""
RISKS = np.arange(1, 100) / 100
"""The risks among which the lowest possible one is looked for."""
_MAX_PATIENTS = 1000
_MAX_TIMES_PATIENTS = 10
"""Beyond both of these, no number of patients is extrapolated from a calibration."""


@dataclass(frozen=True)
class Limit:
    """What the user asks for.

    With the probability `level`, at most the share `risk` of the accepted scans has a Dice below `min_dice`.
    """

    min_dice: float
    risk: float
    level: float

    def __post_init__(self) -> None:
        if not 0 < self.min_dice <= 1 or not 0 < self.risk < 1:
            raise UserError(
                f"--min-dice and --risk are shares between 0 and 1, such as 0.7 and 0.1, not {self.min_dice} and "
                f"{self.risk}."
            )
        if not 0.5 <= self.level < 1:
            raise UserError(f"The level must be from 0.5 to below 1, such as 0.9, not {self.level}.")


@dataclass(frozen=True)
class ThresholdTests:
    """The evidence of one stratum's calibration scans on each threshold.

    Attributes:
        thresholds: (tests,) their distinct scores, from the highest down.
        bad_shares: (tests,) the share of bad scans among those that reach each.
        effective_scans: (tests,) the number of independent scans that those are worth.
        patients: the number of the stratum's patients.
        error_probability: the stratum's part of 1 - level.
    """

    thresholds: np.ndarray
    bad_shares: np.ndarray
    effective_scans: np.ndarray
    patients: int
    error_probability: float

    @classmethod
    def of(
        cls, scans: pd.DataFrame, design_effects: float | None, patients: int, error_probability: float
    ) -> "ThresholdTests":
        """Count scans with the columns `score` and `is_bad`.

        Args:
            design_effects: one for all thresholds, or None to estimate each from the column `patient`.
        """
        scans = scans.sort_values("score", ascending=False)
        counts = np.arange(1, len(scans) + 1)
        is_last_of_ties = ~scans["score"].duplicated(keep="last").to_numpy()
        return cls(
            thresholds=scans["score"].to_numpy()[is_last_of_ties],
            bad_shares=(scans["is_bad"].cumsum().to_numpy() / counts)[is_last_of_ties],
            effective_scans=(counts / (design_effects or _design_effects(scans)))[is_last_of_ties],
            patients=patients,
            error_probability=error_probability,
        )

    def threshold(self, risk: float) -> float:
        """Return the lowest score that is accepted at this risk, or infinity if none is."""
        start = self._start(risk, self.effective_scans)
        if start is None:
            return math.inf
        passed = int(np.logical_and.accumulate(self._upper_bounds[start:] <= risk).sum())
        return float(self.thresholds[start + passed - 1]) if passed else math.inf

    @cached_property
    def thresholds_by_risk(self) -> np.ndarray:
        """The `threshold` at each of `RISKS`."""
        return np.array([self.threshold(risk) for risk in RISKS])

    def lowest_risk(self, score: float = 1, above: float = 0) -> float:
        """Return the lowest of `RISKS` beyond `above` at which this score is accepted, or NaN if there is none."""
        risks = RISKS[(self.thresholds_by_risk <= score) & (above < RISKS)]
        return float(risks[0]) if len(risks) else math.nan

    def patients_needed(self, risk: float) -> int | None:
        """Return how many patients like these it takes to accept anything, or None if no likely number would do."""
        most = max(_MAX_PATIENTS, _MAX_TIMES_PATIENTS * self.patients)
        for patients in range(self.patients + 1, most + 1):
            scans = self.effective_scans * patients / self.patients
            start = self._start(risk, scans)
            if start is not None and self._upper_bound(self.bad_shares[start], scans[start]) <= risk:
                return patients
        return None

    def _start(self, risk: float, scans: np.ndarray) -> int | None:
        """Return the first test of the sequence, or None if even scans that are all good would be too few.

        With the fewest scans that could pass, a single bad one ends the sequence. With all scans, nothing is selected.
        So it starts at the geometric mean of those two numbers.
        """
        fewest = math.log(self.error_probability) / math.log1p(-risk)
        is_enough = scans >= max(fewest, math.sqrt(fewest * scans[-1]))
        return int(is_enough.argmax()) if is_enough.any() else None

    @cached_property
    def _upper_bounds(self) -> np.ndarray:
        return self._upper_bound(self.bad_shares, self.effective_scans)

    def _upper_bound(self, shares: np.ndarray, scans: np.ndarray) -> np.ndarray:
        return np.where(shares < 1, betaincinv(scans * shares + 1, scans * (1 - shares), 1 - self.error_probability), 1)


def _design_effects(scans: pd.DataFrame) -> np.ndarray:
    """Return Kish's design effect, 1 + (scans per patient - 1) ICC, of the first scan, the first two, and so on."""
    earlier_scans = scans.groupby("patient").cumcount().to_numpy()
    other_scans_per_patient = 2 * earlier_scans.cumsum() / np.arange(1, len(scans) + 1)
    return 1 + other_scans_per_patient * _intraclass_correlation(
        scans["patient"].to_numpy(), scans["is_bad"].to_numpy()
    )


def _intraclass_correlation(patients: np.ndarray, is_bad: np.ndarray) -> float:
    """Return the correlation of being bad over all pairs of scans of one patient, from 0 to 1.

    A few patients often lack one whose scans are all bad, and then understate it. So one such patient is added.
    """
    added = math.ceil(scans_per_patient(patients.tolist()))
    patients = np.append(patients, [patients.max() + 1] * added)
    residuals = np.append(is_bad, [1.0] * added)
    residuals -= residuals.mean()
    sizes = np.bincount(patients)
    scale = (sizes * (sizes - 1)).sum() * residuals.var()
    products = np.square(np.bincount(patients, residuals)).sum() - np.square(residuals).sum()
    return float(np.clip(products / scale, 0, 1)) if scale else 1


def threshold_tests(models: Mapping[str, CaseModel], limit: Limit) -> dict[Stratum, ThresholdTests]:
    """Return the tests of each stratum that the calibration has scans of.

    Args:
        models: those of the labels that are judged. If they have no `keys`, there must be only one.
    """
    if not all(model.keys for model in models.values()):
        (model,) = models.values()
        return _tests_without_keys(model, limit)
    tables = {
        label: pd.DataFrame(model.keys).join(pd.DataFrame(model.scores, columns=["score", "dice"]))
        for label, model in models.items()
    }
    # The patients who set a label's threshold have no score of it.
    labels = pd.concat({label: table.set_index("scan") for label, table in tables.items()}, axis=1, join="inner")
    patients, scores, dice, is_empty = (
        labels.xs(name, axis=1, level=1) for name in ("patient", "score", "dice", "is_empty")
    )
    scans = pd.DataFrame(
        {
            "patient": patients.iloc[:, 0],
            "score": scores.min(axis=1),
            "is_bad": dice.min(axis=1) < limit.min_dice,
            "stratum": [tuple(is_empty.columns[row]) for row in is_empty.to_numpy(bool)],
        }
    )
    return {
        stratum: ThresholdTests.of(rows, None, rows["patient"].nunique(), (1 - limit.level) * len(rows) / len(scans))
        for stratum, rows in scans.groupby("stratum")
    }


def _tests_without_keys(model: CaseModel, limit: Limit) -> dict[Stratum, ThresholdTests]:
    """Formats 2 and 3 do not say which masks were empty or whose they were, so the worst is assumed.

    Every mask with a Dice of 1 is taken to be empty, and to be its patient's only scan. The other scans of a patient
    are taken to be all alike. Only non-empty masks are accepted.
    """
    scans = pd.DataFrame(model.scores, columns=["score", "dice"]).query("dice < 1")
    if scans.empty:
        return {}
    scans = scans.assign(is_bad=scans["dice"] < limit.min_dice)
    design_effect = min(1 + (model.scans_per_patient - 1) * len(model.scores) / len(scans), len(scans))
    return {(): ThresholdTests.of(scans, design_effect, min(model.patients, len(scans)), 1 - limit.level)}
