"""How often is a calibrated map above 0.5 on a whole lesion that the mask lacks, and should the mask take it in?"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from calibration_data import read_patients
from calibration_resampling import default_fit
from scipy import ndimage

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.evaluation.study import Reference, Study
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.metrics.agreement import dice
from nnunet_unc.pipeline.recalibrated import recalibrated
from nnunet_unc.results.masks import assess_labels, make_mask

_NEIGHBOURS = ndimage.generate_binary_structure(3, 2)


def compare(study: Study, name: str, calibrations: list[tuple[int, Calibration]]) -> list[dict[str, object]]:
    """Return a row for each label of one test case and each calibration, which comes with its number of patients."""
    case = study.first.case(name)
    reference = Reference.read(study.references[name], study.first.dataset, case.grid).label_map.values
    rows = []
    for patients, calibration in calibrations:
        thresholds = Thresholds.of(LesionOptions(), case.labels, calibration)
        maps = recalibrated(case.maps, calibration)
        label_map = make_mask(maps, thresholds)
        for label in study.labels:
            truth = case.labels.mask(reference, label)
            mask = case.labels.mask(label_map.values, label)
            probable = maps.boxed_map("probability", label).dense() > 0.5
            numbers = ndimage.label(probable, _NEIGHBOURS)[0] if (probable & ~mask).any() else np.zeros(mask.shape, int)
            lacking = np.setdiff1d(numbers[numbers > 0], numbers[mask])
            unlisted = lacking
            if len(lacking):
                of_members = assess_labels(maps, label_map, [label], thresholds, stores_probability=False)[label]
                unlisted = np.setdiff1d(lacking, numbers.ravel()[of_members.candidates.components.indices])
            row = {
                "label": label,
                "patients": patients,
                "scans with one": len(lacking) > 0,
                "lesions": len(lacking),
                "in no member's candidate": len(unlisted),
                "touch the reference": np.isin(lacking, numbers[truth]).sum(),
            }
            masks = {"Dice": mask, "with them": mask | np.isin(numbers, lacking), "with all above 0.5": mask | probable}
            rows.append(row | {key: dice(each.sum(), truth.sum(), (each & truth).sum()) for key, each in masks.items()})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", nargs=2, type=Path, metavar="DIR", help="the result to draw patients from, and its reference")
    add("--test", nargs=2, type=Path, metavar="DIR", required=True, help="the result to count in, and its reference")
    add("--cases", type=Path, help="the table of patients")
    add("--sizes", nargs="+", type=int, default=[10], help="the numbers of patients to fit on, besides all")
    add("--repeats", type=int, default=10)
    arguments = parser.parse_args()

    study, test = (Study.open([result], reference) for result, reference in (arguments.folders, arguments.test))
    out_of_fold = study.first.run.settings.out_of_fold
    by_label = read_patients([study], arguments.cases, out_of_fold=out_of_fold)
    count = len(by_label[study.labels[0]])
    scheme = study.first.dataset.labels
    label_values = dict(zip(scheme.names, scheme.values, strict=True))
    rng = np.random.default_rng(0)
    calibrations = []
    for size in [*np.repeat(arguments.sizes, arguments.repeats), count]:
        drawn = rng.choice(count, size, replace=False)
        fits = {
            label: default_fit([patients[number] for number in drawn], out_of_fold=out_of_fold)
            for label, patients in by_label.items()
        }
        calibration = Calibration.model_construct(labels=fits, label_values=label_values, out_of_fold=out_of_fold)
        calibrations.append((size, calibration))
    rows = pd.DataFrame([row for name in test.cases for row in compare(test, name, calibrations)])
    print("Means for a scan:", rows.groupby(["label", "patients"]).mean().round(4).to_string(), sep="\n")


if __name__ == "__main__":
    main()
