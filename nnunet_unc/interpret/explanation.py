"""All that the page and the tables of `explain` show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import pandas as pd

from nnunet_unc.errors import name_some
from nnunet_unc.interpret.analyses import Analysis
from nnunet_unc.interpret.features import CaseFeatures, Extractor
from nnunet_unc.interpret.locating import Registration
from nnunet_unc.interpret.options import AppearanceOptions, LocationOptions, RegressionConfig
from nnunet_unc.interpret.regression import MIN_ROWS
from nnunet_unc.interpret.search import FOLDS
from nnunet_unc.interpret.train_test import TrainTestRuns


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
                tables["scores"], tables["coefficients"] = regression.scores, regression.coefficients
                tables["trends"], tables["significance"] = regression.trends, regression.significance.table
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
