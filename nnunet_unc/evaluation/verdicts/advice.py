"""What a user should do next about a run's probabilities."""

from collections.abc import Sequence
from enum import StrEnum, auto

from nnunet_unc.calibration import paired_test
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.calibration import Evidence, judge_calibration
from nnunet_unc.results.result import Result


class Advice(StrEnum):
    """The next step.

    Attributes:
        DROP_FAILED_FOLDS: a fold has failed, so nothing else can be trusted.
        SAVE_PROBABILITIES: the run has only masks.
        SAVE_ALL_LABELS: it lacks the probability of some label, which a calibration takes.
        CALIBRATE: it is miscalibrated.
        CALIBRATE_AGAIN: it is miscalibrated in spite of a calibration.
        TEST_CALIBRATION: it has a calibration, and the cohort cannot tell whether that is good.
        ADD_PATIENTS: the cohort cannot tell, and is too small to fit a calibration on.
        ADD_PATIENTS_OR_CALIBRATE: the cohort cannot tell, but is large enough to try a fit.
    """

    DROP_FAILED_FOLDS = auto()
    SAVE_PROBABILITIES = auto()
    SAVE_ALL_LABELS = auto()
    CALIBRATE = auto()
    CALIBRATE_AGAIN = auto()
    TEST_CALIBRATION = auto()
    ADD_PATIENTS = auto()
    ADD_PATIENTS_OR_CALIBRATE = auto()


def advise(result: Result, scores: Sequence[CohortScore]) -> Advice | None:
    """Choose the next step for a run, from its scores for each label. None means that it needs nothing."""
    settings = result.run.settings
    if any(score.failed_folds for score in scores):
        return Advice.DROP_FAILED_FOLDS
    if settings.from_masks:
        return Advice.SAVE_PROBABILITIES
    judged = [verdict for score in scores if (verdict := judge_calibration(score))]
    if result.probability_labels and all(verdict.evidence == Evidence.NONE_FOUND for verdict in judged):
        return None
    if result.probability_labels != list(result.dataset.labels.names):
        return Advice.SAVE_ALL_LABELS
    if any(verdict.is_miscalibrated for verdict in judged):
        return Advice.CALIBRATE_AGAIN if settings.calibration else Advice.CALIBRATE
    if settings.calibration:
        return Advice.TEST_CALIBRATION
    can_fit = scores[0].n_patients >= paired_test.MIN_PATIENTS
    return Advice.ADD_PATIENTS_OR_CALIBRATE if can_fit else Advice.ADD_PATIENTS
