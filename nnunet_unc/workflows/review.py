"""Build the page on which a reader checks the lesions that are likeliest to be wrong."""

from functools import partial
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.page_folder import PageFolder
from nnunet_unc.report.review.case import prepare_case
from nnunet_unc.report.review.page import PAGE, PICTURES, review_files
from nnunet_unc.results.identity import scan_codes, scan_of
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.opening import open_result
from nnunet_unc.runtime.parallel import Progress, no_progress, shared
from nnunet_unc.runtime.runner import CaseRunner
from nnunet_unc.triaging.table import read_verdicts


def write_review(
    result: StrPath,
    images: StrPath,
    output: StrPath,
    *,
    channel: int = 0,
    triage: StrPath | None = None,
    note: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Write review.html and its pictures, and return the path of the page.

    A case that cannot be shown is named on the page; the others are written, and `CasesFailedError` is raised. An
    earlier page in `output` stays until the new one is complete, and for as long as a case that it shows fails. The
    folder holds a copy of all the images.

    Args:
        result: a result folder, or an output folder of stock nnU-Net with probabilities.
        images: the folder of the images that were predicted.
        output: the folder for the page.
        channel: the image channel that is shown first.
        triage: the folder that `triage` wrote for this result. The page then opens on the cases that need review.
        note: a line for the top of the page.
        workers: the number of cases that are drawn at once; by default one for each core, up to 8.
        scheduler: the address of a Dask scheduler, whose workers then draw the cases.
        progress: is called with the number of cases that are done, and the total.
    """
    opened = open_result(result)
    scans = ResultImages.find(opened, images)
    if not opened.probability_labels:
        opened.require_probabilities()
    if not any(channel in scans.files.get(case, {}) for case in opened.cases):
        example = f"{opened.cases[0]}_{channel:04d}{opened.dataset.ending}"
        raise UserError(f"{images} has no image like {example}. Check --images and --channel.")
    folder = PageFolder(shared(output, scheduler), "review", [*opened.input_folders, images, triage])
    verdicts = read_verdicts(Path(triage), opened) if triage else {}
    with CaseRunner(workers, scheduler, progress) as runner, folder, folder.staging() as stage:
        (stage / PICTURES).mkdir()
        cases = runner.run(partial(prepare_case, scans, channel, stage / PICTURES), opened.cases)
        runner.require_any(cases, "shown")
        shown = {name: scan_of(content["check"]) for name, content in cases.items()}
        folder.keep_if_more_complete(PAGE, shown | scan_codes([opened], runner.failures), runner.failures)
        page = review_files(
            opened, cases, verdicts=verdicts, channel=channel, note=note, left_out=list(runner.failures)
        )
        folder.replace_page(page, shown, runner.failures, stage)
    runner.raise_failures()
    return folder.path / PAGE
