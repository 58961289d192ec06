"""The top of a page with several labels: one table of them all, and a tally of each run's verdicts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.case_voxels import CANDIDATES
from nnunet_unc.evaluation.cohort_score import CohortScore
from nnunet_unc.evaluation.evaluate import LabelEvaluation
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.measures import MEASURES
from nnunet_unc.report import answers
from nnunet_unc.report.answers import Answer
from nnunet_unc.report.formats import counted
from nnunet_unc.report.page_tables import Cell, Heading, Row, Table, fitted_tables, measure_heading, score_cell
from nnunet_unc.results.result import Result

_MEASURES = ("dice", "nsd", "ece")


def overview_tables(labels: Sequence[LabelEvaluation], runs: Mapping[str, Result]) -> list[Table]:
    """Tabulate the main numbers and verdicts, with a row for each run of each label, in the order of `labels`."""
    columns = [measure_heading(MEASURES[name]) for name in _MEASURES]
    columns += [Heading(title) for title in ("Probabilities", "Does uncertainty beat size?", "Against the first run")]
    rows: list[Row] = []
    for label in labels:
        for score in label.scores:
            cases = counted(score("dice_cases").value, "case")
            numbers = [score_cell(score, "dice"), score_cell(score, "nsd"), score_cell(score, "ece", CANDIDATES)]
            words = _verdict_cells(label, score, runs[score.run])
            rows.append((Heading(label.label, f"{score.run}; {cases}" if len(runs) > 1 else cases), numbers + words))
    return fitted_tables("Label", columns, rows)


def _verdict_cells(label: LabelEvaluation, score: CohortScore, result: Result) -> list[Cell | None]:
    calibration = guide = against_first = None
    if score.calibration:
        calibration = answers.about_calibration(score, result.run)
    if verdicts.judge_guide(score, Scale.LESION):
        guide = answers.about_guide(score, Scale.LESION)
    for comparison in label.comparisons:
        if (comparison.run, comparison.baseline) == (score.run, label.scores[0].run):
            against_first = answers.about_comparison(comparison)
    given = (calibration, guide, against_first)
    return [Cell("", mark=answer.verdict, tone=answer.tone) if answer else None for answer in given]


def calibration_tally(scores: Sequence[CohortScore], result: Result) -> Answer:
    """Count one run's verdicts on calibration over its labels, and quote the label that is furthest off."""
    by_label = {score.label: answers.about_calibration(score, result.run) for score in scores}
    counts = Counter(answer.verdict for answer in by_label.values())
    tally = "; ".join(f"{verdict.lower()} for {counted(count, 'label')}" for verdict, count in counts.most_common())
    judged = {score.label: verdict for score in scores if (verdict := verdicts.judge_calibration(score))}
    errors = {label: verdict.ece for label, verdict in judged.items() if verdict.is_miscalibrated}
    quoted = max(errors, key=errors.__getitem__, default=scores[0].label)
    answer = by_label[quoted]
    return replace(answer, verdict=tally.capitalize(), text=f"Take {quoted}. {answer.text}")
