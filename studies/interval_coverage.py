"""How often do the report's 95% intervals hold the truth, and how often are its tests right?

    python studies/interval_coverage.py [--repeats N]
    python studies/interval_coverage.py --runs RUN OTHER_RUN --reference DIR [--cases FILE] [--raters DIR ...]

A population is many patients, each scored in two runs, and the truth is the report's value for all of them. Cohorts of
10, 20 and 50 patients are drawn from it with replacement, and go through the report's own code. Without arguments the
populations are simulated; with them, the population is the patients of two real runs. Repeat --runs and
--reference to pool several splits.
"""

import argparse
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from nnunet_unc.calibration.reliability import chance_errors
from nnunet_unc.calibration.scoring import ProbabilityScore
from nnunet_unc.evaluation.case import CaseScore, score_case
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.study import ReferenceFiles, ScoringOptions, Study
from nnunet_unc.evaluation.voxels import VoxelScores, loss_estimate
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.metrics import sign_flips
from nnunet_unc.metrics.intervals import Jackknife
from nnunet_unc.metrics.measure import Need
from nnunet_unc.metrics.retention import Retention

SIZES = (10, 20, 50)
OPTIONS = ScoringOptions()
TRUE_ECE = 0.11
MIN_PRINTED = 0.25
"""Coverage is among the cohorts that got an interval. It is tabulated if at least this share did."""


@dataclass(frozen=True)
class Scenario:
    """A simulated task.

    Attributes:
        models: for each run, the slope and the shift that turn a voxel's true log-odds into its predicted ones.
        dice: the two parameters of the beta distribution of Dice.
        failures: the share of scans on which the model fails altogether.
        lesions: the median number of predicted lesions in a scan.
        real: the log-odds that a typical predicted lesion is real, and that a reference lesion is found.
    """

    models: tuple[tuple[float, float], tuple[float, float]]
    dice: tuple[float, float]
    failures: float
    lesions: float
    real: float


SCENARIOS = {
    "calibrated, many lesions": Scenario(((1, 0), (1.25, 0)), dice=(1.9, 1.27), failures=0, lesions=12, real=0.5),
    "opposite shifts, few errors": Scenario(((1, 0.4), (1, -0.4)), dice=(27, 3), failures=0, lesions=2, real=3),
    "overconfident, some failures": Scenario(((2.4, 0), (1, 0)), dice=(8, 2), failures=0.1, lesions=4, real=1.5),
}


def simulate_voxels(scenario, rng):
    """Return a patient's `VoxelScores` in each run. Patients lean one way and differ in load, as MS patients do."""
    load = rng.poisson(300 * rng.lognormal(0, 0.87))
    true_logits = np.concatenate([rng.uniform(-4.5, 8, load), -rng.exponential(4, load)])
    leaning = 0.3  # the share of the latent variance that a patient's voxels have in common
    chance = ndtr((ndtri(expit(true_logits)) - math.sqrt(leaning) * rng.normal()) / math.sqrt(1 - leaning))
    truth = rng.random(len(chance)) < chance
    scores = []
    for slope, shift in scenario.models:
        probability = expit(slope * true_logits + shift).astype(np.float32)
        candidates = ProbabilityScore.of(probability, truth, OPTIONS.bins)
        background = ProbabilityScore.of(np.float32([0]), np.array([False]), OPTIONS.bins).apply(lambda v: v * 10**5)
        retention = Retention.of_voxels(probability * (1 - probability), (probability > 0.5) != truth, 0.25)
        scores.append(VoxelScores({"all": candidates + background, "candidates": candidates}, {"entropy": retention}))
    return scores


