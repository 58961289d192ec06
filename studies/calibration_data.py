"""What does `calibrate` gain, and what can it cost? Real predictions, with the fit on a few random patients."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from calibration_resampling import HEADER, SIZES, Scored, markdown_rows, resample

from nnunet_unc.calibration.recalibration import Histograms, RegionHistograms, fit_recalibration
from nnunet_unc.calibration.reliability import CANDIDATE_FLOOR, Reliability
from nnunet_unc.calibration.scoring import FINE_BINS, fine_bins
from nnunet_unc.calibration.threshold_search import THRESHOLDS
from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort


def read_patients(studies: Sequence[Study], cases: Path | None, *, out_of_fold: bool) -> dict[str, list[Scored]]:
    """Return each label's summary of each patient."""
    labels: dict[str, dict[str, Scored]] = {}
    for study in studies:
        reader = CalibrationCases(study, Cohort.read(cases, study.cases).patients, out_of_fold)
        for name in study.cases:
            for label, case in reader.summarise_probabilities(name, "dice").items():
                counts = np.zeros((len(THRESHOLDS), 2)) if case.threshold_counts is None else case.threshold_counts
                patients = labels.setdefault(label, {})
                patients[case.patient] = patients.get(case.patient, 0) + Scored(case.histograms, counts)
    return {label: list(patients.values()) for label, patients in labels.items()}


def as_calibrated(patients: Sequence[Scored]) -> list[Scored]:
    """Return the patients as a model would see them that is calibrated on exactly these, by isotonic regression."""
    isotonic = fit_recalibration("isotonic", Histograms.stack([patient.histograms for patient in patients]))
    probability = isotonic(np.nan_to_num(sum(patients).histograms.raw.all.predicted))
    bins = fine_bins(probability)

    def moved(fine: Reliability, kept: np.ndarray) -> Reliability:
        sums = (fine.counts, fine.counts * probability, fine.positives)
        return Reliability(*(np.bincount(bins, values * kept, minlength=FINE_BINS) for values in sums))

    calibrated = []
    for patient in patients:
        fine = patient.histograms.raw.all
        regions = RegionHistograms(moved(fine, probability >= 0), moved(fine, probability >= CANDIDATE_FLOOR))
        calibrated.append(Scored(Histograms(regions, regions), np.zeros_like(patient.counts)))
    return calibrated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="RESULT REFERENCE", help="the patients to draw from, in pairs")
    add("--test", nargs="+", type=Path, default=[], help="likewise; by default the patients who are not drawn")
    add("--cases", type=Path, help="the table of patients")
    add("--sizes", nargs="+", type=int, default=SIZES, help="the numbers of patients to fit on")
    add("--repeats", type=int, default=400)
    add("--calibrated", action="store_true", help="calibrate the model first, to see what a needless fit costs")
    arguments = parser.parse_args()
    if arguments.calibrated and arguments.test:
        parser.error("--calibrated scores the patients who are not drawn, so leave --test out")

    def open_pairs(folders: Sequence[Path]) -> list[Study]:
        return [Study.open([result], reference) for result, reference in zip(folders[::2], folders[1::2], strict=True)]

    studies = open_pairs(arguments.folders)
    out_of_fold = studies[0].first.run.settings.out_of_fold and bool(arguments.test)
    tests = read_patients(open_pairs(arguments.test), arguments.cases, out_of_fold=out_of_fold)
    print(HEADER)
    for label, patients in read_patients(studies, arguments.cases, out_of_fold=out_of_fold).items():
        pool = as_calibrated(patients) if arguments.calibrated else patients
        test = sum(tests[label]) if tests else None
        rows = resample(pool, test, out_of_fold=out_of_fold, sizes=arguments.sizes, repeats=arguments.repeats)
        print(markdown_rows(label, rows), flush=True)


if __name__ == "__main__":
    main()
