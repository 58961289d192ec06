"""The paper's pipeline and grid: standardise, eliminate features with a decision tree, fit an elastic net.

GridSearchCV would repeat the elimination for each of the 400 grid points. The features that are kept at one share
are among those kept at any larger one, so one ranking serves them all.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.feature_selection import RFE
from sklearn.linear_model import enet_path
from sklearn.model_selection import GroupKFold
from sklearn.tree import DecisionTreeRegressor

FOLDS = 5


@dataclass(frozen=True)
class SearchGrid:
    shares: Sequence[float] = tuple(np.arange(1, 9) / 8)
    alphas: Sequence[float] = tuple(np.logspace(-4, 2, 5))
    l1_ratios: Sequence[float] = tuple(np.linspace(0, 1, 5))

    @property
    def points(self) -> list[tuple[float, float, float, bool]]:
        """The share of features kept, alpha, the L1 ratio, and whether there is an intercept."""
        return list(itertools.product(self.shares, self.alphas, self.l1_ratios, (True, False)))


@dataclass(frozen=True)
class Scaler:
    """Standardises as the training rows say. A missing value becomes their mean, and none leaves their range: one
    lesion far larger than any seen would otherwise get an absurd prediction, and decide the R^2 alone.
    """

    mean: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray) -> "Scaler":
        mean = np.nansum(x, axis=0) / (~np.isnan(x)).sum(axis=0).clip(1)
        filled = np.where(np.isnan(x), mean, x)
        varies = filled.std(axis=0) > 1e-10 * np.abs(mean)
        return cls(mean, np.where(varies, filled.std(axis=0), np.inf), filled.min(axis=0), filled.max(axis=0))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.nan_to_num((x.clip(self.low, self.high) - self.mean) / self.scale)


@dataclass(frozen=True)
class Models:
    """One for each of some grid points, on standardised features."""

    scaler: Scaler
    coefficients: np.ndarray
    """(points, features)."""
    intercepts: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(points, rows)."""
        return self.coefficients @ self.scaler(x).T + self.intercepts[:, None]


def fit_models(x: np.ndarray, y: np.ndarray, points: Sequence[tuple[float, float, float, bool]], seed: int) -> Models:
    scaler, features = Scaler.fit(x), x.shape[1]
    x, centred = scaler(x), y - y.mean()
    counts = {share: max(int(share * features), 1) for share, *_ in points}
    order = np.arange(features)
    if (fewest := min(counts.values())) < features:
        elimination = RFE(DecisionTreeRegressor(random_state=seed), n_features_to_select=fewest).fit(x, y)
        order = np.argsort(elimination.ranking_, kind="stable")
    gram, products = x.T @ x, x.T @ centred
    solved: dict[
        tuple[int, float, float], np.ndarray
    ] = {}  # the features have mean 0, so an intercept changes no slope
    for count, alpha, l1_ratio in dict.fromkeys((counts[share], alpha, ratio) for share, alpha, ratio, _ in points):
        kept = np.sort(order[:count])
        slopes = solved[count, alpha, l1_ratio] = np.zeros(features)
        slopes[kept] = enet_path(
            np.asfortranarray(x[:, kept]),
            centred,
            l1_ratio=l1_ratio,
            alphas=[alpha],
            precompute=np.ascontiguousarray(gram[np.ix_(kept, kept)]),
            Xy=products[kept],
            check_input=False,
        )[1][:, 0]
    coefficients = np.array([solved[counts[share], alpha, l1_ratio] for share, alpha, l1_ratio, _ in points])
    return Models(scaler, coefficients, np.array([y.mean() * intercept for *_, intercept in points]))


def r_squared(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Along the last axis. NaN if `y` does not vary."""
    total = np.square(y - y.mean()).sum() if len(y) and np.ptp(y) > 0 else np.nan
    return 1 - np.square(y - predicted).sum(axis=-1) / total


def patient_folds(patients: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(GroupKFold(FOLDS, shuffle=True, random_state=seed).split(patients, groups=patients))


@dataclass(frozen=True)
class Search:
    point: tuple[float, float, float, bool]
    tuning_r2: float
    """The best point's mean over the folds, as GridSearchCV and the paper report it. Being the best flatters it."""
    held_out: np.ndarray
    """Each row's prediction, at the point that the other folds' scores choose."""
    model: Models
    """At the best point, fitted on all rows."""


def search(x: np.ndarray, y: np.ndarray, patients: np.ndarray, seed: int, grid: SearchGrid) -> Search:
    points, folds = grid.points, patient_folds(patients, seed)
    predicted = [fit_models(x[train], y[train], points, seed).predict(x[test]) for train, test in folds]
    pairs = [(y[test], own) for (_, test), own in zip(folds, predicted, strict=True)]
    scores = np.array([r_squared(*pair) for pair in pairs])
    scored = ~np.isnan(scores[:, 0])

    def best(among: np.ndarray) -> int:
        """Folds whose target does not vary have no R^2. If that is all of them, the squared error decides."""
        if (among & scored).any():
            return int(scores[among & scored].mean(axis=0).argmax())
        return int(np.argmin(sum(np.square(np.subtract(*pairs[f])).sum(axis=1) for f in np.flatnonzero(among))))

    held_out = np.zeros(len(y))
    for fold, (_, test) in enumerate(folds):
        held_out[test] = predicted[fold][best(np.arange(len(folds)) != fold)]
    chosen = best(np.ones(len(folds), bool))
    tuning_r2 = float(scores[scored, chosen].mean()) if scored.any() else np.nan
    return Search(points[chosen], tuning_r2, held_out, fit_models(x, y, [points[chosen]], seed))
