"""What to do about a run's calibration, with the commands to copy."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.verdicts.advice import Advice
from nnunet_unc.io.files import as_typed
from nnunet_unc.results.result import Result

_HOW_TO_APPLY = "Then give --calibration calibration.json to predict or apply, and judge it on other patients."


@dataclass(frozen=True)
class NextStep:
    """Advice in whole sentences, and the lines for a POSIX shell that follow it."""

    text: str
    commands: Sequence[str] = ()


def next_step(result: Result, scores: Sequence[CohortScore], *, reference: Path, cases: Path | None) -> NextStep | None:
    """Word the advice on one run. If its probabilities need nothing, the result is None.

    Args:
        result: the run.
        scores: its scores for each label.
        reference, cases: the folder of references and the table of cases that the report was given.
    """
    advice = verdicts.advise(result, scores)
    if advice is None:
        return None
    failed_folds = " and ".join(sorted({fold.name for score in scores for fold in score.failed_folds}))
    command = _calibrate_command(result, reference, cases)
    add_patients = "To know, report on more patients."
    if not result.run.settings.out_of_fold:
        add_patients += " Your training cases will do, if you give --out-of-fold to nnunet-unc predict."
    return {
        Advice.DROP_FAILED_FOLDS: NextStep(f"Leave out {failed_folds} or train it again, and then report again."),
        Advice.SAVE_PROBABILITIES: NextStep(
            "To have the probabilities judged, predict with --save_probabilities. For validation folders, run "
            "nnUNetv2_train with --val --npz for each fold."
        ),
        Advice.SAVE_ALL_LABELS: NextStep(
            "Calibrating takes the probability of every label. Predict again without --maps and --labels."
        ),
        Advice.CALIBRATE: NextStep(f"Fit a correction on these patients. {_HOW_TO_APPLY}", [command]),
        Advice.CALIBRATE_AGAIN: NextStep(
            "It is calibrated already, but not well enough for these patients. Run nnunet-unc calibrate again, on the "
            "raw predictions of more patients who are like these."
        ),
        Advice.TEST_CALIBRATION: NextStep("To judge its calibration, report on more patients."),
        Advice.ADD_PATIENTS: NextStep(f"{add_patients} On those, nnunet-unc calibrate can also fit a correction."),
        Advice.ADD_PATIENTS_OR_CALIBRATE: NextStep(
            f"{add_patients} This command fits a correction only if these patients show that it helps. {_HOW_TO_APPLY}",
            [command],
        ),
    }[advice]


def _calibrate_command(result: Result, reference: Path, cases: Path | None) -> str:
    """Write the command that calibrates a run. Its paths are quoted, and give away no parent folder."""
    arguments = ["-i", as_typed(result.folder), "--reference", as_typed(reference)]
    if cases:
        arguments += ["--cases", as_typed(cases)]
    return shlex.join(["nnunet-unc", "calibrate", *map(str, arguments), "-o", "calibration.json"])
