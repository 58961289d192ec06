"""How much of a target size explains, what the features add to that, and the regression of Molchanova et al."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.glossary import describe
from nnunet_unc.interpret.regression.sample import IOU, Sample
from nnunet_unc.interpret.regression.scores import Predictions
from nnunet_unc.interpret.regression.search import (
    FOLDS,
    ElasticNets,
    SearchGrid,
    patient_folds,
    r_squared,
    select_model,
    standardiser,
)
from nnunet_unc.interpret.regression.size import SizeAndFeatures, size_model
from nnunet_unc.interpret.regression.trends import (
    Significance,
    near_copies,
    sample_split_inference,
    size_adjusted_trends,
    size_correlations,
)
from nnunet_unc.runtime.parallel import Processes, Progress, executor, no_progress, run_all

MIN_ROWS = 30
MIN_TEST_ROWS = 10
_FEW_ROWS = 200
"""Up to so many rows, one search of the grid is over before worker processes have started."""
SIZE = "size"
SIZE_AND_FEATURES = "size_and_features"
ONLY_IOU, NO_IOU, ALL = "only_iou", "no_iou", "all"
"""The paper's three feature sets."""
_SCORE_COLUMNS = [
    *("feature_set", "split", "r2", "se", "low", "high", "patient_r2", "patient_se", "forest_r2", "rows", "patients"),
    *("tuning_r2", "gain", "gain_low", "gain_high"),
]


@dataclass(frozen=True)
class Regression:
    """All that is fitted for one label of one run. The tables are those of the explanation folder.

    Attributes:
        scores: a row for each feature set and split. `size_and_features` has the gain over `size`.
        coefficients: a row for each feature in each of the paper's sets, from the largest coefficient down.
        trends: the features that go most with the target at a given size, as `size_adjusted_trends` gives them.
        significance: tests of such trends.
        size_correlation: Spearman's correlation between size and the target, in the training rows.
        messages: why a score is missing.
    """

    scores: pd.DataFrame
    coefficients: pd.DataFrame
    trends: pd.DataFrame
    significance: Significance
    size_correlation: float
    messages: Sequence[str]

    @property
    def widest(self) -> str:
        """The name of the paper's feature set that has the most features."""
        return str(self.coefficients["feature_set"].iloc[-1])

    def leading(self, count: int) -> pd.DataFrame:
        """Return the rows of the widest set's largest coefficients."""
        table = self.coefficients
        return table[(table["feature_set"] == self.widest) & (table["mean"] != 0)].head(count)


@dataclass(frozen=True)
class _Data:
    """The rows and the features of one feature set."""

    train: Sample
    test: Sample | None

    def with_features(self, names: list[str]) -> "_Data":
        return _Data(self.train.with_features(names), self.test.with_features(names) if self.test else None)

    def predictions(self, fits: Sequence["_Fit"]) -> list[Predictions]:
        """Gather the seeds' predictions: in cross-validation, and for the test rows if there are any."""
        splits = [Predictions(self.train, np.array([fit.held_out for fit in fits]), "cv")]
        if self.test:
            splits.append(Predictions(self.test, np.array([fit.test for fit in fits]), "test"))
        return splits


@dataclass(frozen=True)
class _Fit:
    """One model with one seed: its predictions (rows,), and for the paper's pipeline its coefficients (features,)."""

    held_out: np.ndarray
    test: np.ndarray | None
    tuning_r2: float = np.nan
    coefficients: np.ndarray | None = None


