"""Logistic regression on named features with a ridge penalty, which every part of the error model is."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from nnunet_unc.io.json_model import Part
from nnunet_unc.metrics.intervals import patient_groups

WIDE_PRIOR = 2.0
NARROW_PRIOR = 0.5
"""Standard deviations of a coefficient's normal prior, in log-odds for one standard deviation of its feature.

Few data hardly move a coefficient with the narrow prior, so a model then rests on its features with the wide one.
"""
_CROSS_FITTING_FOLDS = 10


class LogisticModel(Part):
    """The log-odds of an outcome as a linear function of named features.

    Attributes:
        coefficients: the log-odds for a unit of each feature.
        intercept: the log-odds where all features are 0.
    """

    coefficients: dict[str, float]
    intercept: float

    def require_features(self, known: Collection[str]) -> None:
        """Raise `ValueError`, as validation does, unless it reads at least one feature and only these."""
        if not self.coefficients or not self.coefficients.keys() <= set(known):
            raise ValueError(f"its coefficients must be of {', '.join(known)}")

    def __call__(self, features: pd.DataFrame | Mapping[str, float]) -> np.ndarray:
        """Return the expected outcome for each row of a table, or for one row. Other columns are not read."""
        terms = (coefficient * np.asarray(features[name]) for name, coefficient in self.coefficients.items())
        return expit(sum(terms, start=np.asarray(self.intercept)))


def fit_logistic(features: pd.DataFrame, outcome: ArrayLike, priors: Mapping[str, float]) -> LogisticModel:
    """Find the mode of the posterior, under a normal prior around 0 for each standardised feature.

    A binary outcome gets half a success and half a failure at the features' mean, as in Jeffreys' prior for a
    proportion. So no probability is 0 or 1, even if all outcomes are the same.

    Args:
        features: a table with at least one row.
        outcome: (rows,) from 0 to 1. A fraction d counts as a success with the weight d and a failure with 1 - d.
        priors: the columns that are used, each with the standard deviation of its prior.
    """
    # scikit-learn is slow to import, and applying a calibration does not need it.
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    values = features[list(priors)].to_numpy(float)
    successes = np.asarray(outcome, float)
    scaler = StandardScaler().fit(values)
    if np.isin(successes, (0, 1)).all():
        values = np.vstack([values, scaler.mean_])
        successes = np.append(successes, 0.5)
    scale = np.array(list(priors.values())) / scaler.scale_
    scaled = (values - scaler.mean_) * scale
    regression = LogisticRegression(C=1, tol=1e-8, max_iter=1000)  # a standard normal prior on the scaled features
    weights = np.concatenate([successes, 1 - successes])
    regression.fit(np.vstack([scaled, scaled]), np.repeat([1, 0], len(scaled)), weights)
    coefficients = regression.coef_[0] * scale
    return LogisticModel(
        coefficients=dict(zip(priors, coefficients.tolist(), strict=True)),
        intercept=regression.intercept_[0] - coefficients @ scaler.mean_,
    )


def cross_fitting_folds(patients: Sequence[str]) -> list[np.ndarray]:
    """Deal the patients into folds, and return for each fold whether each row (rows,) is in it."""
    groups = patient_groups(patients, _CROSS_FITTING_FOLDS)
    return [groups == group for group in np.unique(groups)]


def log_odds(share: ArrayLike, margin: float) -> np.ndarray:
    """Return the logit of probabilities, which are first kept `margin` away from 0 and 1."""
    return logit(np.clip(np.asarray(share, float), margin, 1 - margin))
