"""Score runs against reference masks, and write the page, its figures and its tables."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.evaluate import evaluate
from nnunet_unc.evaluation.study import DEFAULT_TOLERANCE_MM, ReferenceFiles, ScoringOptions, Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.files import StrPath, as_list
from nnunet_unc.io.page_folder import PageFolder
from nnunet_unc.report.scores import examples
from nnunet_unc.report.scores.csv import report_tables
from nnunet_unc.report.scores.page import page_files
from nnunet_unc.results.identity import scan_codes
from nnunet_unc.runtime.parallel import Progress, no_progress, run_all, shared
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
_DETAILED_LABELS = 4
"""So many labels get their own tables and figures, unless the user chooses. Each takes seconds to draw."""


def write_report(
    runs: StrPath | Sequence[StrPath],
    reference: StrPath,
    output: StrPath,
    *,
    cases: StrPath | None = None,
    mask: StrPath | None = None,
    raters: Sequence[StrPath] = (),
    bins: int = 10,
    binning: Literal["width", "count"] = "width",
    nsd_tolerance: float = DEFAULT_TOLERANCE_MM,
    images: StrPath | None = None,
    detail: Sequence[str] = (),
    note: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Report on the calibration and the accuracy of runs, and return the path of report.html.

    Each run is scored on its cases that have a reference, and compared with earlier runs on the cases that both have.
    A case that cannot be scored is named on the page; the report is written, and then `CasesFailedError` is raised.
    An earlier report in `output` that has such a case stays in its place.

    Args:
        runs: result folders, output folders of stock nnU-Net with or without probabilities, or a model's folder, whose
            fold_N/validation folders are one run.
        reference: the folder of the reference masks.
        output: the folder for the page, its figures and its tables.
        cases: a table with the columns `case` and `patient`, and any that form subgroups.
        mask: a folder of masks, such as brains, whose non-zero voxels are one more region.
        raters: a folder of masks for each of several raters.
        bins: the number of probability bins.
        binning: whether they have equal width, or equal count.
        nsd_tolerance: the distance in mm within which NSD counts two surfaces as agreeing.
        images: the images for the example rows; by default, the folder that the runs were predicted from.
        detail: the labels that get their own tables and figures; by default the four with the lowest Dice.
        note: a line for the top of the page.
        workers: the number of cases that are scored at once; by default one for each core, up to 8.
        scheduler: the address of a Dask scheduler, whose workers score the cases.
        progress: is called with the number of cases that are done, and the total.
    """
    options = ScoringOptions(bins, binning, nsd_tolerance)
    study = Study.open(as_list(runs), shared(reference, scheduler))
    if unknown := [label for label in detail if label not in study.labels]:
        raise UserError(f"The runs have no label {unknown[0]!r}. Choose --detail from: {', '.join(study.labels)}.")
    rater_folders = [shared(folder, scheduler) for folder in as_list(raters)]
    run_folders = [folder for run in study.runs.values() for folder in run.input_folders]
    folder = PageFolder(output, "report", [*run_folders, *rater_folders, reference, cases, mask, images])
    cases_table = Path(cases) if cases else None
    cohort = Cohort.read(cases_table, study.cases)
    files = ReferenceFiles.find(study, shared(mask, scheduler) if mask else None, rater_folders)
    run_images = examples.find_images(study, images)

    with CaseRunner(workers, scheduler, progress) as runner:
        evaluation = evaluate(files, cohort, options, runner)
    shown = {case: scan for case, scan in evaluation.cases.items() if case not in evaluation.failures}
    failed_scans = scan_codes(list(study.runs.values()), evaluation.failures)
    folder.keep_if_more_complete("report.html", shown | failed_scans, evaluation.failures)
    for notice in evaluation.notices:
        if notice.serious:
            logger.warning("%s", notice.text)
    example_rows = {}
    chosen = [label for label in evaluation.labels if label.label in detail]
    for label in chosen or verdicts.worst_first(evaluation.labels)[:_DETAILED_LABELS]:
        read_row = partial(examples.example_row, study, label.scores, run_images)
        example_rows[label.label] = run_all(read_row, examples.example_cases(label.scores), runner.count)
    page = page_files(evaluation, example_rows, reference=Path(reference), cases=cases_table, note=note)
    with folder:
        folder.replace_page(report_tables(evaluation) | page, shown, evaluation.failures)
    if evaluation.failures:
        logger.warning("%s leaves out the failed cases.", Path(output, "report.html"))
        raise CasesFailedError(evaluation.failures)
    return Path(output, "report.html")
