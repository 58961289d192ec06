"""Opening the cases that `calibrate` is given: training cases out of fold, held-out cases, or both."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nnunet_unc.calibration.file import RestsOn
from nnunet_unc.calibration.paired_test import MIN_PATIENTS
from nnunet_unc.calibration.training_model import TrainingModel
from nnunet_unc.errors import UserError, name_some
from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.files import StrPath
from nnunet_unc.results.opening import open_runs
from nnunet_unc.results.records import CaseRecord, Provenance
from nnunet_unc.results.result import Result

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationSet:
    """The cases of one result that have a reference.

    Attributes:
        reader: compares them with their references.
        records: the record of each.
        rests_on: what is known of whether the members were trained on them.
    """

    reader: CalibrationCases
    records: Mapping[str, CaseRecord]
    rests_on: RestsOn

    @property
    def result(self) -> Result:
        """The predictions."""
        return self.reader.study.first

    @property
    def patients(self) -> set[str]:
        """The patients of these cases."""
        return set(self.reader.patients.values())

    def checksums(self) -> list[Sequence[str]]:
        """List the groups of checksums by which these cases are known again."""
        study = self.reader.study
        return [
            checksums
            for case, record in self.records.items()
            for checksums in (record.inputs.files, record.images, study.reference_checksums(case))
        ]

    @cached_property
    def of_unseen_patients(self) -> dict[str, str]:
        """Each out-of-fold case's patient, without the patients who have, or may have, a scan in another fold."""
        patients = self.reader.patients
        folds: dict[str, set[object]] = {patient: set() for patient in self.patients}
        for case, record in self.records.items():
            known = tuple(record.inputs.members) if self.result.run.knows_checkpoints else record.fold
            folds[patients[case]].add(known or (case,))
        if split := sorted(patient for patient, found in folds.items() if len(found) > 1):
            logger.warning(
                "%d of the %d training patients have scans in several folds, or in unknown ones, so a fold may have "
                "been trained on their other scans: %s. They are left out of the error model. To use them, train on a "
                "split by patient.",
                len(split),
                len(folds),
                name_some(split),
            )
        return {case: patient for case, patient in patients.items() if len(folds[patient]) == 1}


def open_sets(
    folders: Sequence[StrPath], references: Sequence[Path], cases: Path | None, *, held_out: bool
) -> tuple[CalibrationSet, CalibrationSet | None]:
    """Open one result, or one of each kind.

    Args:
        references: the folders of their reference masks.
        cases: the table of their patients.
        held_out: whether the user states that the cases are held out, where that cannot be checked.

    Returns:
        The set that the probabilities are calibrated on, and the out-of-fold set. The first is the held-out one if
        there is one, and otherwise the out-of-fold set too.
    """
    if not references:
        raise UserError("Name the folder of the reference masks.")
    runs = open_runs(folders, references[0])
    if len(runs) > 2:
        raise _too_many_runs(runs)
    chosen = _references_of(list(runs.values()), references)
    studies = [Study.of({name: run}, folder) for (name, run), folder in zip(runs.items(), chosen, strict=True)]
    cohort = Cohort.read(cases, sorted({case for study in studies for case in study.cases}))
    sets = [_open_set(study, cohort, held_out=held_out) for study in studies]
    training = next((each for each in sets if each.rests_on == "out_of_fold"), None)
    others = [each for each in sets if each.rests_on != "out_of_fold"]
    if len(sets) == 1:
        return sets[0], training
    if training is None or not others:
        raise _too_many_runs(runs)
    _require_one_model(others[0].result, training.result)
    _require_other_patients(others[0], training)
    study = _without_copies(others[0], training)
    return others[0] if study == others[0].reader.study else _open_set(study, cohort, held_out=held_out), training


def _too_many_runs(runs: Mapping[str, Result]) -> UserError:
    return UserError(
        f"{' and '.join(runs)} are different runs. Give one of training cases out of fold, one of held-out cases, or "
        "one of each. The validation folders of one model are one run, and `nnunet-unc combine` makes one run of an "
        "ensemble's members."
    )


def _references_of(runs: Sequence[Result], references: Sequence[Path]) -> list[Path]:
    """Give each run the only folder that has masks named like its cases, or else the one at its own place."""
    if len(references) > len(runs):
        raise UserError(f"There are {len(references)} folders of references for {len(runs)} run(s). Give one for each.")
    chosen = []
    for place, run in enumerate(runs):
        fitting = [folder for folder in references if not run.dataset.masks(folder).keys().isdisjoint(run.cases)]
        chosen.append(fitting[0] if len(fitting) == 1 else references[min(place, len(references) - 1)])
    return chosen