def regress(
    train: Sample,
    test: Sample | None,
    rows_name: str,
    *,
    seeds: int = 10,
    grid: SearchGrid | None = None,
    workers: int = 1,
    progress: Progress = no_progress,
) -> Regression:
    """Fit and score the size baseline, size with the visible features, and the paper's feature sets.

    Args:
        train: the rows to fit on. Features that do not vary among them are left out.
        test: rows of other patients to score on, if there are any.
        rows_name: "lesions" or "cases", for messages.
        seeds: how often the cross-validation is repeated with other folds.
        grid: the hyperparameters of the paper's pipeline; by default the paper's.
        workers: the number of processes.
        progress: is told how many of the fits are done.

    Raises:
        UserError: if the training rows are too few, or nothing varies among them.
    """
    if problem := train.shortfall(rows_name, MIN_ROWS, FOLDS):
        raise UserError(f"No regression: {problem}.")
    features = train.varying_features()
    if not set(features) - {IOU}:
        raise UserError(f"No regression: no feature varies among the {rows_name}.")
    has_reference = IOU in train.features
    train = train.with_features(features)
    sets, messages = _feature_sets(_Data(train, test), rows_name, has_reference=has_reference)
    paper_sets = [name for name in sets if name not in (SIZE, SIZE_AND_FEATURES)]

    jobs: dict[Hashable, Callable[[], _Fit]] = {}  # the long ones first, so that the workers end together
    for name in reversed(paper_sets):
        for seed in range(seeds):
            jobs[name, seed] = partial(_fit_paper, sets[name], seed, grid or SearchGrid())
    for name in reversed(paper_sets):
        jobs[name, "forest"] = partial(_fit_forest, sets[name])
    for seed in range(seeds):
        jobs[SIZE_AND_FEATURES, seed] = partial(_fit_size_and_features, sets[SIZE_AND_FEATURES], seed)
        jobs[SIZE, seed] = partial(_fit_size, sets[SIZE], seed)
    is_quick = len(paper_sets) * seeds == 1 and len(train) <= _FEW_ROWS
    with executor(0 if workers <= 1 or is_quick else Processes(workers)) as pool:
        done = dict(zip(jobs, run_all(_run_quietly, list(jobs.values()), pool, progress), strict=True))
    fits = {name: [done[name, seed] for seed in range(seeds)] for name in sets}
    forests = {name: done[name, "forest"] for name in paper_sets}

    about = pd.DataFrame({"near_copies": near_copies(train.features), "size_correlation": size_correlations(train)})
    coefficients = [_coefficient_table(name, sets[name].train, fits[name], about) for name in paper_sets]
    return Regression(
        scores=_score_table(sets, fits, forests),
        coefficients=_described(pd.concat(coefficients, ignore_index=True)),
        trends=_described(size_adjusted_trends(train)),
        significance=sample_split_inference(train),
        size_correlation=pd.DataFrame({"size": train.size[:, 0], "y": train.target}).corr("spearman").iloc[0, 1],
        messages=messages,
    )


def _feature_sets(data: _Data, rows_name: str, *, has_reference: bool) -> tuple[dict[str, _Data], list[str]]:
    """Return the data of each set, and why any is missing. Those with the adjusted IoU take the rows that have it."""
    visible = [name for name in data.train.features if name != IOU]
    sets = dict.fromkeys((SIZE, SIZE_AND_FEATURES), data.with_features(visible))
    without_iou = {**sets, NO_IOU: sets[SIZE]}
    if not has_reference:
        return without_iou, []
    if IOU not in data.train.features:
        return without_iou, [f"The adjusted IoU is left out, since it is missing or the same for all {rows_name}."]

    def with_reference(sample: Sample) -> Sample:
        return sample.take(sample.with_features([IOU]).features[IOU].notna().to_numpy())

    train = with_reference(data.train)
    messages = []
    if problem := train.shortfall(rows_name, MIN_ROWS, FOLDS):
        return without_iou, [f"The adjusted IoU is left out: with a reference, {problem}."]
    test = with_reference(data.test) if data.test else None
    if test is not None and (problem := test.shortfall(rows_name, MIN_TEST_ROWS)):
        test = None
        messages.append(f"The adjusted IoU has no test score: in the test cases with a reference, {problem}.")
    referenced = _Data(train, test)
    sets[ONLY_IOU] = referenced.with_features([IOU])
    sets[NO_IOU] = sets[SIZE]
    sets[ALL] = referenced.with_features([*visible, IOU])
    return sets, messages


