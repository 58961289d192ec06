"""Build the review page: cases and lesions, most doubtful first."""

from pathlib import Path
from typing import Any

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.io.files import StrPath
from nnunet_unc.parallel import Progress, default_workers, executor, no_progress, run_cases, shared
from nnunet_unc.report.review import review_entry, review_page
from nnunet_unc.results.opening import open_result
from nnunet_unc.results.output_folder import OutputFolder, checksums_of
from nnunet_unc.results.verdicts import read_verdicts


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
    earlier page in `output` stays until the new one is complete.

    Args:
        result: a result folder, or an output folder of stock nnU-Net with probabilities.
        images: the folder of the images that were predicted.
        output: the folder for the page.
        channel: the image channel that is shown.
        triage: the folder that `triage` wrote for this result. The page then opens on the cases that need review.
        note: a line for the top of the page.
        workers: the number of cases that are drawn at once; by default one for each core, up to 8.
        scheduler: the address of a Dask scheduler, whose workers then draw the cases.
        progress: is called with the number of cases that are done, and the total.
    """
    run = open_result(result)
    cases, ending = run.cases, run.dataset.ending
    files, _ = run.dataset.images(shared(images, scheduler))
    if not run.probability_labels:
        run.require_probabilities()
    if not any(channel in files.get(case, {}) for case in cases):
        raise UserError(f"{images} has no image like {cases[0]}_{channel:04d}{ending}. Check --images and --channel.")
    folder = OutputFolder(shared(output, scheduler), "review", [*run.input_folders, images, triage])
    verdicts = read_verdicts(Path(triage), cases, run.probability_labels) if triage else {}
    numbers = {case: number for number, case in enumerate(cases)}
    failures: dict[str, str] = {}
    with executor(default_workers(workers), scheduler) as pool, folder, folder.staging() as stage:
        (pictures := stage / "pictures").mkdir()

        def draw(name: str) -> list[dict[str, Any]]:
            if channel not in files.get(name, {}):
                raise UserError(f"{images} has no image {name}_{channel:04d}{ending}. Add it.")
            case = run.case(name)
            image = run.dataset.reader.format.read_grey(files[name][channel], case.grid)
            labels = enumerate(run.probability_labels)
            return [review_entry(case, image, label, f"{numbers[name]}-{index}", pictures) for index, label in labels]

        entries = [entry for drawn in run_cases(draw, cases, failures, pool, progress).values() for entry in drawn]
        if not entries:
            raise UserError(f"None of the {len(cases)} case(s) can be shown. {cases[0]}: {failures[cases[0]]}")
        (stage / "review.html").write_bytes(review_page(Path(result).resolve().name, entries, verdicts, note, failures))
        folder.commit("page", stage, checksums_of(stage))
    if failures:
        raise CasesFailedError(failures)
    return folder.path / "review.html"
