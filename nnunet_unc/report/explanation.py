"""The page, the figures and the tables of `explain`, as files."""

import datetime
from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.figure import Figure

from nnunet_unc.interpret import answers
from nnunet_unc.interpret.analysis import Analysis, Explanation
from nnunet_unc.interpret.glossary import describe, describe_target, short_name
from nnunet_unc.interpret.location import structures
from nnunet_unc.interpret.regression import scores, trends
from nnunet_unc.io.tables import to_csv
from nnunet_unc.metrics.intervals import MIN_PATIENTS
from nnunet_unc.report import explanation_figures as figures
from nnunet_unc.report.figures import figure_files, picture
from nnunet_unc.report.pages import render_page

PAGE = "report.html"
_BARS = 15


def explanation_files(explanation: Explanation) -> dict[str, bytes]:
    """Return the content of every file of the explanation folder, by name."""
    files = {f"{name}.csv": to_csv(table) for name, table in explanation.tables().items()}
    sections: dict[str, list[Analysis]] = {}
    for analysis in explanation.analyses:
        if analysis.regression or analysis.has_structures:
            sections.setdefault(analysis.label, []).append(analysis)
    for label, analyses in sections.items():
        files |= figure_files(_drawings(analyses, explanation.config.scale), label)
    files[PAGE] = render_page(
        "explanation.html",
        explanation=explanation,
        sections=sections,
        date=datetime.date.today().isoformat(),
        picture=partial(picture, files),
        describe=describe,
        describe_target=describe_target,
        short_name=short_name,
        structure_name=structures.structure_name,
        limits={
            "interval": MIN_PATIENTS,
            "per_patient": scores.MIN_ROWS_PER_PATIENT,
            "near_copy": trends.NEAR_COPY,
            "significant": answers.SIGNIFICANT,
            "ranked_lesions": structures.MIN_LESIONS_TO_RANK,
        },
    )
    return files


def _drawings(analyses: Sequence[Analysis], scale: str) -> dict[str, Callable[[], Figure]]:
    """Choose the figures that one label's runs have something to show in."""
    target = " or ".join(dict.fromkeys(analysis.target_name for analysis in analyses))  # one member has no LSU
    drawings: dict[str, Callable[[], Figure]] = {}
    if fitted := [analysis for analysis in analyses if analysis.regression]:
        drawings["size"] = partial(figures.target_by_size, fitted, scale)
    regressions = {analysis.run: analysis.regression for analysis in analyses if analysis.regression}
    coefficients = {analysis.run: analysis.leading_coefficients(_BARS) for analysis in analyses}
    for name, draw, tables in (
        ("trends", figures.trend_bars, {run: fit.trends for run, fit in regressions.items()}),
        ("coefficients", figures.coefficient_bars, coefficients),
        ("structures", figures.structure_means, {analysis.run: analysis.ranked_structures for analysis in analyses}),
    ):
        if filled := {run: table for run, table in tables.items() if len(table)}:
            drawings[name] = partial(draw, filled, target)
    for number, analysis in enumerate(analyses, 1):
        if analysis.galleries:
            drawings[f"gallery{number}"] = partial(figures.gallery, analysis.galleries, analysis.target_name)
    return drawings
