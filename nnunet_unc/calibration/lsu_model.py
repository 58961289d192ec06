"""The model of `p_real` that calibrations of formats 1 to 4 hold. It is applied, and no longer fitted."""

from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from nnunet_unc.io.json_model import Part


class LsuModel(Part):
    """A logistic regression of whether a lesion is a true positive, on its uncertainty and the logarithm of its size.

    Attributes:
        doubt: the column of lesions.csv that gives the uncertainty. This is its stored name.
        size: the column that gives the size.
        coefficients: the log-odds for a unit of each of the two.
        intercept: the log-odds where both are 0.
    """

    doubt: Literal["lsu", "mean_entropy"]
    size: Literal["volume_ml", "voxels"]
    coefficients: tuple[float, float]
    intercept: float

    def __call__(self, lesions: pd.DataFrame) -> np.ndarray:
        """Return `p_real` for each row of a table with the columns of lesions.csv."""
        features = np.column_stack([lesions[self.doubt].to_numpy(float), np.log(lesions[self.size].to_numpy(float))])
        return expit(features @ self.coefficients + self.intercept)
