"""From the cases' features to a regression for each run and label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.design_matrix import DesignMatrix
from nnunet_unc.interpret.features import CaseFeatures, Extractor
from nnunet_unc.interpret.galleries import Tile, galleries
from nnunet_unc.interpret.regression import MIN_TEST_ROWS, Regression, regress
from nnunet_unc.interpret.train_test import TrainTestRuns
from nnunet_unc.parallel import Progress

MAX_SEEDS = 100
_TARGET_NAMES = {"lsu": "LSU", "psu": "PSU"}


@dataclass(frozen=True)
class Analysis:
    """One label of one run."""

    run: str
    label: str
    target: str
    features: pd.DataFrame
    measures: pd.DataFrame
    regression: Regression | None
    messages: Sequence[str]
    galleries: Mapping[str, Sequence[Tile]] = field(default_factory=dict)

    @property
    def target_name(self) -> str:
        return _TARGET_NAMES.get(self.target, self.target.replace("_", " "))

    def table(self) -> pd.DataFrame:
        beside = self.measures.filter([self.target, "structure", "patient", "split"]).drop(
            columns=self.features.columns, errors="ignore"
        )
        table = pd.concat([self.features, beside], axis=1).copy().reset_index().assign(run=self.run)
        table.insert(1, "label", self.label)
        return table


@dataclass(frozen=True)
class RegressionConfig:
    target: str | None
    scale: Literal["lesion", "case"]
    seeds: int
    workers: int

    def __post_init__(self) -> None:
        if self.scale not in ("lesion", "case") or not 1 <= self.seeds <= MAX_SEEDS:
            raise UserError(
                f"The scale is lesion or case, with 1 to {MAX_SEEDS} seeds, not {self.scale!r} with {self.seeds}."
            )

    def analyse_all(
        self,
        found: Mapping[str, CaseFeatures],
        splits: TrainTestRuns,
        patients: Mapping[str, str],
        covariates: pd.DataFrame,
        extractor: Extractor,
        progress: Progress,
    ) -> list[Analysis]:
        about = pd.DataFrame({"patient": patients, "split": splits.split_of})
        gather = DesignMatrix.of_lesions if self.scale == "lesion" else DesignMatrix.of_cases
        pairs = [(run, label) for label in splits.labels for run in splits.runs]
        analyses: list[Analysis] = []
        for run, label in pairs:
            rows = gather({case: own.described[run, label] for case, own in found.items()}, about, covariates)
            analysis = self._analyse(run, label, rows, lambda n, of: progress(len(analyses) + n / of, len(pairs)))
            if analysis.regression and self.scale == "lesion":
                leading = list(analysis.regression.leading(20)["feature"])
                tiles = galleries(rows, leading, analysis.target, label, splits.runs[run], extractor, self.workers)
                analysis = replace(analysis, galleries=tiles)
            analyses.append(analysis)
        return analyses

    def _analyse(self, run: str, label: str, rows: DesignMatrix, progress: Progress) -> Analysis:
        default, what, messages = "lsu" if self.scale == "lesion" else "psu", f"{self.scale}s", []
        if (target := rows.target(self.target, default)) != (self.target or default).casefold():
            messages.append(f"One member has no {default.upper()}, so the mean entropy is explained in its place.")
        test = rows.sample(target, "test") if (rows.measures["split"] == "test").any() else None
        if test and (problem := test.shortfall(what, MIN_TEST_ROWS, 1)):
            test = None
            messages.append(f"No test score: in the test cases {problem}.")
        try:
            train = rows.sample(target, "train")
            regression = regress(train, test, what, seeds=self.seeds, workers=self.workers, progress=progress)
        except UserError as error:
            regression = None
            messages.append(str(error))
        return Analysis(run, label, target, rows.features, rows.measures, regression, messages)
