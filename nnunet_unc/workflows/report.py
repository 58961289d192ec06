"""Score runs against reference masks, and write the page, its figures and its tables."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.evaluation import examples
from nnunet_unc.evaluation.case_score import score_case
from nnunet_unc.evaluation.cohort_score import CaseScore, CohortScore
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.files import StrPath, as_list
from nnunet_unc.parallel import Progress, default_workers, executor, no_progress, run_all, run_cases, shared
from nnunet_unc.report.document import Section, report_files
from nnunet_unc.results.output_folder import OutputFolder
from nnunet_unc.results.provenance import Provenance

logger = logging.getLogger(__name__)
_EXAMPLE_LABELS = 5
MAX_BINS = 100


def write_report(
    runs: StrPath | Sequence[StrPath],
    reference: StrPath,
    output: StrPath,
    *,
    cases: StrPath | None = None,
    mask: StrPath | None = None,
    bins: int = 10,
    binning: Literal["width", "count"] = "width",
    images: StrPath | None = None,
    note: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Report on result folders or stock probability folders, and return the path of report.html.

    All runs are scored on the same cases, and compared with the first. A case that cannot be scored in every run is
    named on the page and left out of all; the report is written for the others, and `CasesFailedError` is raised.

    Args:
        cases: a table with the columns `case` and `patient`, and any that form subgroups.
        mask: a folder of masks, such as brains, whose non-zero voxels are one more region.
        bins, binning: so many bins of equal width, or of equal count.
        images: the images for the example rows; by default, the folder that the runs were predicted from.
        note: a line for the top of the page.
        scheduler: the address of a Dask scheduler, whose workers score the cases.
    """
    if not 2 <= bins <= MAX_BINS or binning not in ("width", "count"):
        raise UserError(f"Use 2 to {MAX_BINS} bins of equal 'width' or 'count', not {bins} of equal {binning!r}.")
    study = Study.open(as_list(runs), shared(reference, scheduler))
    inputs = [folder for run in study.runs.values() for folder in run.input_folders]
    folder = OutputFolder(output, "report", [*inputs, reference, cases, mask, images])
    cohort = Cohort.read(Path(cases) if cases else None, study.cases)
    masks = study.first.dataset.masks(shared(mask, scheduler)) if mask else None
    image_files, workers = examples.image_files(study, images), default_workers(workers)
    failures: dict[str, str] = {}
    with executor(workers, scheduler) as pool:
        score = partial(score_case, study, masks, bins, binning == "count")
        scored = run_cases(score, list(study.cases), failures, pool, progress)
    if not scored:
        first = study.cases[0]
        raise UserError(f"None of the {len(study.cases)} case(s) could be scored. {first}: {failures[first]}")

    def summarise(label: str, chosen: Mapping[str, Mapping[str, Sequence[CaseScore]]]) -> list[CohortScore]:
        per_run = [{case: scores[label][run] for case, scores in chosen.items()} for run in range(len(study.runs))]
        equal_count = bins if binning == "count" else None
        return [
            CohortScore(run, label, c, cohort.patients, equal_count) for run, c in zip(study.runs, per_run, strict=True)
        ]

    sections, columns = [], cohort.subgroups()
    for number, label in enumerate(study.labels):
        scores = summarise(label, scored)
        subgroups = {
            (column, value): summarise(label, {case: scored[case] for case in scored if values[case] == value})
            for column, values in columns.items()
            for value in sorted({values[case] for case in scored})
        }
        shown = examples.example_cases(scores[0]) if number < _EXAMPLE_LABELS else []
        rows = run_all(partial(examples.example_row, study, label, image_files), shown, workers)
        sections.append(Section(label, scores, subgroups, rows))
    notices = [*([note] if note else []), *_notices(study, list(scored), failures)]
    described = {name: run.run.model_dump() for name, run in study.runs.items()}
    with folder:
        folder.publish(report_files(sections, described, cohort, notices, bins, binning))
    if failures:
        logger.warning("%s leaves out the failed cases.", Path(output, "report.html"))
        raise CasesFailedError(failures)
    return Path(output, "report.html")


def _notices(study: Study, scored: Sequence[str], failures: Mapping[str, str]) -> list[str]:
    notices = []
    for name, run in study.runs.items():
        records = {case: run.record(case) for case in scored}
        if calibration := run.run.settings.calibration:
            if seen := sum(calibration.was_fitted_on(case, record.inputs.files) for case, record in records.items()):
                notices.append(
                    f"{name}: its calibration was fitted on {seen} of these cases (or on cases of the same name), so "
                    "these scores are too good. Report on other patients."
                )
            notices += [f"{name}: {caveat}" for caveat in run.run.caveats]
        if seen := sum(record.provenance == Provenance.TRAINED_ON for record in records.values()):
            notices.append(
                f"{name}: {seen} case(s) have the name of a training case of its members. If they are the same scans, "
                "these scores are too good; predict them with --out-of-fold."
            )
    if failures:
        notices.append(f"Left out, since they could not be scored: {', '.join(sorted(failures))}.")
    if unpredicted := set(study.references) - {*scored, *failures}:
        notices.append(f"{len(unpredicted)} reference mask(s) have no prediction and are not counted.")
    return notices
