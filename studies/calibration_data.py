"""Does `calibrate` do harm? Real predictions, with the fit on a few random patients."""

import argparse

from calibration_resampling import HEADER, Scored, data_parser, markdown_rows, resample

from nnunet_unc.evaluation.calibration_cases import CalibrationCases
from nnunet_unc.evaluation.study import Reference, Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.results.maps import mean_logit_probabilities


def read_test(arguments: argparse.Namespace, *, out_of_fold: bool) -> dict[str, Scored]:
    """Return each label's summary of all test cases."""
    study = Study.open(arguments.test[:1], arguments.test[1])
    cases = {label: [] for label in study.labels}
    for name in study.cases:
        case = study.first.case(name)
        reference = Reference.read(study.references[name], study.first.dataset, case.grid).label_map.values
        from_mean_logits = mean_logit_probabilities(case.maps)
        for label in study.labels:
            source = from_mean_logits(label).dense() if out_of_fold else None
            cases[label].append(Scored.of(case.probability(label), source, case.labels.mask(reference, label)))
    return {label: Scored.total(scored) for label, scored in cases.items()}


def main() -> None:
    arguments = data_parser(__doc__).parse_args()

    study = Study.open([arguments.result], arguments.reference)
    out_of_fold = study.first.run.settings.out_of_fold and arguments.test is not None
    reader = CalibrationCases(study, Cohort.read(arguments.cases, study.cases).patients, out_of_fold)
    summaries = [reader.summarise_probabilities(name, "dice") for name in study.cases]
    test = read_test(arguments, out_of_fold=out_of_fold) if arguments.test else {}
    print(HEADER)
    for label in study.labels:
        cases = [summary[label] for summary in summaries]
        sizes = sorted({5, 10, 20, 50, len(set(reader.patients.values()))})
        rows = resample(cases, test.get(label), out_of_fold=out_of_fold, sizes=sizes, repeats=arguments.repeats)
        print(markdown_rows(label, rows), flush=True)


if __name__ == "__main__":
    main()
