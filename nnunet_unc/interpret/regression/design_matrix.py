"""From the cases' features to the rows that are regressed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.extraction import LesionFeatures
from nnunet_unc.interpret.regression.sample import IOU, Sample
from nnunet_unc.interpret.regression.size import size_terms

_SCORES_OF_QUALITY = (IOU, "iou_max")


@dataclass(frozen=True)
class DesignMatrix:
    """All lesions of one label in one run, indexed by case and lesion number; or all cases, indexed by case.

    Attributes:
        features: what may explain the target.
        measures: the columns from which the target comes, and each row's `patient` and `split`.
        size: (rows, terms) the terms of the size baseline.
    """

    features: pd.DataFrame
    measures: pd.DataFrame
    size: np.ndarray

    @classmethod
    def of_lesions(
        cls, cases: Mapping[str, LesionFeatures], cohort: pd.DataFrame, covariates: pd.DataFrame
    ) -> "DesignMatrix":
        """Stack the cases' lesions. `cohort` (`patient` and `split`) and `covariates` have a row for each case."""
        features = pd.concat({case: lesions.features for case, lesions in cases.items()}, names=["case", "lesion"])
        measures = pd.concat({case: lesions.measures for case, lesions in cases.items()}, names=["case", "lesion"])
        features = features.join(covariates.rename_axis("case")).join(measures.filter([IOU]))
        size = size_terms(measures["voxels"].to_numpy(float), measures["volume_ml"].to_numpy(float))
        return cls(features, measures.join(cohort.rename_axis("case")), size)

    @classmethod
    def of_cases(
        cls, cases: Mapping[str, LesionFeatures], cohort: pd.DataFrame, covariates: pd.DataFrame
    ) -> "DesignMatrix":
        """Describe each case by the means over its lesions, their number and their volume."""
        lesions = cls.of_lesions(cases, cohort, pd.DataFrame())
        measures = pd.DataFrame(
            [each.case_scores for each in cases.values()], pd.Index(cases, name="case"), dtype=float
        )
        totals = lesions.measures[["voxels", "volume_ml"]].groupby("case").sum().reindex(measures.index, fill_value=0)
        has_units = measures["volume_ml"].notna().all()
        features = lesions.features.groupby("case").mean().reindex(measures.index).join(covariates)
        features = features.assign(
            lesions=measures["lesions"], lesion_volume=totals["volume_ml" if has_units else "voxels"]
        )
        size = size_terms(
            totals["voxels"].to_numpy(float), measures["volume_ml"].to_numpy(), measures["lesions"].to_numpy()
        )
        return cls(features, measures.join(cohort), size)

    def column_named(self, name: str) -> str:
        """Return the column of `measures` that a user's --target means."""
        columns = self.measures.select_dtypes("number").columns
        if name.casefold() not in columns:
            raise UserError(f"There is no column {name!r} to explain. Choose --target from: {', '.join(columns)}.")
        return name.casefold()

    def sample(self, target: str, split: str) -> Sample:
        """Return the rows of "train" or "test" that have a value of `target`."""
        features = self.features
        if target in _SCORES_OF_QUALITY:  # it would explain itself
            features = features.drop(columns=IOU, errors="ignore")
        values = self.measures[target].to_numpy(float)
        patients = self.measures["patient"].to_numpy(str)
        in_split = (self.measures["split"] == split).to_numpy(bool)
        return Sample(features, values, patients, self.size).take(in_split & np.isfinite(values))
