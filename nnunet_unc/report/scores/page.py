"""The report's page and its figures, as files."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.evaluate import Evaluation, LabelEvaluation
from nnunet_unc.io.files import PLACEHOLDER
from nnunet_unc.metrics import sign_flips
from nnunet_unc.metrics.intervals import CHEBYSHEV, LOSS_LEVEL, MAX_GROUPS, MIN_PATIENTS, VYSOCHANSKIJ_PETUNIN
from nnunet_unc.metrics.measure import Measure
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.report import figures
from nnunet_unc.report.pages import render_page
from nnunet_unc.report.scores.answers import Answer, answers
from nnunet_unc.report.scores.examples import ExampleRow, example_rows
from nnunet_unc.report.scores.next_steps import next_steps
from nnunet_unc.report.scores.overview import calibration_tally, overview_tables, runs_side_by_side
from nnunet_unc.report.scores.page_tables import LabelTables, Table, Topic
from nnunet_unc.report.scores.plots import RunPlots
from nnunet_unc.results.result import Result
from nnunet_unc.results.stock import is_validation_folder


@dataclass(frozen=True)
class _LabelPart:
    """The part of the page about one label: its scores, each run's answers, and the tables of each of its topics."""

    label: str
    scores: Sequence[CohortScore]
    answers: Mapping[str, Sequence[Answer]]
    tables: Mapping[Topic, Sequence[Table]]


@dataclass
class _Glossary:
    """Lets a page define each measure once, where it first appears."""

    _defined: set[str] = field(default_factory=set)

    def __call__(self, names: Iterable[str | None]) -> list[Measure]:
        """Return those of the named measures that have not been defined yet."""
        new = [MEASURES[name] for name in dict.fromkeys(names) if name and name not in self._defined]
        self._defined.update(measure.name for measure in new)
        return new


def page_files(
    evaluation: Evaluation,
    examples: Mapping[str, Sequence[ExampleRow]],
    *,
    reference: Path,
    cases: Path | None,
    note: str | None,
) -> dict[str, bytes]:
    """Return report.html and its figures by file name.

    Args:
        evaluation: all the numbers.
        examples: the example rows, which may be none, of each label that gets its own tables and figures.
        reference, cases: the folder of references and the table of cases, for the commands that the page suggests.
        note: a line for the top of the page.
    """
    runs = evaluation.study.runs
    labels = verdicts.worst_first(evaluation.labels)
    files: dict[str, bytes] = {}
    parts = []
    for label in labels:
        if label.label in examples:
            part = _label_part(label, runs, has_examples=bool(examples[label.label]))
            drawings = _drawings(part, examples[label.label], evaluation.options.binning)
            files |= figures.figure_files(drawings, label.label)
            parts.append(part)
    scores = {run: [score for label in labels for score in label.scores if score.run == run] for run in runs}
    summary = parts[0].answers
    overview = []
    if len(labels) > 1:
        summary = {run: [calibration_tally(scores[run], runs[run])] for run in runs}
        overview = overview_tables(labels, runs)
    files["report.html"] = render_page(
        "report.html",
        evaluation=evaluation,
        scores=scores,
        dataset=" and ".join(dict.fromkeys(result.dataset.name for result in runs.values() if result.dataset.name)),
        models={name: _model_names(result) for name, result in runs.items()},
        reference=reference.resolve().name,
        placeholder=PLACEHOLDER,
        today=date.today(),
        note=note,
        summary=summary,
        next_steps=next_steps(evaluation, scores, reference=reference, cases=cases),
        overview=overview,
        glance=runs_side_by_side(summary) if len(runs) > 1 and not overview else [],
        parts=parts,
        picture=partial(figures.picture, files),
        measures=MEASURES,
        define_in_answers=_Glossary(),
        define_in_tables=_Glossary(),
        has_intervals=verdicts.has_intervals(evaluation.n_patients),
        has_test=any(not math.isnan(score("ece_p_value").value) for label in labels for score in label.scores),
        min_patients=MIN_PATIENTS,
        test_level=sign_flips.LEVEL,
        max_flips=sign_flips.MAX_FLIPS,
        loss_level=LOSS_LEVEL,
        chebyshev=CHEBYSHEV,
        unimodal=VYSOCHANSKIJ_PETUNIN,
        max_groups=MAX_GROUPS,
    )
    return files


def _label_part(label: LabelEvaluation, runs: Mapping[str, Result], *, has_examples: bool) -> _LabelPart:
    tables = LabelTables(label).by_topic()
    if has_examples:
        tables[Topic.EXAMPLES] = []
    by_run = {score.run: list(answers(score, runs[score.run].run, label)) for score in label.scores}
    return _LabelPart(label.label, label.scores, by_run, tables)


def _drawings(part: _LabelPart, examples: Sequence[ExampleRow], binning: str) -> dict[str, Callable[[], Figure]]:
    """Choose the figures that a label has the numbers for."""
    plots = RunPlots(part.scores)
    drawings: dict[str, Callable[[], Figure]] = {"bland_altman": plots.bland_altman}
    if Topic.CALIBRATION in part.tables:
        drawings["calibration"] = partial(plots.calibration, binning)
    if any(score.froc for score in part.scores):
        drawings["froc"] = plots.froc
    if Topic.ERRORS in part.tables:
        drawings["retention"] = plots.retention
    if any(score.members for score in part.scores):
        drawings["members"] = plots.members
    if examples:
        drawings["examples"] = partial(example_rows, examples)
    return drawings


def _model_names(result: Result) -> list[str]:
    """Name the model folders of a run's checkpoints, or the folders that it was combined from.

    A stock folder does not record its model. It gets the name of its plans, unless it is the model's own folder.
    """
    if result.run.command == "stock":
        folder = result.input_folders[-1].resolve()
        if is_validation_folder(folder) and (folder.parents[1] / "plans.json").is_file():
            return [folder.parents[1].name]
        plans_name = (result.dataset.plans or {}).get("plans_name")
        return [f"a model of {plans_name}" if plans_name else "an unrecorded model"]
    members = result.run.members
    names = [Path(member.name).name if member.fold is None else member.name.split("/")[0] for member in members]
    return list(dict.fromkeys(names))
