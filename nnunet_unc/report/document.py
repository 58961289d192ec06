"""The report as files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nnunet_unc.evaluation.cohort_score import CohortScore
from nnunet_unc.evaluation.examples import ExampleRow
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.metrics.intervals import MAX_GROUPS, MIN_PATIENTS
from nnunet_unc.report import figures
from nnunet_unc.report.examples import example_rows
from nnunet_unc.report.pages import render_page
from nnunet_unc.report.tables import report_tables

_FEW_VOXELS = 100
"""A share of so few voxels is uncertain by about 0.1, even if they were independent."""


@dataclass(frozen=True)
class Section:
    """One label. Each list of scores has one for each run."""

    label: str
    scores: Sequence[CohortScore]
    subgroups: Mapping[tuple[str, str], Sequence[CohortScore]]
    examples: Sequence[ExampleRow]


def report_files(
    sections: Sequence[Section],
    runs: Mapping[str, Mapping[str, Any]],
    cohort: Cohort,
    notices: Sequence[str],
    bins: int,
    binning: str,
) -> dict[str, bytes]:
    """`runs` holds each run's run.json."""
    files = report_tables(
        [score for section in sections for score in section.scores],
        [(key, score) for section in sections for key, scores in section.subgroups.items() for score in scores],
    )
    for section in sections:
        drawings = {
            "calibration": partial(figures.calibration_curves, section.scores),
            "bland_altman": partial(figures.bland_altman, section.scores),
            "retention": partial(figures.retention_curves, section.scores),
        }
        if any(score.parts("members") for score in section.scores):
            drawings["members"] = partial(figures.ensemble_size, section.scores)
        if section.examples:
            drawings["examples"] = partial(example_rows, section.examples)
        files |= figures.figure_files(drawings, section.label)
    cases = sections[0].scores[0].cases
    files["report.html"] = render_page(
        "report.html",
        sections=sections,
        picture=partial(figures.picture, files),
        runs=runs,
        notices=notices,
        cases=len(cases),
        patients=len({cohort.patients[case] for case in cases}),
        patients_named=cohort.named,
        bins=bins,
        binning=binning,
        measure_names=figures.MEASURE_NAMES,
        few_voxels=_FEW_VOXELS,
        min_patients=MIN_PATIENTS,
        max_groups=MAX_GROUPS,
    )
    return files
