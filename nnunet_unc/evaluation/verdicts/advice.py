"""What a user should do next about a run's probabilities."""

from collections.abc import Sequence
from enum import StrEnum, auto

from nnunet_unc.calibration import paired_test
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.calibration import Evidence, finds_nothing, judge_calibration
from nnunet_unc.results.records import Provenance
from nnunet_unc.results.result import Result


class Advice(StrEnum):
    """The next step.

    Attributes:
        CHECK_MODEL: it finds nothing of any label.
        USE_UNSEEN_CASES: it was trained on some of these cases, which `calibrate` refuses.
        DROP_FAILED_FOLDS: a fold has failed, so nothing else can be trusted.
        SAVE_PROBABILITIES: the run has only masks.
        SAVE_ALL_LABELS: it lacks the probability of some label, which a calibration takes.
        MEND_CASES: a calibration may help, but some cases could not be scored, which `calibrate` refuses.
        CALIBRATE: it is miscalibrated.
        CALIBRATE_AGAIN: it is more than slightly miscalibrated in spite of a calibration.
        TEST_CALIBRATION: it has a calibration, and the cohort cannot tell whether that is good, or it was fitted on it.
        ADD_PATIENTS: the cohort is too small to tell or to fit a calibration on, or no reference holds any label.
        ADD_PATIENTS_OR_CALIBRATE: the cohort cannot tell, but is large enough to try a fit.
    """

    CHECK_MODEL = auto()
    USE_UNSEEN_CASES = auto()
    DROP_FAILED_FOLDS = auto()
    SAVE_PROBABILITIES = auto()
    SAVE_ALL_LABELS = auto()
    MEND_CASES = auto()
    CALIBRATE = auto()
    CALIBRATE_AGAIN = auto()
    TEST_CALIBRATION = auto()
    ADD_PATIENTS = auto()
    ADD_PATIENTS_OR_CALIBRATE = auto()


def advise(
    result: Result, scores: Sequence[CohortScore], provenance: Provenance, *, has_failures: bool
) -> Advice | None:
    """Choose the next step for a run. None means that it needs nothing.

    Args:
        scores: its scores for each label.
        provenance: that of all its cases together.
        has_failures: whether any of its cases could not be scored.
    """
    settings = result.run.settings
    present = [score for score in scores if score("reference_lesions").value]
    if present and all(map(finds_nothing, present)):
        return Advice.CHECK_MODEL
    if any(score.failed_folds for score in scores):
        return Advice.DROP_FAILED_FOLDS
    if provenance == Provenance.TRAINED_ON:
        return Advice.USE_UNSEEN_CASES
    if settings.from_masks:
        return Advice.SAVE_PROBABILITIES
    judged = [verdict for score in scores if (verdict := judge_calibration(score))]
    is_cleared = all(verdict.evidence == Evidence.NONE_FOUND for verdict in judged)
    if result.probability_labels and is_cleared and not scores[0].is_in_sample:
        return None
    if result.probability_labels != list(result.dataset.labels.names):
        return Advice.SAVE_ALL_LABELS
    if settings.calibration:
        return Advice.CALIBRATE_AGAIN if any(verdict.is_serious for verdict in judged) else Advice.TEST_CALIBRATION
    if not present:
        return Advice.ADD_PATIENTS
    if has_failures:
        return Advice.MEND_CASES
    if any(verdict.is_miscalibrated for verdict in judged):
        return Advice.CALIBRATE
    can_fit = scores[0].n_patients >= paired_test.MIN_PATIENTS
    return Advice.ADD_PATIENTS_OR_CALIBRATE if can_fit else Advice.ADD_PATIENTS
