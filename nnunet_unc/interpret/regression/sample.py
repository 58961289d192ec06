"""The rows that a regression is fitted or scored on."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

IOU = "iou_adj"
"""The one feature that needs a reference. All others can be seen in the image and the predicted mask."""


@dataclass(frozen=True)
class Sample:
    """Lesions or cases, one in each row.

    Attributes:
        features: (rows, features), with NaN where a feature is undefined.
        target: (rows,) the uncertainty that is explained.
        patients: (rows,) the name of each row's patient.
        size: (rows, terms) the terms of the size baseline, as `size.size_terms` gives them.
    """

    features: pd.DataFrame
    target: np.ndarray
    patients: np.ndarray
    size: np.ndarray

    def __len__(self) -> int:
        return len(self.target)

    @property
    def n_patients(self) -> int:
        """The number of different patients."""
        return len(np.unique(self.patients))

    def take(self, rows: np.ndarray) -> "Sample":
        """Return the rows at these positions, or those where a boolean array is true."""
        return Sample(self.features.iloc[rows], self.target[rows], self.patients[rows], self.size[rows])

    def with_features(self, names: list[str]) -> "Sample":
        """Return the same rows with only these features. One that the sample lacks is undefined."""
        return replace(self, features=self.features.reindex(columns=names))

    def varying_features(self) -> list[str]:
        """List the features whose values differ by more than rounding."""
        varies = self.features.std(ddof=0) > 1e-10 * self.features.mean().abs()
        return list(self.features.columns[varies])

    def shortfall(self, rows_name: str, min_rows: int, min_patients: int = 1) -> str | None:
        """Say why the sample cannot be used, as a clause, or return None. `rows_name` is "lesions" or "cases"."""
        if len(self) < min_rows or self.n_patients < min_patients:
            needed = f"{min_rows} of {min_patients}" if min_patients > 1 else str(min_rows)
            return (
                f"there are {len(self)} {rows_name} of {self.n_patients} patient(s) with a target value, "
                f"and it takes {needed}"
            )
        if np.ptp(self.target) < 1e-12:
            return f"the target is {self.target[0]:g} for all {rows_name}"
        return None
