"""The table at the top of a page with several labels or runs, and the tally of a run's verdicts over its labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.evaluate import LabelEvaluation
from nnunet_unc.evaluation.voxels import CANDIDATES
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.report.figures import short_names
from nnunet_unc.report.formats import counted
from nnunet_unc.report.scores import answers
from nnunet_unc.report.scores.answers import Answer, Tone
from nnunet_unc.report.scores.page_tables import Cell, Heading, Row, Table, fitted_tables, measure_heading, score_cell
from nnunet_unc.results.result import Result

_MEASURES = ("dice", "nsd", "ece")


def overview_tables(labels: Sequence[LabelEvaluation], runs: Mapping[str, Result]) -> list[Table]:
    """Tabulate the main numbers and verdicts, with a row for each run of each label, in the order of `labels`."""
    columns = [measure_heading(MEASURES[name]) for name in _MEASURES]
    columns += [Heading(title) for title in ("Probabilities", "Does uncertainty beat size?", "Against the first run")]
    names = short_names(runs)
    rows: list[Row] = []
    for label in labels:
        for score in label.scores:
            cases = counted(score("dice_cases").value, "case")
            numbers = [score_cell(score, "dice"), score_cell(score, "nsd"), score_cell(score, "ece", CANDIDATES)]
            words = _verdict_cells(label, score, runs[score.run])
            rows.append(
                (Heading(label.label, f"{names[score.run]}; {cases}" if len(runs) > 1 else cases), numbers + words)
            )
    return fitted_tables("Label", columns, rows)


def _verdict_cells(label: LabelEvaluation, score: CohortScore, result: Result) -> list[Cell | None]:
    calibration = ranking = against_first = None
    if score.calibration:
        calibration = answers.about_calibration(score, result.run)
    if verdicts.judge_ranking(score, Scale.LESION):
        ranking = answers.about_ranking(score, result.run, Scale.LESION)
    for comparison in label.comparisons:
        if (comparison.run, comparison.baseline) == (score.run, label.scores[0].run):
            against_first = answers.about_comparison(comparison, comparison.baseline)
    return [_verdict_cell(answer) for answer in (calibration, ranking, against_first)]


def _verdict_cell(answer: Answer | None) -> Cell | None:
    return Cell("", mark=answer.verdict, tone=answer.tone) if answer else None


def runs_side_by_side(by_run: Mapping[str, Sequence[Answer]]) -> list[Table]:
    """Tabulate the verdicts on one label, with a row for each question and a column for each run."""
    by_question = [{answer.question: answer for answer in of_run} for of_run in by_run.values()]
    fullest_first = sorted(by_question, key=len, reverse=True)
    questions = dict.fromkeys(question for of_run in fullest_first for question in of_run)
    rows = [(Heading(asked), [_verdict_cell(of_run.get(asked)) for of_run in by_question]) for asked in questions]
    return fitted_tables("At a glance", [Heading(name) for name in short_names(by_run).values()], rows)


def calibration_tally(scores: Sequence[CohortScore], result: Result) -> Answer:
    """Count one run's verdicts on calibration over its labels, and quote the label that is furthest off.

    It is bad if any label is, and good only if all are.
    """
    by_label = {score.label: answers.about_calibration(score, result.run) for score in scores}
    counts = Counter(answer.verdict for answer in by_label.values())
    tally = "; ".join(f"{verdict.lower()} for {counted(count, 'label')}" for verdict, count in counts.most_common())
    worst = verdicts.worst_calibrated(scores)
    answer = by_label[scores[0].label if worst is None else worst]
    text = answer.text if worst is None else f"Take the label {worst}. {answer.text}"
    tones = {each.tone for each in by_label.values()}
    tone: Tone = "bad" if "bad" in tones else "good" if tones == {"good"} else ""
    return replace(answer, verdict=tally.capitalize(), text=text, tone=tone)
