"""From the cases' features to a regression for each run and label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.answers import Answer, answer
from nnunet_unc.interpret.design_matrix import DesignMatrix
from nnunet_unc.interpret.features import CaseFeatures, Extractor
from nnunet_unc.interpret.galleries import Exhibit, galleries
from nnunet_unc.interpret.glossary import describe_target
from nnunet_unc.interpret.location import MIN_LESIONS_TO_RANK, by_structure
from nnunet_unc.interpret.options import RegressionConfig
from nnunet_unc.interpret.regression import MIN_TEST_ROWS, Regression, regress
from nnunet_unc.interpret.train_test import TrainTestRuns
from nnunet_unc.io.volume import Volume
from nnunet_unc.parallel import Progress

_SIZE_GROUPS = 8


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """What `explain` found for one label of one run.

    Attributes:
        run, label: their names.
        target: the column that is explained.
        rows: the lesions or cases, of both splits.
        regression: the fits, or None if none was possible.
        messages: sentences that say what was done otherwise than asked. Without a regression, the last says why.
        answer: what the regression says, in words, or None without one.
        structures: its rows of structures.csv. There are none unless the rows are lesions with a location.
        galleries: pictures of lesions along size and along the leading features.
    """

    run: str
    label: str
    target: str
    rows: DesignMatrix
    regression: Regression | None
    messages: Sequence[str]
    answer: Answer | None
    structures: pd.DataFrame
    galleries: Mapping[str, Sequence[Exhibit]] = field(default_factory=dict)

    @property
    def target_name(self) -> str:
        """The target as a sentence names it, such as "LSU"."""
        return describe_target(self.target).name

    @property
    def has_structures(self) -> bool:
        """Whether any lesion has a location."""
        return not self.structures.empty

    @property
    def ranked_structures(self) -> pd.DataFrame:
        """The structures with enough lesions of more than one patient, from the highest mean down."""
        table = self.structures
        is_ranked = (table["lesions"] >= MIN_LESIONS_TO_RANK) & (table["patients"] > 1)
        return table[is_ranked].sort_values("mean", ascending=False, kind="stable")

    @property
    def unranked_structures(self) -> pd.DataFrame:
        """The other structures, in the order of their names."""
        return self.structures.drop(self.ranked_structures.index)

    def by_size(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return `voxels` and `target`: of each row that is not empty, and as means over groups of similar size."""
        points = pd.DataFrame(
            {"voxels": np.expm1(self.rows.size[:, 0]), "target": self.rows.measures[self.target].to_numpy(float)}
        )
        points = points[points["voxels"] > 0].dropna()
        group = np.ceil(_SIZE_GROUPS * points["voxels"].rank(pct=True)).to_numpy()
        return points, points.groupby(group).agg({"voxels": "median", "target": "mean"})

    def feature_table(self) -> pd.DataFrame:
        """Return its rows of features.csv."""
        features = self.rows.features
        beside = self.rows.measures.filter([self.target, "structure", "patient", "split"])
        table = pd.concat([features, beside.drop(columns=features.columns, errors="ignore")], axis=1)
        table = table.copy().reset_index().assign(run=self.run)  # the copy joins pandas' many small blocks
        table.insert(1, "label", self.label)
        return table


@dataclass(frozen=True, kw_only=True)
class Analyser:
    """Regresses the target for each run and label.

    Attributes:
        config: what is regressed.
        runs: the results.
        patients: each case's patient.
        covariates: a row of further features for each case.
        extractor: what made the features. It reads the images for the galleries too.
        workers: the number of processes or threads.
    """

    config: RegressionConfig
    runs: TrainTestRuns
    patients: Mapping[str, str]
    covariates: pd.DataFrame
    extractor: Extractor
    workers: int

    def __call__(self, cases: Mapping[str, CaseFeatures], progress: Progress) -> list[Analysis]:
        """Return an analysis of these cases for each label and, within it, each run."""
        cohort = pd.DataFrame({"patient": self.patients, "split": self.runs.split_of})
        gather = DesignMatrix.of_lesions if self.config.scale == "lesion" else DesignMatrix.of_cases
        pairs = [(run, label) for label in self.runs.labels for run in self.runs.runs]
        analyses: list[Analysis] = []

        def report_progress(done: float, total: float) -> None:
            progress(len(analyses) + done / total, len(pairs))

        for run, label in pairs:
            rows = gather({name: case.lesions[run, label] for name, case in cases.items()}, cohort, self.covariates)
            analysis = self._analyse(run, label, rows, report_progress)
            if analysis.regression and self.config.scale == "lesion":
                features = list(analysis.regression.trends["feature"])
                read_case = partial(self._read_case, run=run, label=label)
                exhibits = galleries(rows, features, analysis.target, read_case, self.workers)
                analysis = replace(analysis, galleries=exhibits)
            analyses.append(analysis)
        return analyses

    def _analyse(self, run: str, label: str, rows: DesignMatrix, progress: Progress) -> Analysis:
        rows_name = f"{self.config.scale}s"
        target, messages = self._choose_target(run, rows)
        test = None
        if "test" in self.runs.runs[run]:
            test = rows.sample(target, "test")
            if problem := test.shortfall(rows_name, MIN_TEST_ROWS):
                test = None
                messages.append(f"No test score: in the test cases {problem}.")
        train, regression = rows.sample(target, "train"), None
        try:
            regression = regress(
                train, test, rows_name, seeds=self.config.seeds, workers=self.workers, progress=progress
            )
            messages += regression.messages
        except UserError as error:
            messages.append(str(error))
        return Analysis(
            run=run,
            label=label,
            target=target,
            rows=rows,
            regression=regression,
            messages=messages,
            answer=answer(regression, describe_target(target).name, self.config.scale) if regression else None,
            structures=by_structure(rows.measures, target),
        )

    def _choose_target(self, run: str, rows: DesignMatrix) -> tuple[str, list[str]]:
        """Return the column to explain, and a message if that is not the usual one."""
        if self.config.target:
            return rows.column_named(self.config.target), []
        target = self.config.default_target
        values = rows.measures.loc[rows.measures["split"] == "train", target]
        if values.empty or values.notna().any():
            return target, []
        cause = f"One member has no {target.upper()}, which is the disagreement between members"
        if len(self.runs.runs[run]["train"].run.members) > 1:
            cause = f"Each case to fit on was predicted by a single member. {cause}"
        return "mean_entropy", [f"{cause}, so the mean entropy is explained in its place."]

    def _read_case(self, name: str, *, run: str, label: str) -> tuple[Volume, np.ndarray]:
        case = self.runs.results_of(name)[run].case(name)
        image = self.extractor.files.read_channels(name, case.grid)[self.extractor.channel]
        return image, case.assessment(label).lesions.components.volume()
