"""From the cases' features to a regression for each run and label, and so to all that `explain` shows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError, name_some
from nnunet_unc.interpret.answers import Answer, answer
from nnunet_unc.interpret.extraction import CaseFeatures, Extractor
from nnunet_unc.interpret.galleries import Exhibit, galleries
from nnunet_unc.interpret.glossary import describe_target
from nnunet_unc.interpret.location.locator import Registration
from nnunet_unc.interpret.location.structures import MIN_LESIONS_TO_RANK, by_structure
from nnunet_unc.interpret.options import AppearanceOptions, LocationOptions, RegressionConfig
from nnunet_unc.interpret.regression.design_matrix import DesignMatrix
from nnunet_unc.interpret.regression.fit import MIN_ROWS, MIN_TEST_ROWS, Regression, regress
from nnunet_unc.interpret.regression.search import FOLDS
from nnunet_unc.interpret.regression.trends import NEAR_COPY
from nnunet_unc.interpret.train_test import TrainTestRuns
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.runtime.parallel import Progress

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

    def leading_coefficients(self, count: int) -> pd.DataFrame:
        """Return the largest coefficients, with the column `is_near_copy_of_size`. Without a fit there are none."""
        if self.regression is None:
            return pd.DataFrame()
        table = self.regression.leading(count)
        return table.assign(is_near_copy_of_size=table["size_correlation"].abs() >= NEAR_COPY)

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
        train = rows.sample(target, "train")
        regression = None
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


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The outcome of `explain`.

    Attributes:
        analyses: one for each label and, within it, each run.
        runs: the results that were explained.
        registrations: by case; empty without an atlas.
        note: the user's line for the top of the page.
        notices: what a reader must know about the data.
        appearance, location, config: the options that it was made with. `location` is None without an atlas.
    """

    analyses: Sequence[Analysis]
    runs: TrainTestRuns
    registrations: Mapping[str, Registration]
    note: str | None
    notices: Sequence[str]
    appearance: AppearanceOptions
    location: LocationOptions | None
    config: RegressionConfig

    @property
    def has_regression(self) -> bool:
        """Whether any run and label could be regressed."""
        return any(analysis.regression for analysis in self.analyses)

    def next_steps(self) -> list[str]:
        """List what the user can do now, each step once."""
        steps = [step for analysis in self.analyses if analysis.answer for step in analysis.answer.next_steps]
        if not self.has_regression:
            steps.append(
                f"A regression takes {MIN_ROWS} {self.config.scale}s of {FOLDS} patients whose uncertainty varies. "
                "With fewer, add cases, or use the features in features.csv yourself."
            )
        steps.append("To see the uncertain lesions themselves, run `nnunet-unc review` on the result folder.")
        return list(dict.fromkeys(steps))

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables by the stem of their files. One without rows is left out, but for the features."""
        parts: dict[str, dict[tuple[str, str, str], pd.DataFrame]] = {}
        for analysis in self.analyses:
            tables = {"structures": analysis.structures}
            if regression := analysis.regression:
                tables["scores"] = regression.scores
                tables["coefficients"] = regression.coefficients
                tables["trends"] = regression.trends
                tables["significance"] = regression.significance.table
            for name, table in tables.items():
                if len(table):
                    parts.setdefault(name, {})[analysis.run, analysis.label, analysis.target] = table
        stacked = {
            name: pd.concat(tables, names=["run", "label", "target", None]).droplevel(-1).reset_index()
            for name, tables in parts.items()
        }
        if self.registrations:
            stacked["registration"] = pd.DataFrame(
                {"case": case, "problem": registration.problem or "", **asdict(registration.fit)}
                for case, registration in self.registrations.items()
            )
        stacked["features"] = pd.concat([analysis.feature_table() for analysis in self.analyses], ignore_index=True)
        return stacked


def case_notices(cases: Mapping[str, CaseFeatures], runs: TrainTestRuns, extractor: Extractor) -> Iterator[str]:
    """Yield what a reader must know about the cases: how they were predicted, edited, referenced and located."""
    yield from runs.notices(cases)
    for run in runs.runs:
        if edited := [name for name, case in cases.items() if run in case.edited_in]:
            yield (
                f"{run}: the masks of {len(edited)} case(s) were edited by hand ({name_some(edited)}). Their lesions "
                "are the edited ones, so their uncertainty also measures how the model differs from the editor."
            )
    references = extractor.files.references
    if references and (lacking := [name for name in cases if name not in references]):
        yield (
            f"{len(lacking)} of {len(cases)} case(s) have no reference ({name_some(lacking)}). They count in "
            "everything but the fits with the adjusted IoU."
        )
    if extractor.locator:
        yield from extractor.locator.notices(registrations_of(cases))


def registrations_of(cases: Mapping[str, CaseFeatures]) -> dict[str, Registration]:
    """Return the registrations by case."""
    return {name: case.registration for name, case in cases.items() if case.registration}