def _run_quietly(job: Callable[[], _Fit]) -> _Fit:
    # The thousands of small fits would spend a third of their time on checking their arguments again.
    unchecked = config_context(assume_finite=True, skip_parameter_validation=True)
    with warnings.catch_warnings(), threadpool_limits(1), unchecked:
        # At the grid's weakest penalties, near copies keep the solver from its tolerance, as they do in the paper.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "Coordinate descent with")
        return job()


def _fit_paper(data: _Data, seed: int, grid: SearchGrid) -> _Fit:
    points = grid.points
    selection = select_model(partial(ElasticNets.fit, points=points, seed=seed), data.train, seed)
    model = ElasticNets.fit(data.train, [points[selection.best]], seed)
    test = model(data.test)[0] if data.test else None
    return _Fit(selection.held_out, test, selection.tuning_r2, model.coefficients[0])


def _fit_size_and_features(data: _Data, seed: int) -> _Fit:
    selection = select_model(SizeAndFeatures.fit, data.train, seed)
    test = SizeAndFeatures.fit(data.train)(data.test)[selection.best] if data.test else None
    return _Fit(selection.held_out, test)


def _fit_size(data: _Data, seed: int) -> _Fit:
    return _fit_estimator(size_model(), lambda sample: sample.size, data, seed)


def _fit_forest(data: _Data) -> _Fit:
    forest = RandomForestRegressor(n_estimators=100, max_features=1 / 3, min_samples_leaf=5, random_state=0)
    return _fit_estimator(
        make_pipeline(standardiser(), forest), lambda sample: sample.features.to_numpy(float), data, 0
    )


def _fit_estimator(estimator: Any, inputs: Callable[[Sample], np.ndarray], data: _Data, seed: int) -> _Fit:
    """Cross-validate a scikit-learn estimator that has nothing to tune. `inputs` picks its columns from a sample."""
    x = inputs(data.train)
    y = data.train.target
    held_out = cross_val_predict(estimator, x, y, cv=patient_folds(data.train.patients, seed))
    return _Fit(held_out, estimator.fit(x, y).predict(inputs(data.test)) if data.test else None)


def _score_table(
    sets: Mapping[str, _Data], fits: Mapping[str, Sequence[_Fit]], forests: Mapping[str, _Fit]
) -> pd.DataFrame:
    baselines = sets[SIZE].predictions(fits[SIZE])
    rows = []
    for name, data in sets.items():
        for index, predicted in enumerate(data.predictions(fits[name])):
            row: dict[str, Any] = {"feature_set": name, "split": predicted.split, **predicted.scores()}
            if predicted.split == "cv":
                row["tuning_r2"] = np.mean([fit.tuning_r2 for fit in fits[name]])
            if name == SIZE_AND_FEATURES:
                row |= predicted.gain_over(baselines[index])
            if name in forests:
                forest = data.predictions([forests[name]])[index]
                row["forest_r2"] = r_squared(forest.sample.target, forest.values)[0]
            rows.append(row)
    return pd.DataFrame(rows, columns=_SCORE_COLUMNS)


def _coefficient_table(feature_set: str, train: Sample, fits: Sequence[_Fit], about: pd.DataFrame) -> pd.DataFrame:
    """Summarise one set's coefficients over the seeds. `about` has more columns for each feature."""
    slopes = pd.DataFrame([fit.coefficients for fit in fits], columns=train.features.columns)
    table = pd.DataFrame({"mean": slopes.mean(), "se": slopes.sem(), "selected": (slopes != 0).mean()})
    table = table.assign(undefined=train.features.isna().sum()).join(about)
    table = table.sort_values("mean", key=np.abs, ascending=False, kind="stable").reset_index(names="feature")
    table.insert(0, "feature_set", feature_set)
    return table


def _described(table: pd.DataFrame) -> pd.DataFrame:
    """Add the `family` and the `meaning` of each row's `feature`."""
    return table.join(pd.DataFrame(map(describe, table["feature"]), columns=["family", "meaning"]))
