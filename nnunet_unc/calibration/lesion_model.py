"""Each lesion's probability of being real, which is the column `p_real`."""

from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from nnunet_unc.calibration.paired_test import FOLDS
from nnunet_unc.errors import NotFittedError
from nnunet_unc.io.json_model import Part
from nnunet_unc.metrics.detection import IGNORED, TRUE_POSITIVE
from nnunet_unc.metrics.intervals import patient_groups

MIN_OF_EACH = 10
"""The fewest true lesions, and the fewest false ones, that a model is fitted on."""
UncertaintyColumn = Literal["lsu", "mean_entropy"]
Size = Literal["volume_ml", "voxels"]


class LesionModel(Part):
    """A logistic regression of whether a lesion is a true positive, on its uncertainty and the logarithm of its size.

    Attributes:
        doubt: the column of lesions.csv that gives the uncertainty. This is its stored name.
        size: the column that gives the size.
        coefficients: the log-odds for a unit of each of the two.
        intercept: the log-odds where both are 0.
    """

    doubt: UncertaintyColumn
    size: Size
    coefficients: tuple[float, float]
    intercept: float

    def __call__(self, lesions: pd.DataFrame) -> np.ndarray:
        """Return `p_real` for each row of a table with the columns of lesions.csv."""
        return expit(_features(lesions, self.doubt, self.size) @ self.coefficients + self.intercept)


def _features(lesions: pd.DataFrame, uncertainty: UncertaintyColumn, size: Size) -> np.ndarray:
    return np.column_stack([lesions[uncertainty].to_numpy(float), np.log(lesions[size].to_numpy(float))])


def fit_lesion_model(lesions: pd.DataFrame) -> tuple[LesionModel, dict[str, float]]:
    """Fit the model, on LSU and millilitres where the lesions have those, and else on entropy and voxels.

    Args:
        lesions: the columns of lesions.csv, with each lesion's `outcome` and `patient`.

    Returns:
        The model, and its "p_real_auroc" and "p_real_brier" in cross-validation over patients.

    Raises:
        NotFittedError: if true or false lesions are too rare, or there is no measure of uncertainty.
    """
    # scikit-learn is slow to import, and applying a calibration does not need it.
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import brier_score_loss, roc_auc_score
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    lesions = lesions[lesions["outcome"] != IGNORED]
    real = (lesions["outcome"] == TRUE_POSITIVE).to_numpy()
    folds = patient_groups(lesions["patient"], FOLDS)
    for of_one_kind in (folds[real], folds[~real]):
        if len(of_one_kind) < MIN_OF_EACH or len(set(of_one_kind)) < 2:
            raise NotFittedError(f"it needs {MIN_OF_EACH} true and {MIN_OF_EACH} false lesions, in several patients")
    uncertainty: UncertaintyColumn = "mean_entropy" if lesions["lsu"].isna().any() else "lsu"
    size: Size = "voxels" if lesions["volume_ml"].isna().any() else "volume_ml"
    if lesions[uncertainty].isna().any():
        raise NotFittedError("it needs several members, or the entropy map")

    features = _features(lesions, uncertainty, size)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    held_out = cross_val_predict(pipeline, features, real, cv=PredefinedSplit(folds), method="predict_proba")[:, 1]
    scores = {
        "p_real_auroc": float(roc_auc_score(real, held_out)),
        "p_real_brier": float(brier_score_loss(real, held_out)),
    }
    scaler, regression = pipeline.fit(features, real)
    coefficients = regression.coef_[0] / scaler.scale_
    intercept = regression.intercept_[0] - coefficients @ scaler.mean_
    return LesionModel(doubt=uncertainty, size=size, coefficients=tuple(coefficients), intercept=intercept), scores