def simulate_patient(scenario, rng):
    """Return one scan's `CaseScore` in each of two runs, whose errors are alike but not the same."""
    dice = rng.beta(*scenario.dice) if rng.random() >= scenario.failures else 0
    volume, error = rng.lognormal(3, 1), rng.lognormal(1.55, 1.2)  # an AVD with a mean of 9.6 and an SD of 17
    sign, skill = rng.choice([-1, 1], p=[0.3, 0.7]), rng.normal(0, 0.7)
    n_predicted = 1 + rng.poisson(scenario.lesions * rng.lognormal(0, 0.8))
    n_reference = 1 + rng.poisson(0.8 * n_predicted)
    doubt, luck, reference_luck = rng.normal(size=n_predicted), rng.random(n_predicted), rng.random(n_reference)
    sizes, reference_sizes = np.exp(4 - doubt + rng.normal(size=n_predicted)), rng.lognormal(4, 1.4, n_reference)
    scores = []
    for voxels in simulate_voxels(scenario, rng):
        run_dice, run_error = dice ** rng.lognormal(0, 0.15), error * rng.lognormal(0, 0.3)
        odds = scenario.real + skill + rng.normal(0, 0.3)
        is_true, found = luck < expit(odds - 1.5 * doubt), reference_luck < expit(odds)
        predicted_volume = max(volume + sign * run_error, 0)
        lesions = {
            "voxels": sizes,
            "volume_ml": sizes / 1000,
            "lsu": doubt + rng.normal(0, 0.5, n_predicted),
            "mean_entropy": doubt + rng.normal(0, 0.5, n_predicted),
            "mean_probability": expit(-doubt),
            "p_real": expit(scenario.real - doubt),
            "outcome": np.where(is_true, "true_positive", "false_positive"),
            "matched": is_true & (np.arange(n_predicted) < found.sum()),
        }
        case = {
            "dice": run_dice,
            "psu": 1 - run_dice + rng.normal(0, 0.2),
            "avd_ml": run_error,
            "volume_difference_ml": sign * run_error,
            "hd95_mm": rng.lognormal(1, 1) if dice else math.inf,
            "volume_coverage": float(rng.random() < 0.9),
            **dict.fromkeys(("volume_ml", "volume_voxels"), predicted_volume),
            **dict.fromkeys(("reference_ml", "reference_voxels"), volume),
        }
        case["psu"] = np.clip(case["psu"], 0, 1)
        references = {"voxels": reference_sizes, "volume_ml": reference_sizes / 1000, "found": found}
        scores.append(
            CaseScore(
                available=frozenset(Need),
                scores=case,
                voxels=voxels,
                members=None,
                fold_dice={},
                lesions=lesions,
                reference_lesions=references,
            )
        )
    return tuple(scores)


def simulated_population(scenario, patients, rng):
    """Return a list of patients. Each is a list of scans, and each scan is its two scores."""
    return [[simulate_patient(scenario, rng)] for _ in range(patients)]


def real_population(runs, reference, cases, raters):
    """Return the patients of two runs as `simulated_population` does, for the first label."""
    study = Study.open(runs, reference)
    files, patient_of = ReferenceFiles.find(study, None, raters), Cohort.read(cases, study.cases).patients
    patients = defaultdict(list)
    for case in study.cases:
        second_run = list(score_case(files, OPTIONS, case)[0].values())[1]
        patients[patient_of[case]].append(second_run.pairs[next(iter(study.runs)), study.labels[0]])
    return list(patients.values())


def estimates(patients):
    """Return every estimate of a report on these patients, by (kind, measure, where it stands)."""
    scans = {f"{number}/{visit}": scan for number, each in enumerate(patients) for visit, scan in enumerate(each)}
    patient_of = {name: name.split("/")[0] for name in scans}
    runs = [
        CohortScore("", "", {name: scan[run] for name, scan in scans.items()}, patient_of, OPTIONS) for run in (0, 1)
    ]
    table = {}
    for number, run in enumerate(runs):
        table |= {("value", name, (number, region)): estimate for (region, name), estimate in run.metrics.items()}
    for (region, name), estimate in runs[1].metrics.items():
        if (region, name) in runs[0].metrics:
            table["paired", name, region] = estimate - runs[0].metrics[region, name]
    first = runs[0]
    for index, share in enumerate(first.calibration["all"].shares):
        table["value", "reference_share", index] = share
    for rate, sensitivity in first.froc.sensitivities.items() if first.froc else ():
        table["value", "froc_sensitivity, at one rate", rate] = sensitivity
    for parts, words in ((first.sizes, "by size"), (first.members, "by members"), (first.folds, "by fold")):
        for part, measures in parts.items():
            table |= {("value", f"{name}, {words}", part): estimate for name, estimate in measures.items()}
    return table