def _open_set(study: Study, cohort: Cohort, *, held_out: bool) -> CalibrationSet:
    result = study.first
    result.require_probabilities()
    if result.run.settings.calibration:
        raise UserError(f"{result.folder} is calibrated already. Fit on the raw result that it came from.")
    records = {case: result.record(case) for case in study.cases}
    rests_on = _check_provenance(result, records, held_out=held_out)
    patients = {case: cohort.patients[case] for case in study.cases}
    if (count := len(set(patients.values()))) < MIN_PATIENTS:
        raise UserError(
            f"Cross-validation needs at least {MIN_PATIENTS} patients with a reference; {result.folder} has {count}. "
            "Add more."
        )
    return CalibrationSet(CalibrationCases(study, patients, out_of_fold=rests_on == "out_of_fold"), records, rests_on)


def _check_provenance(predictions: Result, records: Mapping[str, CaseRecord], *, held_out: bool) -> RestsOn:
    """Refuse training cases, and say what is known of all cases together."""
    if seen := [case for case, record in records.items() if record.provenance == Provenance.TRAINED_ON]:
        raise UserError(
            f"The members of {predictions.folder} were trained on {name_some(seen)}, so they are too good on them. "
            "Predict with --out-of-fold, or use held-out cases under names of their own."
        )
    provenance = Provenance.merge(record.provenance for record in records.values())
    if provenance == Provenance.OUT_OF_FOLD:
        return "out_of_fold"
    if provenance == Provenance.HELD_OUT:
        return "held_out"
    if held_out:
        return "declared_held_out"
    how = (
        "predict them with --splits FILE" if predictions.run.knows_checkpoints else "start again from the stock folders"
    )
    logger.warning(
        "Whether the members of %s were trained on these cases could not be checked, and a fit on training cases is "
        "wrong. To have it checked, set nnUNet_preprocessed to where the dataset's splits_final.json is and %s. If you "
        "know that they were not, pass --held-out.",
        predictions.folder,
        how,
    )
    return "unknown"


def _require_one_model(held_out: Result, training: Result) -> None:
    if not TrainingModel.of(training.checkpoints(), training.dataset, {}).has_weights(
        held_out.checkpoints(), held_out.dataset
    ):
        raise UserError(
            f"{held_out.folder} and {training.folder} were not predicted with the same checkpoints. Predict the "
            "training cases with --out-of-fold, and with the checkpoints that predicted the held-out ones."
        )
    if held_out.run.settings.masked != training.run.settings.masked:
        raise UserError(f"Only one of {held_out.folder} and {training.folder} was made with --mask. Make both alike.")


def _require_other_patients(held_out: CalibrationSet, training: CalibrationSet) -> None:
    """A held-out case that the model's splits do not name may still be of a training patient, or be a renamed copy."""
    training_scans = {tuple(record.images) for record in training.records.values() if record.images}
    training_patients = training.patients
    shared = [
        case
        for case, record in held_out.records.items()
        if held_out.reader.patients[case] in training_patients or tuple(record.images) in training_scans
    ]
    if shared:
        raise UserError(
            f"{name_some(shared)} of {held_out.result.folder} has the name, the patient or the image of a training "
            f"case in {training.result.folder}, and so is not held out. Take such cases out of its references."
        )


def _without_copies(held_out: CalibrationSet, training: CalibrationSet) -> Study:
    """Leave out the cases whose reference is the very file of one training case. Stock folders show no other sign.

    An empty reference, or one that several training cases have, says nothing about the scan.
    """
    study = held_out.reader.study
    counts = Counter(tuple(training.reader.study.reference_checksums(case)) for case in training.records)
    same = [case for case in study.cases if counts[tuple(study.reference_checksums(case))] == 1]
    read_mask = held_out.result.dataset.read_mask
    if copies := [case for case in same if read_mask(study.references[case], held_out.result.grid(case)).any()]:
        logger.warning(
            "%d held-out case(s) have the same reference as a training case, so they may be renamed copies and are "
            "left out: %s.",
            len(copies),
            name_some(copies),
        )
    return replace(study, cases=[case for case in study.cases if case not in copies])
