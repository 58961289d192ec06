"""How much of a target the features explain, and which of them do."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.search import FOLDS, Scaler, Search, SearchGrid, patient_folds, r_squared, search
from nnunet_unc.interpret.significance import near_copies, sample_split_inference
from nnunet_unc.metrics.intervals import Estimate, patient_groups
from nnunet_unc.parallel import Processes, Progress, executor, no_progress, run_all

QUALITY = "iou_adj"
MIN_ROWS, MIN_TEST_ROWS, MIN_PER_PATIENT = 30, 10, 5


@dataclass(frozen=True)
class Sample:
    """Lesions or cases: a row of features, a target value and a patient for each."""

    features: pd.DataFrame
    target: np.ndarray
    patients: np.ndarray

    def shortfall(self, what: str, rows: int, patients: int) -> str | None:
        if len(self.target) < rows or len(set(self.patients)) < patients:
            return (
                f"there are {len(self.target)} {what} of {len(set(self.patients))} patient(s) with a target value, "
                f"and it takes {rows}" + (f" of {patients}" if patients > 1 else "")
            )
        return f"the target is {self.target[0]:g} for all {what}" if np.ptp(self.target) < 1e-12 else None


@dataclass(frozen=True)
class Regression:
    scores: pd.DataFrame
    coefficients: pd.DataFrame
    significance: pd.DataFrame

    @property
    def widest(self) -> str:
        """The feature set with every feature."""
        return str(self.scores["feature_set"].iloc[-1])

    def leading(self, count: int) -> pd.DataFrame:
        """The rows of the widest set's largest coefficients."""
        rows = self.coefficients[(self.coefficients["feature_set"] == self.widest) & (self.coefficients["mean"] != 0)]
        return rows.head(count)


def regress(
    train: Sample,
    test: Sample | None,
    what: str,
    *,
    seeds: int = 10,
    grid: SearchGrid | None = None,
    workers: int = 1,
    progress: Progress = no_progress,
) -> Regression:
    """`what` names the rows in messages. Features that do not vary among the training rows are left out."""
    if problem := train.shortfall(what, MIN_ROWS, FOLDS):
        raise UserError(f"No regression: {problem}.")
    grid = grid or SearchGrid()
    varying = train.features.columns[np.isfinite(Scaler.fit(train.features.to_numpy(float)).scale)]
    others = [name for name in varying if name != QUALITY]
    sets = (
        {"only_iou": [QUALITY], "no_iou": others, "all": [*others, QUALITY]}
        if QUALITY in varying
        else {"no_iou": others}
    )
    if not others:
        raise UserError(f"No regression: no feature varies among the {what}.")
    x = {name: train.features[columns].to_numpy(float) for name, columns in sets.items()}
    x_test = {name: test.features.reindex(columns=c).to_numpy(float) for name, c in sets.items() if test}

    def job(key: tuple[str, int | str]) -> Any:
        name, kind = key
        with warnings.catch_warnings(), threadpool_limits(1):
            # At the grid's weakest penalties, near copies keep the solver from its tolerance, as they do in the paper.
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "Coordinate descent with")
            if kind == "confirm":
                return sample_split_inference(train.features[sets[name]], train.target, train.patients, grid)
            if kind == "forest":
                return _forest(x[name], train, x_test.get(name))
            return search(x[name], train.target, train.patients, int(kind), grid)

    keys: list[tuple[str, int | str]] = [(list(sets)[-1], "confirm")]
    keys += itertools.product(reversed(sets), range(seeds))
    keys += [(name, "forest") for name in reversed(sets)]  # short jobs last, so that the workers end together
    with executor(Processes(max(workers, 1)), None) as pool:
        done = dict(zip(keys, run_all(job, keys, pool, progress), strict=True))

    scores, coefficients, copies = [], [], near_copies(train.features[varying])
    for name, columns in sets.items():
        searches: list[Search] = [done[name, seed] for seed in range(seeds)]
        row = _scores(train, [each.held_out for each in searches], done[name, "forest"][0])
        scores.append(
            {"feature_set": name, "split": "cv", **row, "tuning_r2": np.mean([s.tuning_r2 for s in searches])}
        )
        if test:
            row = _scores(test, [each.model.predict(x_test[name])[0] for each in searches], done[name, "forest"][1])
            scores.append({"feature_set": name, "split": "test", **row})
        slopes = pd.DataFrame([each.model.coefficients[0] for each in searches], columns=columns)
        table = pd.DataFrame({"mean": slopes.mean(), "se": slopes.sem(), "selected": (slopes != 0).mean()})
        table = table.assign(undefined=train.features[columns].isna().sum(), near_copies=copies)
        table = table.sort_values("mean", key=np.abs, ascending=False, kind="stable").reset_index(names="feature")
        coefficients.append(table.assign(feature_set=name)[["feature_set", *table]])
    return Regression(pd.DataFrame(scores), pd.concat(coefficients, ignore_index=True), done[keys[0]])


def _forest(x: np.ndarray, train: Sample, x_test: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """A random forest's predictions for the first seed's folds, and for the test rows."""

    def fitted(rows: np.ndarray | slice) -> Callable[[np.ndarray], np.ndarray]:
        scaler = Scaler.fit(x[rows])
        forest = RandomForestRegressor(100, max_features=1 / 3, min_samples_leaf=5, random_state=0)
        forest.fit(scaler(x[rows]), train.target[rows])
        return lambda new: forest.predict(scaler(new))

    held_out = np.zeros(len(x))
    for fit, test in patient_folds(train.patients, 0):
        held_out[test] = fitted(fit)(x[test])
    return held_out, None if x_test is None else fitted(slice(None))(x_test)


def _scores(sample: Sample, predictions: Sequence[np.ndarray], forest: np.ndarray) -> dict[str, float]:
    """Means over the seeds. The interval is over patients, with the fitted models taken as given."""
    y, predicted, groups = sample.target, np.array(predictions), patient_groups(list(sample.patients))
    pooled = pd.Series(r_squared(y, predicted))
    replicates = [r_squared(y[groups != g], predicted[:, groups != g]).mean() for g in np.unique(groups)]
    estimate = Estimate(pooled.mean(), np.array(replicates), (-np.inf, 1))
    own = [rows for rows in pd.Series(y).groupby(sample.patients).indices.values() if len(rows) >= MIN_PER_PATIENT]
    by_patient = pd.DataFrame([r_squared(y[rows], predicted[:, rows]) for rows in own], dtype=float).mean()
    return {
        "r2": estimate.value,
        "se": pooled.sem(),
        "low": estimate.low,
        "high": estimate.high,
        "patient_r2": by_patient.mean(),
        "patient_se": by_patient.sem(),
        "forest_r2": float(r_squared(y, forest)),
        "rows": len(y),
        "patients": len(set(sample.patients)),
    }
