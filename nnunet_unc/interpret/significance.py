"""Intervals and p-values that selection cannot flatter: some patients choose the features, and the others test them."""

import numpy as np
import pandas as pd
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.multitest import multipletests

from nnunet_unc.interpret.search import FOLDS, SearchGrid, search
from nnunet_unc.metrics.intervals import MIN_PATIENTS, Estimate, patient_groups

NEAR_COPY = 0.95
"""Two features with an absolute Spearman correlation from here up say much the same."""
MIN_PATIENTS_FOR_P_VALUES = MIN_PATIENTS + FOLDS
_MAX_FEATURES, _ROWS_PER_FEATURE, _DISTINCT = 10, 10, 0.9
_COLUMNS = ["feature", "coefficient", "low", "high", "p", "p_holm", "rows", "patients"]


def _similarity(features: pd.DataFrame) -> pd.DataFrame:
    return features.rank().corr(min_periods=10).abs()


def near_copies(features: pd.DataFrame) -> pd.Series:
    """For each feature, the names of its near copies."""
    close = _similarity(features) >= NEAR_COPY
    return pd.Series({name: "; ".join(close.index[close[name]].drop(name, errors="ignore")) for name in close})


def sample_split_inference(
    features: pd.DataFrame, y: np.ndarray, patients: np.ndarray, grid: SearchGrid
) -> pd.DataFrame:
    """Least squares on the leading features that are not alike, for one standard deviation of each.

    The errors are clustered by patient with the jackknife, and Holm's correction is over the features in the table.
    """
    distinct = np.random.default_rng(0).permutation(np.unique(patients))
    testing = np.isin(patients, distinct[: max(MIN_PATIENTS, len(distinct) // 2)])
    if len(distinct) < MIN_PATIENTS_FOR_P_VALUES or not np.ptp(y[~testing]):
        return pd.DataFrame(columns=_COLUMNS)
    x = features.to_numpy(float)
    model = search(x[~testing], y[~testing], patients[~testing], 0, grid).model
    slopes, similarity, x = model.coefficients[0], _similarity(features[~testing]).to_numpy(), model.scaler(x[testing])
    chosen: list[int] = []
    for index in np.argsort(-np.abs(slopes), kind="stable")[: np.count_nonzero(slopes)]:
        room = len(chosen) < min(_MAX_FEATURES, len(x) // _ROWS_PER_FEATURE)
        # A feature that varies in only a few patients, such as a rare location, cannot be told from those patients.
        usual = pd.Series(x[:, index]).mode()[0]
        spread = len(set(patients[testing][x[:, index] != usual])) >= MIN_PATIENTS // 2
        independent = np.linalg.matrix_rank(np.c_[x[:, [*chosen, index]], np.ones(len(x))]) == len(chosen) + 2
        if room and spread and independent and not (similarity[index, chosen] >= _DISTINCT).any():
            chosen.append(index)
    if not chosen:
        return pd.DataFrame(columns=_COLUMNS)
    design, y, groups = np.c_[x[:, chosen], np.ones(len(x))], y[testing], patient_groups(list(patients[testing]))
    replicates = np.array([OLS(y[groups != g], design[groups != g]).fit().params for g in np.unique(groups)])
    estimates = [Estimate(*pair) for pair in zip(OLS(y, design).fit().params[:-1], replicates.T, strict=False)]
    p = np.array([estimate.p_value for estimate in estimates])
    corrected = np.where(np.isnan(p), np.nan, multipletests(np.nan_to_num(p, nan=1), method="holm")[1])
    rows = [
        (
            features.columns[index],
            estimate.value,
            estimate.low,
            estimate.high,
            *own,
            len(y),
            len(set(patients[testing])),
        )
        for index, estimate, *own in zip(chosen, estimates, p, corrected, strict=True)
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)
