"""How often the 95% intervals of `explain` cover the truth, in simulated cohorts.

Patients differ in their number of lesions, in lesion size, in their features, in their uncertainty and in how it
follows the features. A third of the features are skewed, and all change with size. The truth of an R^2 is what the
model that was fitted to the cohort scores on a large population.
"""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_predict

from nnunet_unc.interpret.location.structures import by_structure
from nnunet_unc.interpret.regression.fit import MIN_ROWS
from nnunet_unc.interpret.regression.sample import Sample
from nnunet_unc.interpret.regression.scores import Predictions
from nnunet_unc.interpret.regression.search import ElasticNets, SearchGrid, patient_folds, r_squared, select_model
from nnunet_unc.interpret.regression.size import SizeAndFeatures, remove_size, size_model, size_terms
from nnunet_unc.interpret.regression.trends import estimate_trend

FEATURES, CAUSES = 12, 6
MIXING = np.random.default_rng(1).normal(size=(CAUSES, FEATURES)) / np.sqrt(CAUSES)
GRID = SearchGrid(shares=(0.5, 1), alphas=(1e-4, 3e-3, 0.1), l1_ratios=(0.5,))
SCENARIOS = {"no effect": (15, 0), "strong effect": (15, 0.6), "few lesions": (4, 0.6)}
"""The mean number of lesions in a patient, and the effect of the features."""
Interval = tuple[str, float, float, float]
"""What is estimated, the interval's ends, and the truth."""


def cohort(rng: np.random.Generator, patients: int, lesions: float, effect: float) -> Sample:
    """Draw patients with so many `lesions` on average."""
    patient = np.repeat(np.arange(patients), 1 + rng.negative_binomial(1.5, 1.5 / (0.5 + lesions), patients))

    def normal(between: float, within: float, *shape: int) -> np.ndarray:
        return between * rng.normal(size=(patients, *shape))[patient] + within * rng.normal(size=(len(patient), *shape))

    log_size, causes = np.abs(2 + normal(0.4, 1.3)), normal(0.5, 1, CAUSES)
    features = causes @ MIXING + normal(0, 0.5, FEATURES) + np.outer(log_size, np.linspace(-1, 1, FEATURES))
    features[:, ::3] = np.exp(features[:, ::3] / 2)
    signal = causes[:, 0] * (1 + normal(0.3, 0)) - 0.6 * causes[:, 1]
    target = expit(0.3 - 0.5 * log_size + effect * signal + normal(0.35, 0.7))
    voxels = np.round(np.exp(log_size))
    return Sample(pd.DataFrame(features).add_prefix("f"), target, patient, size_terms(voxels, voxels / 1000))


def score_intervals(train: Sample, test: Sample, population: Sample) -> Iterator[Interval]:
    """Yield the intervals of each model's R^2 and of the gain over size, in cross-validation and on `test`."""
    baseline = size_model().fit(train.size, train.target)
    folds = patient_folds(train.patients, seed=0)
    held_out = {"size": cross_val_predict(size_model(), train.size, train.target, cv=folds)}
    on_test, on_population = ({"size": baseline.predict(sample.size)} for sample in (test, population))
    for name, fit in (("both", SizeAndFeatures.fit), ("paper", partial(ElasticNets.fit, points=GRID.points, seed=0))):
        selection, model = select_model(fit, train, seed=0), fit(train)
        held_out[name] = selection.held_out
        on_test[name], on_population[name] = model(test)[selection.best], model(population)[selection.best]
    truth = {name: r_squared(population.target, values[None])[0] for name, values in on_population.items()}
    for split, sample, values in (("cv", train, held_out), ("test", test, on_test)):
        predictions = {name: Predictions(sample, values[name][None], split) for name in values}
        for name, predicted in predictions.items():
            scores = predicted.scores()
            yield f"R2 {name}, {split}", scores["low"], scores["high"], truth[name]
        gain = predictions["both"].gain_over(predictions["size"])
        yield f"gain, {split}", gain["gain_low"], gain["gain_high"], truth["both"] - truth["size"]


def true_trends(population: Sample) -> dict[str, float]:
    """Return the trends of a skewed and of a symmetric feature."""
    residuals = {name: remove_size(population.size, population.features[name].to_numpy()) for name in ("f0", "f1")}
    return {name: np.mean(values * population.target) / values.std() for name, values in residuals.items()}


def trend_intervals(sample: Sample, truths: dict[str, float]) -> Iterator[Interval]:
    """Yield the intervals of the trends, with all patients of `sample` testing them."""
    for name, truth in truths.items():
        if row := estimate_trend(sample, name):
            yield f"trend of {name}", row["low"], row["high"], truth


def structure_intervals(rng: np.random.Generator, sample: Sample, truth: float) -> Iterator[Interval]:
    """Yield the intervals of the mean in a common and in a rare structure."""
    structures = rng.choice(["common", "rare"], len(sample), p=[0.85, 0.15])
    lesions = pd.DataFrame({"structure": structures, "patient": sample.patients, "lsu": sample.target})
    for row in by_structure(lesions, "lsu").itertuples():
        yield f"mean, {row.structure} structure", row.low, row.high, truth


def coverage(patients: int, scenario: str, *, fits: int, means: int, seed: int = 0) -> pd.DataFrame:
    """Count the intervals that are `printed` and the share that `covered`, in so many cohorts for each kind."""
    rng = np.random.default_rng([seed, patients])
    draw = partial(cohort, rng, lesions=SCENARIOS[scenario][0], effect=SCENARIOS[scenario][1])
    population = draw(30_000 // SCENARIOS[scenario][0])
    intervals, truths = [], true_trends(population)
    for _ in range(fits):
        train = draw(patients)
        if len(train) >= MIN_ROWS:
            intervals += score_intervals(train, draw(patients), population)
    for _ in range(means):
        sample = draw(patients)
        intervals += [*trend_intervals(sample, truths), *structure_intervals(rng, sample, population.target.mean())]
    table = pd.DataFrame(intervals, columns=["interval", "low", "high", "truth"]).dropna()
    covered = table["truth"].between(table["low"], table["high"])
    return covered.groupby(table["interval"]).agg(covered="mean", printed="size")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=100, help="cohorts for the intervals of R^2")
    parser.add_argument("--means", type=int, default=300, help="cohorts for those of trends and structures")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    tables = {
        (patients, scenario): coverage(patients, scenario, fits=arguments.fits, means=arguments.means)
        for patients in (10, 20, 50)
        for scenario in SCENARIOS
    }
    table = pd.concat(tables, names=["patients", "scenario"])
    for column in ("covered", "printed"):
        print(f"{column}:\n{table[column].unstack(['patients', 'scenario']).round(3).to_string()}\n")


if __name__ == "__main__":
    main()
