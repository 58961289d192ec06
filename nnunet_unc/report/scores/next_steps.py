"""What to do about each run's calibration, with the commands to copy."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.evaluate import Evaluation
from nnunet_unc.evaluation.notices import how_to_get_unseen_cases
from nnunet_unc.evaluation.verdicts.advice import Advice
from nnunet_unc.io.files import as_typed
from nnunet_unc.results.records import Provenance

_TEXTS = {
    Advice.CHECK_MODEL: "Check that its training has finished, and that the images have the channels and the "
    "intensities of its training images.",
    Advice.USE_UNSEEN_CASES: "Predictions by members that were trained on the case can neither judge nor calibrate "
    "it. {unseen_cases}",
    Advice.DROP_FAILED_FOLDS: "Leave out {failed_folds} or train it again, and then report again.",
    Advice.SAVE_PROBABILITIES: "To have the probabilities judged, predict with --save_probabilities. For validation "
    "folders, run nnUNetv2_train with --val --npz for each fold.",
    Advice.SAVE_ALL_LABELS: "Calibrating takes the probability of every label. Predict again without --maps and "
    "--labels.",
    Advice.MEND_CASES: "Mend or remove the cases that could not be scored, since nnunet-unc calibrate refuses them. "
    "Then report again.",
    Advice.CALIBRATE: "Fit a correction on these patients.",
    Advice.CALIBRATE_AGAIN: "It is calibrated already, but not well enough for these patients. Run nnunet-unc "
    "calibrate again, on the raw predictions of more patients who are like these.",
    Advice.TEST_CALIBRATION: "To judge its calibration, report on more patients that it was not fitted on.",
    Advice.ADD_PATIENTS: "{add_patients} On those, nnunet-unc calibrate can also fit a correction.",
    Advice.ADD_PATIENTS_OR_CALIBRATE: "{add_patients} This command keeps a correction only if cross-validation on "
    "these patients shows a gain.",
}
_ERROR_MODEL = "It also fits p_real and the expected Dice, which review and triage rank by."
_OUT_OF_FOLD = "Out-of-fold predictions of the training cases will do, except for bounds and a moved threshold."
_UNKNOWN_PROVENANCE = (
    "Run it only if the model was trained on none of them. That could not be checked, so add --held-out to state it, "
    "or there will be no bounds and no triage."
)


@dataclass(frozen=True)
class NextStep:
    """Advice in whole sentences, and the lines for a POSIX shell that follow it."""

    text: str
    commands: Sequence[str] = ()


def next_steps(
    evaluation: Evaluation, scores: Mapping[str, Sequence[CohortScore]], *, reference: Path, cases: Path | None
) -> dict[str, NextStep]:
    """Word the advice on each run that needs any. One whose calibrated copy is in the report needs no second fit.

    Args:
        scores: each run's scores for each label.
        reference, cases: the folder of references and the table of cases that the report was given.
    """
    file_names = _unused_file_names()
    records = [result.run for result in evaluation.study.runs.values()]
    calibrated = {record.ensemble_id for record in records if record.settings.calibration}
    steps = {}
    for run, result in evaluation.study.runs.items():
        provenance = evaluation.provenance[run]
        has_failures = not evaluation.failures.keys().isdisjoint(result.cases)
        advice = verdicts.advise(result, scores[run], provenance, has_failures=has_failures)
        has_command = advice in (Advice.CALIBRATE, Advice.ADD_PATIENTS_OR_CALIBRATE)
        if advice is None or (has_command and result.run.ensemble_id in calibrated):
            continue
        unseen_cases = how_to_get_unseen_cases(result)
        add_patients = "To know, report on more patients."
        if provenance != Provenance.OUT_OF_FOLD:
            add_patients += f" {unseen_cases}"
        failed_folds = " and ".join(sorted({fold.name for score in scores[run] for fold in score.failed_folds}))
        sentences = [
            _TEXTS[advice].format(unseen_cases=unseen_cases, add_patients=add_patients, failed_folds=failed_folds)
        ]
        commands = []
        if has_command:
            output = next(file_names)
            commands.append(_calibrate_command(result.folder, reference, cases, output))
            if provenance == Provenance.UNKNOWN:
                sentences.append(_UNKNOWN_PROVENANCE)
            sentences.append(_ERROR_MODEL)
            sentences.append(f"Then give --calibration {output} to predict or apply, and judge it on other patients.")
            if provenance != Provenance.OUT_OF_FOLD:
                sentences.append(f"If these are your final test patients, fit it on others. {_OUT_OF_FOLD}")
        steps[run] = NextStep(" ".join(sentences), commands)
    return steps


def _unused_file_names() -> Iterator[str]:
    """Yield names for calibrations that the working folder does not hold, since `calibrate` would refuse those."""
    names = itertools.chain(["calibration.json"], (f"calibration_{number}.json" for number in itertools.count(2)))
    return (name for name in names if not Path(name).exists())


def _calibrate_command(folder: Path, reference: Path, cases: Path | None, output: str) -> str:
    """Write the command that calibrates a run. Its paths are quoted, and give away no parent folder."""
    arguments = ["-i", as_typed(folder), "--reference", as_typed(reference)]
    if cases:
        arguments += ["--cases", as_typed(cases)]
    return shlex.join(["nnunet-unc", "calibrate", *map(str, arguments), "-o", output])
