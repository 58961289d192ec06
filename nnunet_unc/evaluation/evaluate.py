"""All the numbers and notices of a report, from runs and their references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from nnunet_unc.errors import all_failed
from nnunet_unc.evaluation import notices
from nnunet_unc.evaluation.case import RunCase, score_case
from nnunet_unc.evaluation.cohort import CohortScore, Comparison
from nnunet_unc.evaluation.notices import Notice
from nnunet_unc.evaluation.study import ReferenceFiles, ScoringOptions, Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.results.records import Provenance
from nnunet_unc.runtime.runner import CaseRunner


@dataclass(frozen=True)
class LabelEvaluation:
    """The numbers of one label.

    Attributes:
        label: its name.
        scores: those of each run that has the label, on all the cases that this run could score.
        comparisons: the differences of the `Study.pairs` that share any case.
        subgroups: the runs' scores in each subgroup, by the column of the cases table and its value.
    """

    label: str
    scores: Sequence[CohortScore]
    comparisons: Sequence[Comparison]
    subgroups: Mapping[tuple[str, str], Sequence[CohortScore]]


@dataclass(frozen=True)
class Evaluation:
    """Runs scored against references.

    Attributes:
        study: the runs and the references.
        cohort: the cases' patients.
        options: how they were scored.
        cases: those that any run could score, each with the `scan_code` that it has in the first such run.
        provenance: for each run, that of all its scored cases together.
        labels: the numbers of each label.
        notices: what a reader must know before trusting the numbers.
        failures: the cause for each case that some run could not score.
    """

    study: Study
    cohort: Cohort
    options: ScoringOptions
    cases: Mapping[str, str]
    provenance: Mapping[str, Provenance]
    labels: Sequence[LabelEvaluation]
    notices: Sequence[Notice]
    failures: Mapping[str, str]

    @property
    def n_patients(self) -> int:
        """The number of patients behind `cases`."""
        return len({self.cohort.patients[case] for case in self.cases})


def evaluate(files: ReferenceFiles, cohort: Cohort, options: ScoringOptions, runner: CaseRunner) -> Evaluation:
    """Score each run on all its cases that have a reference. Raises `UserError` if a run can score none."""
    study = files.study
    outcomes = runner.run(partial(score_case, files, options), study.cases)  # a case fails here if its worker dies
    scored: dict[str, dict[str, RunCase]] = {run: {} for run in study.runs}
    failed: dict[str, dict[str, str]] = {run: dict(runner.failures) for run in study.runs}
    for case, (results, causes) in outcomes.items():
        for run, result in results.items():
            scored[run][case] = result
        for run, cause in causes.items():
            failed[run][case] = cause
    for run, causes in failed.items():
        if not scored[run]:
            raise all_failed(causes, f"scored in {run}")

    subgroups = _subgroup_cases(cohort)
    labels = [_evaluate_label(label, study, scored, cohort, subgroups, options) for label in study.labels]
    return Evaluation(
        study=study,
        cohort=cohort,
        options=options,
        cases={case: next(iter(results.values())).scan for case, (results, _) in outcomes.items() if results},
        provenance={run: Provenance.merge(case.provenance for case in cases.values()) for run, cases in scored.items()},
        labels=labels,
        notices=[
            *notices.about_folds([score for label in labels for score in label.scores]),
            *notices.about_runs(study, scored),
            *notices.about_settings(study),
            *notices.about_missing_cases(files, failed),
        ],
        failures=_causes_by_case(failed),
    )


def _subgroup_cases(cohort: Cohort) -> dict[tuple[str, str], list[str]]:
    """List the cases of each subgroup, by its column and its value."""
    return {
        (column, value): [case for case, cell in cells.items() if cell == value]
        for column, cells in cohort.subgroups().items()
        for value in sorted(set(cells.values()))
    }


def _evaluate_label(
    label: str,
    study: Study,
    scored: Mapping[str, Mapping[str, RunCase]],
    cohort: Cohort,
    subgroups: Mapping[tuple[str, str], Sequence[str]],
    options: ScoringOptions,
) -> LabelEvaluation:
    def score_runs(cases: Sequence[str]) -> list[CohortScore]:
        scores = []
        for run in study.runs_with(label):
            if chosen := {case: scored[run][case].scores[label] for case in cases if case in scored[run]}:
                scores.append(CohortScore(run, label, chosen, cohort.patients, options))
        return scores

    comparisons = []
    for baseline, run in study.pairs(label):
        shared = [case for case in scored[run] if case in scored[baseline]]
        if pairs := {case: scored[run][case].pairs[baseline, label] for case in shared}:
            comparisons.append(
                Comparison(
                    baseline=baseline, run=run, label=label, pairs=pairs, patients=cohort.patients, options=options
                )
            )
    by_subgroup = {key: scores for key, cases in subgroups.items() if (scores := score_runs(cases))}
    return LabelEvaluation(label, score_runs(list(cohort.patients)), comparisons, by_subgroup)


def _causes_by_case(failed: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Join the runs' causes for each case. One that several runs share, such as a bad reference, is given once."""
    cases = sorted({case for causes in failed.values() for case in causes})
    return {
        case: " ".join(dict.fromkeys(causes[case] for causes in failed.values() if case in causes)) for case in cases
    }
