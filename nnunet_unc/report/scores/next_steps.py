"""What to do about a run's calibration, with the commands to copy."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.calibration import paired_test
from nnunet_unc.evaluation.calibration_verdict import Evidence, judge_calibration
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.io.files import as_typed
from nnunet_unc.results.result import Result

_HOW_TO_APPLY = "Then give --calibration calibration.json to predict or apply, and judge it on other patients."


@dataclass(frozen=True)
class NextStep:
    """Advice in whole sentences, and the lines for a POSIX shell that follow it."""

    text: str
    commands: Sequence[str] = ()


def next_step(result: Result, scores: Sequence[CohortScore], *, reference: Path, cases: Path | None) -> NextStep | None:
    """Advise on one run. If its probabilities need nothing, the result is None.

    Args:
        result: the run.
        scores: its scores for each label.
        reference, cases: the folder of references and the table of cases that the report was given.
    """
    judged = [verdict for score in scores if (verdict := judge_calibration(score))]
    if failed := sorted({fold.name for score in scores for fold in score.failed_folds}):
        return NextStep(f"Leave out {' and '.join(failed)} or train it again, and then report again.")
    if result.run.settings.from_masks:
        return NextStep(
            "To have the probabilities judged, predict with --save_probabilities. For validation folders, run "
            "nnUNetv2_train with --val --npz for each fold."
        )
    if result.probability_labels and all(verdict.evidence == Evidence.NONE_FOUND for verdict in judged):
        return None
    if result.probability_labels != list(result.dataset.labels.names):
        return NextStep("Calibrating takes the probability of every label. Predict again without --maps and --labels.")
    is_miscalibrated = any(verdict.is_miscalibrated for verdict in judged)
    if is_miscalibrated and result.run.settings.calibration:
        return NextStep(
            "It is calibrated already, but not well enough for these patients. Run nnunet-unc calibrate again, on the "
            "raw predictions of more patients who are like these."
        )
    command = _calibrate_command(result, reference, cases)
    if is_miscalibrated:
        return NextStep(f"Fit a correction on these patients. {_HOW_TO_APPLY}", [command])
    if result.run.settings.calibration:
        return NextStep("To judge its calibration, report on more patients.")
    advice = "To know, report on more patients."
    if not result.run.settings.out_of_fold:
        advice += " Your training cases will do, if you give --out-of-fold to nnunet-unc predict."
    if scores[0].n_patients < paired_test.MIN_PATIENTS:
        return NextStep(f"{advice} On those, nnunet-unc calibrate can also fit a correction.")
    offer = "This command fits a correction only if these patients show that it helps."
    return NextStep(f"{advice} {offer} {_HOW_TO_APPLY}", [command])


def _calibrate_command(result: Result, reference: Path, cases: Path | None) -> str:
    """Write the command that calibrates a run. Its paths are quoted, and start where `report` was run."""
    arguments = ["-i", as_typed(result.folder), "--reference", as_typed(reference)]
    if cases:
        arguments += ["--cases", as_typed(cases)]
    return shlex.join(["nnunet-unc", "calibrate", *map(str, arguments), "-o", "calibration.json"])
