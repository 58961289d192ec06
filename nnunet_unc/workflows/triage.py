"""Say which new scans can be used without looking, with no reference and at a stated risk."""

import logging
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from nnunet_unc.calibration.file import Calibration
from nnunet_unc.errors import UserError
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.files import StrPath, as_typed, without_parents
from nnunet_unc.io.page_folder import PageFolder
from nnunet_unc.report.triage import Slice, thumbnail, triage_files
from nnunet_unc.results.identity import scan_code
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.opening import open_result
from nnunet_unc.runtime.parallel import (
    Progress,
    no_progress,
)
from nnunet_unc.runtime.runner import CaseRunner
from nnunet_unc.triaging.cases import current_record
from nnunet_unc.triaging.rules import triage_scans
from nnunet_unc.triaging.selection import Limit
from nnunet_unc.triaging.table import ACCEPT, REVIEW, UNUSABLE, with_check_codes

logger = logging.getLogger(__name__)
MAX_THUMBNAILS = 500


def triage(
    result: StrPath,
    output: StrPath,
    *,
    calibration: StrPath | None = None,
    images: StrPath | None = None,
    cases: StrPath | None = None,
    min_dice: float = 0.7,
    risk: float = 0.1,
    level: float = 0.9,
    note: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Give each scan the verdict accept, review or unusable, and write triage.html and triage.csv.

    With the probability `level`, at most the share `risk` of the accepted scans has a label with a Dice below
    `min_dice`. A scan's verdict depends on that scan and the calibration alone. Without a calibration the scans are
    ranked and their images checked, and nothing is accepted. A case that cannot be read is unusable; the files are
    written, and `CasesFailedError` is raised.

    Args:
        result: a result folder, or an output folder of stock nnU-Net.
        output: the folder for the page and the table.
        calibration: a file that `calibrate` wrote; by default the one that `result` was made with.
        images: the folder of the images; by default where they were when they were predicted.
        cases: a table with the columns `case` and `patient`, for the notice that the scans as a whole are unlike
            the calibration's. Without it each case is a patient.
        note: a line for the top of the page.
        workers: the number of cases that are read at once; by default one for each core, up to 8.
        scheduler: the address of a Dask scheduler, whose workers then read the cases.
        progress: is called with the number of cases that are read, and the total.

    Returns:
        The rows of triage.csv, the most doubtful first.
    """
    limit = Limit(min_dice, risk, level)
    opened = open_result(result)
    fitted = Calibration.read(calibration) if calibration else opened.run.settings.calibration
    if fitted:
        fitted.require_labels(opened.dataset.labels)
    cohort = Cohort.read(Path(cases) if cases else None, opened.cases)
    scans = ResultImages.find(opened, images)
    folder = PageFolder(output, "triage", [*opened.input_folders, calibration, scans.folder, cases])

    with CaseRunner(workers, scheduler, progress) as runner:
        records = runner.run(partial(current_record, scans), opened.cases)
        runner.require_any(records, "read")
        inputs = [*opened.input_folders, scans.folder] if scans.folder else opened.input_folders
        causes = {name: without_parents(cause, inputs) for name, cause in runner.failures.items()}
        outcome = triage_scans(opened, records, causes, cohort, fitted, limit)
        outcome = replace(outcome, table=with_check_codes(outcome.table, opened))
        shown = [name for name in outcome.scan_verdicts if name in records][:MAX_THUMBNAILS]
        drawn = zip(shown, runner.run_all(partial(_draw, scans), shown), strict=True)

    review = [
        "nnunet-unc",
        "review",
        "-i",
        as_typed(opened.folder),
        "--images",
        as_typed(scans.folder or Path("IMAGES")),
    ]
    review += ["--triage", as_typed(folder.path), "-o", "review"]
    files = triage_files(
        outcome,
        {name: picture for name, picture in drawn if picture},
        title=opened.folder.name,
        dataset=opened.dataset.name,
        note=note,
        review_command=shlex.join(map(str, review)) if opened.probability_labels else None,
        has_other_labels=len(opened.labels) < len(opened.dataset.labels.names),
    )
    with folder:  # an earlier "accept" must not stay for a case that fails now, so its page is only set aside
        folder.replace_page(files, {name: scan_code(record) for name, record in records.items()}, runner.failures)
    for obstacle in outcome.obstacles:
        logger.warning("%s %s", obstacle.reason, obstacle.remedy)
    for notice in outcome.notices:
        logger.warning("%s", notice)
    verdicts = list(outcome.scan_verdicts.values())
    logger.info("%d scan(s) accepted, %d to review, %d unusable.", *map(verdicts.count, (ACCEPT, REVIEW, UNUSABLE)))
    if ACCEPT in verdicts and fitted and fitted.out_of_fold:
        logger.info("That rests on the cross-validation of the training cases, and on no held-out patient.")
    runner.raise_failures()
    return outcome.table


def _draw(images: ResultImages, name: str) -> bytes | None:
    """A picture that cannot be drawn changes no verdict."""
    try:
        return thumbnail(Slice.read(images, name))
    except UserError as error:
        logger.warning("%s has no picture: %s", name, error)
        return None
