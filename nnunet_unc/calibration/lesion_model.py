"""Each lesion's probability of being real."""

from typing import Literal

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from nnunet_unc.calibration.fitted import LesionModel, lesion_features
from nnunet_unc.calibration.recalibration import FOLDS
from nnunet_unc.metrics.detection import IGNORED, TRUE_POSITIVE
from nnunet_unc.metrics.intervals import patient_groups

MIN_OF_EACH = 10


def _fit(
    lesions: pd.DataFrame, doubt: Literal["lsu", "mean_entropy"], size: Literal["volume_ml", "voxels"]
) -> LesionModel:
    features = lesion_features(lesions, doubt, size)
    centre, scale = features.mean(axis=0), features.std(axis=0).clip(1e-6)
    fit = LogisticRegression().fit((features - centre) / scale, lesions["outcome"] == TRUE_POSITIVE)
    first, second = (coefficients := fit.coef_[0] / scale).tolist()
    return LesionModel(
        doubt=doubt, size=size, coefficients=(first, second), intercept=fit.intercept_[0] - coefficients @ centre
    )


def fit_lesion_model(lesions: pd.DataFrame) -> tuple[LesionModel | None, dict[str, float]]:
    """From lesions with `outcome` and `patient`, with its cross-validated scores. None if one outcome is too rare."""
    lesions = lesions[lesions["outcome"] != IGNORED]
    real = (lesions["outcome"] == TRUE_POSITIVE).to_numpy()
    doubt: Literal["lsu", "mean_entropy"] = "mean_entropy" if lesions["lsu"].isna().any() else "lsu"
    size: Literal["volume_ml", "voxels"] = "voxels" if lesions["volume_ml"].isna().any() else "volume_ml"
    if min(real.sum(), (~real).sum()) < MIN_OF_EACH or lesions[doubt].isna().any():
        return None, {}
    folds, held_out = patient_groups(lesions["patient"], FOLDS), np.zeros(len(lesions))
    for fold in np.unique(folds):
        if len(set(real[folds != fold])) < 2:
            return None, {}
        held_out[folds == fold] = _fit(lesions[folds != fold], doubt, size)(lesions[folds == fold])
    scores = {
        "p_real_auroc": float(roc_auc_score(real, held_out)),
        "p_real_brier": float(np.mean((held_out - real) ** 2)),
    }
    return _fit(lesions, doubt, size), scores
