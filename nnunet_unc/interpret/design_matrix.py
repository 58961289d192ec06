"""From the cases' features to the rows that are regressed."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.features import LesionFeatures
from nnunet_unc.interpret.regression import QUALITY, Sample

_SCORES_OF_QUALITY = (QUALITY, "iou_max")


@dataclass(frozen=True)
class DesignMatrix:
    """Lesions, indexed by case and number, or cases. `measures` has `patient` and `split` too."""

    features: pd.DataFrame
    measures: pd.DataFrame

    @classmethod
    def of_lesions(
        cls, cases: Mapping[str, LesionFeatures], about: pd.DataFrame, covariates: pd.DataFrame
    ) -> "DesignMatrix":
        """`about` and `covariates` have a row for each case."""
        features, measures = (
            pd.concat({case: getattr(own, part) for case, own in cases.items()}, names=["case", "lesion"])
            for part in ("features", "measures")
        )
        features = features.join(covariates.rename_axis("case")).join(measures.filter([QUALITY]))
        return cls(features, measures.join(about.rename_axis("case")))

    @classmethod
    def of_cases(
        cls, cases: Mapping[str, LesionFeatures], about: pd.DataFrame, covariates: pd.DataFrame
    ) -> "DesignMatrix":
        """A case's features are the means over its lesions, their number and their volume."""
        lesions = cls.of_lesions(cases, about, pd.DataFrame())
        measures = pd.DataFrame({case: own.case for case, own in cases.items()}, dtype=float).T.rename_axis("case")
        size = "voxels" if measures["volume_ml"].isna().any() else "volume_ml"
        features = lesions.features.groupby("case").mean().reindex(measures.index).join(covariates)
        volumes = [own.measures[size].sum() for own in cases.values()]
        return cls(features.assign(lesions=measures["lesions"], lesion_volume=volumes), measures.join(about))

    def target(self, name: str | None, default: str) -> str:
        """The column to explain. One member has no `default`, so it is then the mean entropy."""
        if name is None:
            return default if self.measures[default].notna().any() or not len(self.measures) else "mean_entropy"
        if (name := name.casefold()) not in (columns := self.measures.select_dtypes("number").columns):
            raise UserError(f"There is no column {name!r} to explain. Choose --target from: {', '.join(columns)}.")
        return name

    def sample(self, target: str, split: str) -> Sample:
        chosen = (self.measures["split"] == split) & self.measures[target].notna()
        features = self.features.drop(columns=[QUALITY] if target in _SCORES_OF_QUALITY else [], errors="ignore")
        measures = self.measures[chosen]
        return Sample(features[chosen], measures[target].to_numpy(float), measures["patient"].to_numpy(str))
