"""Which features go with the target among lesions of the same size, and whether other patients confirm that."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.stats.multitest import multipletests

from nnunet_unc.interpret.glossary import measures_size
from nnunet_unc.interpret.regression.sample import IOU, Sample
from nnunet_unc.interpret.regression.search import FOLDS
from nnunet_unc.interpret.regression.size import remove_size
from nnunet_unc.metrics.intervals import MIN_PATIENTS, Estimate, patient_groups

NEAR_COPY = 0.95
"""Two features with an absolute Spearman correlation from here up say much the same."""
ALIKE = 0.8
"""Of features whose absolute correlation reaches this once size is removed, only the strongest is listed or tested."""
MIN_PATIENTS_FOR_P_VALUES = MIN_PATIENTS + FOLDS
MAX_TRENDS = 8
_MIN_ROWS = 10
_WIDENING = 1.2
"""The plain jackknife understates the error of a skewed feature's trend; see studies/explain_coverage.py."""
_COLUMNS = ["feature", "coefficient", "low", "high", "p", "p_holm", "rows", "patients"]


def near_copies(features: pd.DataFrame) -> pd.Series:
    """Return, for each feature, the names of its near copies, joined by semicolons."""
    is_close = features.rank().corr(min_periods=_MIN_ROWS).abs() >= NEAR_COPY
    return pd.Series(
        {name: "; ".join(is_close.index[is_close[name]].drop(name, errors="ignore")) for name in is_close}, dtype=object
    )


def size_correlations(sample: Sample) -> pd.Series:
    """Return each feature's Spearman correlation with the number of voxels."""
    size = pd.Series(sample.size[:, 0])
    correlations = {}
    for name, column in sample.features.reset_index(drop=True).items():
        defined = column.notna()  # both are ranked among these rows alone
        can_tell = defined.sum() >= _MIN_ROWS and column.nunique() > 1 and size[defined].nunique() > 1
        correlations[name] = column[defined].rank().corr(size[defined].rank()) if can_tell else np.nan
    return pd.Series(correlations, dtype=float)


def size_adjusted_trends(sample: Sample) -> pd.DataFrame:
    """Regress the target on each visible feature in turn, with size held fixed.

    Left out are the features that merely measure size, those that are undefined in most rows, and those that vary in
    too few patients to be told from these patients, such as a rare location.

    Returns:
        The strongest features that are not alike, from the strongest down. The columns are `feature`, `coefficient`
        (the change in the target for one standard deviation of the feature at a given size), and the `alike` features
        that it stands for.
    """
    is_near_copy_of_size = size_correlations(sample).abs() >= NEAR_COPY
    scores = {}
    for name, column in sample.features.drop(columns=IOU, errors="ignore").items():
        if measures_size(name) or is_near_copy_of_size[name] or column.isna().mean() > 0.5:
            continue
        score = _standard_score(sample, name, min_patients=FOLDS - 1)
        if score is not None:
            scores[name] = score
    table = pd.DataFrame(scores, index=range(len(sample)), dtype=float)
    # Size is removed from the scores, which have a variance of 1, so this mean is the slope (Frisch and Waugh).
    slopes = table.mul(sample.target, axis=0).mean().sort_values(key=np.abs, ascending=False, kind="stable")
    is_alike = table.corr().abs() >= ALIKE
    rows: list[tuple[str, float, str]] = []
    remaining = list(slopes.index)
    while remaining and len(rows) < MAX_TRENDS:
        name, *others = remaining
        rows.append((name, slopes[name], "; ".join(other for other in others if is_alike.loc[name, other])))
        remaining = [other for other in others if not is_alike.loc[name, other]]
    return pd.DataFrame(rows, columns=["feature", "coefficient", "alike"])


def _standard_score(sample: Sample, feature: str, min_patients: int) -> np.ndarray | None:
    """Remove size from a feature and scale it to a variance of 1. Returns None if too little of it varies."""
    column = sample.features[feature].to_numpy(float)
    defined = ~np.isnan(column)
    if defined.sum() < _MIN_ROWS:
        return None
    values, counts = np.unique(column[defined], return_counts=True)
    is_unusual = defined & (column != values[counts.argmax()])
    residuals = remove_size(sample.size, column)
    if len(np.unique(sample.patients[is_unusual])) < min_patients or np.nanstd(residuals) <= 1e-6 * np.nanstd(column):
        return None
    return residuals / np.nanstd(residuals)


@dataclass(frozen=True)
class Significance:
    """Tests of the trends, which the choice of features cannot flatter.

    Attributes:
        table: a row for each tested feature, with its `coefficient` as in `size_adjusted_trends`, the 95% interval
            `low` to `high`, `p`, `p_holm`, and the numbers of `rows` and `patients` that tested it.
        why_empty: the reason why no feature was tested, as a clause, or None.
    """

    table: pd.DataFrame
    why_empty: str | None = None


def sample_split_inference(sample: Sample) -> Significance:
    """Let some patients choose the features, and test each on the other patients.

    The adjusted IoU is not chosen but always tested. The errors are clustered by patient with the jackknife, and
    Holm's correction is over the features in the table.
    """
    if sample.n_patients < MIN_PATIENTS_FOR_P_VALUES:
        return _no_tests(
            f"it takes {MIN_PATIENTS_FOR_P_VALUES} training patients, some to choose the features and {MIN_PATIENTS} "
            f"to test them, and there are {sample.n_patients}"
        )
    shuffled = np.random.default_rng(0).permutation(np.unique(sample.patients))
    is_testing = np.isin(sample.patients, shuffled[: max(MIN_PATIENTS, len(shuffled) // 2)])
    choosing = sample.take(~is_testing)
    testing = sample.take(is_testing)
    if np.ptp(choosing.target) == 0 or np.ptp(testing.target) == 0:
        return _no_tests("the target does not vary among the patients who choose the features, or those who test them")
    if len(choosing) < _MIN_ROWS:
        return _no_tests(f"the patients who choose the features have {len(choosing)} rows, and it takes {_MIN_ROWS}")

    chosen = [*size_adjusted_trends(choosing)["feature"], *sample.features.filter([IOU])]
    rows = [row for feature in chosen if (row := estimate_trend(testing, feature))]
    if not rows:
        return _no_tests("apart from size, no feature varies in enough patients")
    table = pd.DataFrame(rows)
    return Significance(table.assign(p_holm=multipletests(table["p"], method="holm")[1])[_COLUMNS])


def _no_tests(reason: str) -> Significance:
    return Significance(pd.DataFrame(columns=_COLUMNS), reason)


def estimate_trend(sample: Sample, feature: str) -> dict[str, Any] | None:
    """Return a feature's row of `Significance.table` without `p_holm`, or None if the sample cannot test it."""
    sample = sample.take(sample.features[feature].notna().to_numpy())
    score = _standard_score(sample, feature, min_patients=MIN_PATIENTS - 1)  # one may have only the commonest value
    if score is None:
        return None

    def slope(rows: np.ndarray) -> float:
        residuals = remove_size(sample.size[rows], score[rows])
        return float(np.mean(residuals * sample.target[rows]) / residuals.std())

    groups = patient_groups(list(sample.patients))
    replicates = np.array([slope(groups != group) for group in np.unique(groups)])
    value = slope(np.ones(len(sample), bool))
    estimate = Estimate(value, value + _WIDENING * (replicates - value))
    if np.isnan(estimate.p_value):
        return None
    return {
        "feature": feature,
        "coefficient": estimate.value,
        "low": estimate.low,
        "high": estimate.high,
        "p": estimate.p_value,
        "rows": len(sample),
        "patients": sample.n_patients,
    }
