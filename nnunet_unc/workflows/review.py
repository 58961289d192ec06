"""Build the page on which a reader checks the lesions that are likeliest to be wrong."""

from pathlib import Path

from nnunet_unc.errors import CasesFailedError, UserError, all_failed
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.output_folder import OutputFolder, checksums_of
from nnunet_unc.report.review.case import ReviewCase, prepare_case
from nnunet_unc.report.review.page import PAGE, PICTURES, review_files
from nnunet_unc.results.opening import open_result
from nnunet_unc.runtime.parallel import Progress, default_workers, executor, no_progress, run_cases, shared, workers_for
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
    earlier page in `output` stays until the new one is complete. The folder holds a copy of all the images.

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
    run = open_result(result)
    cases = run.cases
    ending = run.dataset.ending
    files, _ = run.dataset.images(shared(images, scheduler))
    if not run.probability_labels:
        run.require_probabilities()
    if not any(channel in files.get(case, {}) for case in cases):
        raise UserError(f"{images} has no image like {cases[0]}_{channel:04d}{ending}. Check --images and --channel.")
    folder = OutputFolder(shared(output, scheduler), "review", [*run.input_folders, images, triage])
    verdicts = read_verdicts(Path(triage), cases, run.probability_labels) if triage else {}
    failures: dict[str, str] = {}
    local = workers_for(cases, default_workers(workers))
    with executor(local, scheduler) as pool, folder, folder.staging() as stage:
        (stage / PICTURES).mkdir()

        def prepare(name: str) -> ReviewCase:
            if channel not in files.get(name, {}):
                raise UserError(f"{images} has no image {name}_{channel:04d}{ending}. Add it.")
            return prepare_case(run, name, files[name], stage / PICTURES)

        prepared = list(run_cases(prepare, cases, failures, pool, progress).values())
        if not prepared:
            raise all_failed(failures, "shown")
        page = review_files(run, prepared, verdicts=verdicts, channel=channel, note=note, left_out=list(failures))
        for name, content in page.items():
            (stage / name).write_bytes(content)
        folder.commit("page", stage, checksums_of(stage))
    if failures:
        raise CasesFailedError(failures)
    return folder.path / PAGE