def coverage(population, size, repeats, rng):
    """Return a row for each interval that cohorts of `size` patients got: how many got it, and how many it covered."""
    truth = {key: estimate.value for key, estimate in estimates(population).items()}
    covered = defaultdict(list)
    for _ in range(repeats):
        cohort = [population[index] for index in rng.integers(len(population), size=size)]
        for key, estimate in estimates(cohort).items():
            if key in truth and not math.isnan(estimate.low):
                covered[key].append(estimate.low - 1e-12 <= truth[key] <= estimate.high + 1e-12)
    rows = [(*key, size, len(hits), np.mean(hits)) for key, hits in covered.items()]
    return pd.DataFrame(rows, columns=["kind", "measure", "where", "patients", "printed", "coverage"])


def decisions(population, size, repeats, rng):
    """Return the shares of cohorts of `size` patients in which the tests reject, on the first run's candidates.

    Each bin's probabilities are moved so that the population's gaps vanish, or grow or shrink to an ECE of 11%. For
    equal runs, the same amount is taken off the second run's loss in each voxel.
    """
    region = next(name for name in population[0][0][0].voxels.regions if name.startswith("candidates"))
    first, second = (
        ProbabilityScore.stack([sum(scan[run].voxels.regions[region] for scan in patient) for patient in population])
        for run in (0, 1)
    )
    whole = first.bins.apply(lambda values: values.sum(axis=0))
    gaps = first.bins.counts * np.nan_to_num(whole.predicted - whole.observed)
    calibrated = replace(first.bins, probability_sums=first.bins.probability_sums - gaps)
    miscalibrated = replace(calibrated, probability_sums=calibrated.probability_sums + gaps * TRUE_ECE / whole.ece)
    voxels = first.bins.counts.sum(axis=1)
    equal_loss = second.log_loss - voxels * (second.log_loss - first.log_loss).sum() / voxels.sum()
    jackknife = Jackknife(range(size))

    def decide(cohort):
        def sums(values):
            return jackknife.sums(values[cohort])

        samples = calibrated.apply(sums)
        by_chance = chance_errors(samples)
        before, after, equal = (
            loss_estimate("nll", sums(loss) / sums(voxels), samples)
            for loss in (first.log_loss, second.log_loss, equal_loss)
        )
        real_difference = after - before
        no_difference = equal - before
        return {
            "calibrated: beyond chance": by_chance["ece"].p_value <= sign_flips.LEVEL,
            "ECE of 11%: beyond chance": chance_errors(miscalibrated.apply(sums))["ece"].p_value <= sign_flips.LEVEL,
            "equal loss: told apart": no_difference.low > 0 or no_difference.high < 0,
            "the two runs: told apart": real_difference.low > 0 or real_difference.high < 0,
            "calibrated: MCE": samples.apply(lambda values: values[0]).mce,
            "calibrated: mce_perfect": by_chance["mce"].mean,
        }

    return pd.DataFrame(map(decide, rng.integers(len(population), size=(repeats, size)))).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", nargs=2, type=Path, action="append")
    parser.add_argument("--reference", type=Path, action="append")
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--raters", nargs="+", type=Path, default=[])
    parser.add_argument("--repeats", type=int, default=400, help="cohorts of each size; the tests get 5 times as many")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--output", type=Path, help="a CSV file for the coverage of each single interval")
    arguments = parser.parse_args()
    rng = np.random.default_rng(1)
    if arguments.runs:
        splits = zip(arguments.runs, arguments.reference, strict=True)
        parts = [real_population(runs, reference, arguments.cases, arguments.raters) for runs, reference in splits]
        populations = {"real": list(itertools.chain(*parts))}
    else:
        populations = {name: simulated_population(scenario, 2000, rng) for name, scenario in SCENARIOS.items()}
    tables = []
    for name, population in populations.items():
        rates = {size: decisions(population, size, 5 * arguments.repeats, rng) for size in arguments.sizes}
        print(f"{name}, {len(population)} patients", pd.DataFrame(rates).round(3).to_string(), sep="\n", flush=True)
        tables += [coverage(population, size, arguments.repeats, rng).assign(population=name) for size in rates]
    rows = pd.concat(tables)
    rows = rows[rows["printed"] >= MIN_PRINTED * arguments.repeats]
    if arguments.output:
        rows.to_csv(arguments.output, index=False)
    print("The lowest coverage of any population, run and region. A dash is an interval that is not printed.")
    print(rows.pivot_table("coverage", "measure", ["kind", "patients"], aggfunc="min").round(3).to_string(na_rep="-"))


if __name__ == "__main__":
    main()
