"""The paper's pipeline and grid: standardise, eliminate features with a decision tree, and fit an elastic net.

GridSearchCV would repeat the elimination for each of the 400 grid points. The features that are kept at one share
are among those kept at any larger one, so here one ranking serves them all.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.feature_selection import RFE
from sklearn.impute import SimpleImputer
from sklearn.linear_model import enet_path
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from nnunet_unc.interpret.regression.sample import Sample

FOLDS = 5
Predictor = Callable[[Sample], np.ndarray]
"""Several fitted models. It returns their predictions for a sample, with shape (models, rows)."""


class GridPoint(NamedTuple):
    """One choice of hyperparameters: the share of the features that is kept, and ElasticNet's arguments."""

    share: float
    alpha: float
    l1_ratio: float
    fit_intercept: bool


@dataclass(frozen=True)
class SearchGrid:
    """The values that each hyperparameter may take. The defaults are the paper's."""

    shares: Sequence[float] = tuple(np.arange(1, 9) / 8)
    alphas: Sequence[float] = tuple(np.logspace(-4, 2, 5))
    l1_ratios: Sequence[float] = tuple(np.linspace(0, 1, 5))

    @property
    def points(self) -> list[GridPoint]:
        """All combinations, each with and without an intercept."""
        combinations = itertools.product(self.shares, self.alphas, self.l1_ratios, (True, False))
        return [GridPoint(*combination) for combination in combinations]


def standardiser() -> Pipeline:
    """Make the transformer that standardises features as the training rows say.

    An undefined value becomes the training mean. No value leaves the training range: one lesion far larger than any
    seen would otherwise get an absurd prediction, and decide the R^2 alone.
    """
    return make_pipeline(SimpleImputer(keep_empty_features=True), MinMaxScaler(clip=True), StandardScaler())


@dataclass(frozen=True)
class ElasticNets:
    """The paper's pipeline, fitted at each of some grid points.

    Attributes:
        scaler: the fitted `standardiser`.
        coefficients: (points, features) the change in the target for one standard deviation of each feature.
        intercepts: (points,).
    """

    scaler: Pipeline
    coefficients: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def fit(cls, sample: Sample, points: Sequence[GridPoint], seed: int) -> "ElasticNets":
        """Fit all points on one ranking of the features. `seed` breaks the decision tree's ties."""
        scaler = standardiser()
        x = scaler.fit_transform(sample.features.to_numpy(float))
        y = sample.target
        n_features = x.shape[1]
        n_kept = {point.share: max(int(point.share * n_features), 1) for point in points}
        ranking = np.arange(n_features)
        if min(n_kept.values()) < n_features:
            elimination = RFE(DecisionTreeRegressor(random_state=seed), n_features_to_select=min(n_kept.values()))
            ranking = np.argsort(elimination.fit(x, y).ranking_, kind="stable")

        centred = y - y.mean()
        gram = x.T @ x
        products = x.T @ centred
        # The features have mean 0, so an intercept changes no slope, and points that differ only in it share a fit.
        problems = [(n_kept[point.share], point.alpha, point.l1_ratio) for point in points]
        slopes = {problem: np.zeros(n_features) for problem in problems}
        for (count, alpha, l1_ratio), solution in slopes.items():
            kept = np.sort(ranking[:count])
            _, path, _ = enet_path(
                np.asfortranarray(x[:, kept]),
                centred,
                l1_ratio=l1_ratio,
                alphas=[alpha],
                precompute=np.ascontiguousarray(gram[np.ix_(kept, kept)]),
                Xy=products[kept],
                check_input=False,
                random_state=seed,  # or it would draw from NumPy's global generator
            )
            solution[kept] = path[:, 0]
        intercepts = np.array([y.mean() if point.fit_intercept else 0 for point in points])
        return cls(scaler, np.array([slopes[problem] for problem in problems]), intercepts)

    def __call__(self, sample: Sample) -> np.ndarray:
        """Predict the target at each grid point. Returns (points, rows)."""
        x = self.scaler.transform(sample.features.to_numpy(float))
        return self.coefficients @ x.T + self.intercepts[:, None]


def r_squared(target: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the R^2 of each row of `predicted` (models, rows), or NaN if `target` (rows,) does not vary."""
    if len(target) < 2 or np.ptp(target) == 0:
        return np.full(len(predicted), np.nan)
    return r2_score(np.broadcast_to(target, predicted.shape).T, predicted.T, multioutput="raw_values")


def patient_folds(patients: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Deal the patients into five folds at random. Returns each fold's training and validation rows."""
    return list(GroupKFold(FOLDS, shuffle=True, random_state=seed).split(patients, groups=patients))


@dataclass(frozen=True)
class Selection:
    """What cross-validation says about several candidate models.

    Attributes:
        best: the position of the best candidate.
        tuning_r2: its mean R^2 over the folds, as GridSearchCV and the paper report it. Being the best flatters it.
        held_out: (rows,) each row's prediction, by the candidate that the other folds' scores choose.
    """

    best: int
    tuning_r2: float
    held_out: np.ndarray


def select_model(fit: Callable[[Sample], Predictor], sample: Sample, seed: int) -> Selection:
    """Compare the candidates that `fit` makes, in cross-validation that never splits a patient."""
    folds = patient_folds(sample.patients, seed)
    predictions = []
    scores = []
    errors = []
    for training, validation in folds:
        predicted = fit(sample.take(training))(sample.take(validation))
        predictions.append(predicted)
        scores.append(r_squared(sample.target[validation], predicted))
        errors.append(np.square(sample.target[validation] - predicted).sum(axis=1))

    held_out = np.zeros(len(sample))
    for fold, (_, validation) in enumerate(folds):
        best, _ = _best_candidate(np.delete(scores, fold, axis=0), np.delete(errors, fold, axis=0))
        held_out[validation] = predictions[fold][best]
    best, tuning_r2 = _best_candidate(np.array(scores), np.array(errors))
    return Selection(best, tuning_r2, held_out)


def _best_candidate(scores: np.ndarray, errors: np.ndarray) -> tuple[int, float]:
    """Return the candidate with the highest mean R^2, and that mean. Both arrays are (folds, candidates).

    A fold whose target does not vary has no R^2. If that is all of them, the squared errors decide.
    """
    scores = scores[~np.isnan(scores[:, 0])]
    if not len(scores):
        return int(errors.sum(axis=0).argmin()), np.nan
    means = scores.mean(axis=0)
    return int(means.argmax()), float(means.max())
