"""How often do the 95% intervals of the report's AUROCs, and of their gains over size, hold the truth?

    python studies/auroc_coverage.py [--repeats N]
    python studies/auroc_coverage.py --reports REPORT ... [--cases FILE]

The truth is the value for a whole population. Cohorts of 10, 20 and 50 patients are drawn from it with replacement.
Without --reports the populations are simulated. With it, each is the first run and label of a report's folder.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from nnunet_unc.evaluation.discrimination import discriminate
from nnunet_unc.metrics.intervals import Jackknife
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.table import AUROC_PREDICTORS

SIZES = (10, 20, 50)
PATIENTS = 3000
MIN_PRINTED = 0.25
"""Coverage is among the cohorts that got an interval. It is tabulated if at least this share did."""


def simulate_lesions(rng, load, real, signal):
    """Patients have a median of `load` lesions, and differ in their log-odds around `real` and in each measure."""
    patient = np.repeat(np.arange(PATIENTS), 1 + rng.poisson(load * rng.lognormal(0, 0.8, PATIENTS)))

    def noise(sd):
        return sd * (0.8 * rng.normal(size=len(patient)) + 0.6 * rng.normal(size=PATIENTS)[patient])

    risk = noise(1)
    lesions = {
        "error": rng.random(len(patient)) > expit(real + noise(0.7) - signal * risk),
        "p_real": expit(noise(0.3) - risk),
        "lsu": risk + noise(0.8),
        "mean_entropy": risk + noise(0.6),
        "voxels": np.ceil(np.exp(3 - risk + noise(0.8))),
    }
    return pd.DataFrame(lesions, dtype=float).assign(patient=patient)


def simulate_cases(rng, scans, failures, noise):
    """Patients have a mean of `scans` scans, of which a share of `failures` has a Dice of 0."""
    patient = np.repeat(np.arange(PATIENTS), 1 + rng.poisson(scans - 1, PATIENTS))
    quality = 0.7 * rng.normal(size=PATIENTS)[patient] + 0.7 * rng.normal(size=len(patient))

    def seen(sd):
        return quality + rng.normal(0, sd * noise, len(patient))

    failed = rng.random(len(patient)) < 2 * failures * expit(-2 * quality)
    agreement = seen(0.8)
    cases = {
        "error": np.where(failed, 1, expit(-1 - seen(0.5))),
        "expected_dice": expit(seen(0.5)),
        "pairwise_dice": expit(agreement),
        "psu": expit(rng.normal(0, 0.1, len(patient)) - agreement),
        "mean_entropy": -seen(1),
        "volume_voxels": np.ceil(np.exp(5 + seen(1))),
    }
    return pd.DataFrame(cases).assign(patient=patient)


def simulated_populations(rng):
    """Return each population's items, by its scale and its name."""
    return {
        (Scale.LESION, "many lesions"): simulate_lesions(rng, load=12, real=0.5, signal=1.5),
        (Scale.LESION, "few lesions, few false"): simulate_lesions(rng, load=2, real=3, signal=1.5),
        (Scale.LESION, "nearly separable"): simulate_lesions(rng, load=4, real=1.5, signal=5),
        (Scale.LESION, "no signal"): simulate_lesions(rng, load=4, real=1, signal=0),
        (Scale.CASE, "one scan"): simulate_cases(rng, scans=1, failures=0, noise=1),
        (Scale.CASE, "several scans, some failures"): simulate_cases(rng, scans=3, failures=0.2, noise=1),
        (Scale.CASE, "nearly concordant"): simulate_cases(rng, scans=1, failures=0.03, noise=0.3),
        (Scale.CASE, "little signal"): simulate_cases(rng, scans=1, failures=0.1, noise=4),
    }


def real_populations(report, patients):
    """Return the lesions and the non-empty masks of a report, as `simulated_populations` does."""
    lesions, cases = (pd.read_csv(report / f"{name}.csv", dtype={"case": str}) for name in ("lesions", "cases"))
    first = cases.loc[:0, ["run", "label"]]
    lesions = lesions.merge(first).query("outcome not in ('missed', 'ignored')")
    cases = cases.merge(first).query("volume_voxels > 0")
    tables = {
        Scale.LESION: lesions.assign(error=(lesions["outcome"] != "true_positive").astype(float)),
        Scale.CASE: cases.assign(error=1 - cases["dice"]),
    }
    return {
        (scale, report.name): table.assign(patient=[patients.get(case, case) for case in table["case"]])
        for scale, table in tables.items()
    }


def coverage(scale, items, size, repeats, rng):
    """Return for each interval the share of cohorts of `size` patients that got it, and its coverage in those."""
    columns = {name: items[name].to_numpy(float) for name in ("error", *AUROC_PREDICTORS[scale]) if name in items}
    rows_by_patient = list(items.groupby("patient").indices.values())

    def estimates(patients):
        rows = np.concatenate(patients)
        positions = np.repeat(np.arange(len(patients)), [len(each) for each in patients])
        chosen = {name: values[rows] for name, values in columns.items()}
        return discriminate(scale, chosen, chosen["error"], positions, Jackknife(range(len(patients)))).estimates

    truth = estimates(rows_by_patient)
    rows = []
    for _ in range(repeats):
        cohort = [rows_by_patient[index] for index in rng.integers(len(rows_by_patient), size=size)]
        for name, estimate in estimates(cohort).items():
            if not math.isnan(estimate.low):
                rows.append((name, estimate.low <= truth[name].value <= estimate.high))
    covered = pd.DataFrame(rows, columns=["measure", "covered"]).groupby("measure")["covered"]
    return pd.DataFrame({"printed": covered.size() / repeats, "coverage": covered.mean()}).reset_index()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reports", nargs="+", type=Path)
    parser.add_argument("--cases", type=Path, help="the patients; a case that it lacks is its own")
    parser.add_argument("--repeats", type=int, default=1000, help="cohorts of each size")
    arguments = parser.parse_args()
    rng = np.random.default_rng(1)
    patients = pd.read_csv(arguments.cases, dtype=str).set_index("case")["patient"] if arguments.cases else {}
    populations = {}
    for report in arguments.reports or ():
        populations |= real_populations(report, patients)
    rows = pd.concat(
        coverage(scale, items, size, arguments.repeats, rng).assign(scale=scale, population=name, patients=size)
        for (scale, name), items in (populations or simulated_populations(rng)).items()
        for size in SIZES
    )
    rows["kind"] = np.where(rows["measure"].str.endswith("_minus_size"), "gain over size", "AUROC")
    rows["coverage"] = rows["coverage"].where(rows["printed"] >= MIN_PRINTED).astype(float)
    print("The lowest coverage of any measure, and the lowest share of cohorts that got its interval.")
    table = rows.pivot_table(["coverage", "printed"], ["scale", "population", "kind"], "patients", aggfunc="min")
    print(table.round(3).to_string(na_rep="-"))


if __name__ == "__main__":
    main()
