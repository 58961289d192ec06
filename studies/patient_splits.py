"""What the studies of triage and of the bounds share: results with their references, dealt anew by patient."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_model import CaseModel, fit_case_model, number_scans
from nnunet_unc.calibration.lesion_features import lesion_features
from nnunet_unc.calibration.mask_fitting import MaskSummary
from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.study import Reference, Study
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.metrics.detection import TRUE_POSITIVE, match_lesions
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.maps import mean_logit_probabilities

LEVEL = 0.9


@dataclass(frozen=True)
class Scan:
    """One case: its patient, the summary of each label's mask, what is known of its image, and its `findings`."""

    patient: str
    labels: dict[str, MaskSummary]
    image: ScanRecord | None
    findings: pd.DataFrame

    @property
    def lowest_dice(self) -> float:
        return min(summary.scored.dice for summary in self.labels.values())


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments that `read` takes, and the sizes and the number of the draws."""
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = options.add_argument
    add("--pool", nargs=2, type=Path, action="append", required=True, metavar=("RESULT", "REFERENCE"))
    add("--cases", type=Path, help="the table of patients")
    add("--patients", nargs="+", type=int, required=True, help="the sizes of the calibration")
    add("--repeats", type=int, default=200)
    return options


def read(arguments: argparse.Namespace) -> list[Scan]:
    """Read the cases of all pooled results, with their masks as they are."""
    return [scan for result, reference in arguments.pool for scan in read_pool(result, reference, arguments.cases)]


def read_pool(result: Path, reference: Path, cases: Path | None) -> list[Scan]:
    """Read the cases of one result. `cases` is the table of patients."""
    study = Study.open([result], reference)
    patients = Cohort.read(cases, study.cases).patients
    reader = CalibrationCases(study, patients, out_of_fold=False)
    scans = []
    for name in study.cases:
        case = study.first.case(name)
        truth = Reference.read(study.references[name], study.first.dataset, case.grid).label_map
        labels = reader.summarise_masks(name, study.first.thresholds)
        scans.append(Scan(patients[name], labels, case.record.scan, findings(case, truth)))
    return scans


def findings(case: CaseResult, truth: LabelMap) -> pd.DataFrame:
    """List a case's findings with their `label` and `kind`, their features, and whether each `is_real`."""
    tables = []
    for label in case.labels.names:
        probability = mean_logit_probabilities(case.maps)(label)
        true_lesions = truth.components(label, case.thresholds.options.connectivity)
        assessment = case.assessment(label)
        for kind, found in (("lesion", assessment.lesions), ("candidate", assessment.candidates)):
            is_real = match_lesions(found.components, true_lesions).outcome == TRUE_POSITIVE
            features = lesion_features(found.components, probability, case.grid).set_axis(found.table.index)
            tables.append(found.table.join(features).assign(label=label, kind=kind, is_real=is_real))
    return pd.concat(tables)


def splits(scans: list[Scan], size: int, repeats: int) -> Iterator[tuple[list[Scan], list[Scan]]]:
    """Yield the scans of so many random patients, and those of the others."""
    patients = sorted({scan.patient for scan in scans})
    rng = np.random.default_rng(0)
    for _ in range(repeats):
        drawn = set(rng.permutation(patients)[:size])
        yield [scan for scan in scans if scan.patient in drawn], [scan for scan in scans if scan.patient not in drawn]


def bootstrap_samples(scans: list[Scan], size: int, repeats: int) -> Iterator[list[Scan]]:
    """Yield the scans of so many patients, drawn with replacement. All scans together are then the population."""
    by_patient = defaultdict(list)
    for scan in scans:
        by_patient[scan.patient].append(scan)
    patients = list(by_patient.values())
    rng = np.random.default_rng(0)
    for _ in range(repeats):
        drawn = rng.integers(len(patients), size=size)
        yield [_renamed(scan, str(number)) for number, patient in enumerate(drawn) for scan in patients[patient]]


def _renamed(scan: Scan, patient: str) -> Scan:
    labels = {label: replace(each, scored=replace(each.scored, patient=patient)) for label, each in scan.labels.items()}
    return replace(scan, patient=patient, labels=labels)


def case_models(scans: list[Scan], training: Sequence[Scan] = ()) -> dict[str, CaseModel]:
    """Fit each label's model of Dice on held-out scans and any training scans, as `calibrate` does."""
    numbers = number_scans([[summary.scored for summary in scan.labels.values()] for scan in scans])
    models = {}
    for label in scans[0].labels:
        held_out = dict(zip(numbers, (scan.labels[label].scored for scan in scans), strict=True))
        models[label] = fit_case_model(held_out, None, LEVEL, [scan.labels[label].scored for scan in training])
    return models
