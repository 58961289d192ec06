"""The report's page and figures as files."""

from collections.abc import Mapping, Sequence
from functools import partial

from nnunet_unc.evaluation.evaluate import Evaluation
from nnunet_unc.evaluation.examples import ExampleRow
from nnunet_unc.metrics.intervals import MAX_GROUPS, MIN_PATIENTS
from nnunet_unc.report import figures
from nnunet_unc.report.examples import example_rows
from nnunet_unc.report.pages import render_page

_FEW_VOXELS = 100
"""A share of so few voxels is uncertain by about 0.1, even if they were independent."""


def page_files(
    evaluation: Evaluation, examples: Mapping[str, Sequence[ExampleRow]], note: str | None
) -> dict[str, bytes]:
    """Return report.html and its figures by file name. `examples` holds the example rows of some labels."""
    files: dict[str, bytes] = {}
    for section in evaluation.labels:
        drawings = {
            "bland_altman": partial(figures.bland_altman, section.scores),
            "retention": partial(figures.retention_curves, section.scores),
        }
        if calibrated := [score for score in section.scores if score.calibration]:
            drawings["calibration"] = partial(figures.calibration_curves, calibrated, evaluation.options.binning)
        if any(score.members for score in section.scores):
            drawings["members"] = partial(figures.ensemble_size, section.scores)
        if examples.get(section.label):
            drawings["examples"] = partial(example_rows, examples[section.label])
        files |= figures.figure_files(drawings, section.label)
    files["report.html"] = render_page(
        "report.html",
        sections=evaluation.labels,
        picture=partial(figures.picture, files),
        runs={name: run.run.model_dump() for name, run in evaluation.study.runs.items()},
        note=note,
        notices=evaluation.notices,
        cases=len(evaluation.cases),
        patients=evaluation.n_patients,
        patients_named=evaluation.cohort.named,
        bins=evaluation.options.bins,
        binning=evaluation.options.binning,
        measure_names=figures.MEASURE_NAMES,
        few_voxels=_FEW_VOXELS,
        min_patients=MIN_PATIENTS,
        max_groups=MAX_GROUPS,
    )
    return files
