"""Rank the references by how likely they are to be wrong, judged by predictions that did not see them."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from nnunet_unc.auditing.comparison import Comparison
from nnunet_unc.auditing.evidence import Evidence, gather_evidence
from nnunet_unc.auditing.table import Row, caveats, rank, rows_to_show, to_table
from nnunet_unc.errors import UserError, name_some
from nnunet_unc.evaluation.study import Study
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.files import StrPath, as_list
from nnunet_unc.io.page_folder import PageFolder
from nnunet_unc.report.audit import Content, audit_files, draw_case
from nnunet_unc.report.review.case import MAX_VOXELS
from nnunet_unc.report.review.page import PICTURES
from nnunet_unc.results.identity import scan_code
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.records import CaseRecord, Provenance
from nnunet_unc.results.result import Result
from nnunet_unc.runtime.parallel import Progress, no_progress
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
MAX_SHOWN_CASES = 100
MAX_SHOWN_VOXELS = 2**30
"""The most voxels of images that the page holds by default. Each takes one or two bytes."""


def audit(
    result: StrPath | Sequence[StrPath],
    reference: StrPath,
    output: StrPath,
    *,
    images: StrPath | None = None,
    cases: StrPath | None = None,
    held_out: bool = False,
    top: int | None = None,
    note: str | None = None,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Rank the references by suspicion, name the likely error, and write audit.html and audit.csv.

    No label is changed. Predictions of cases that the members were trained on are refused. A case that cannot be read
    is left out and named on the page; the files are written, and `CasesFailedError` is raised.

    Args:
        result: a model's folder or its fold_N/validation folders, or any other folder of out-of-fold or held-out
            predictions. Probabilities are used if it has them.
        reference: the folder of the labels to audit, such as labelsTr.
        output: the folder for the page and the table. It holds a copy of the images that the page shows.
        images: the folder of the images; by default where they were when they were predicted.
        cases: a table with the columns `case` and `patient`. Without it each case is a patient.
        held_out: states that no member was trained on these cases, where that cannot be checked.
        top: the number of cases that the page shows; by default 100, or fewer if the images are large.
        note: a line for the top of the page.
        workers: the number of cases that are read at once; by default one for each core, up to 8.
        progress: is called with the number of steps that are done, and the total.

    Returns:
        The rows of audit.csv, the most suspect first.
    """
    if top is not None and top < 1:
        raise UserError(f"The page must show at least 1 case, not {top}. Raise --top.")
    study = Study.open(as_list(result), Path(reference))
    predictions = _only_run(study, Path(reference))
    patients = Cohort.read(Path(cases) if cases else None, study.cases).patients
    scans = ResultImages.find(predictions, images)
    if images is not None and scans.files.keys().isdisjoint(study.cases):
        raise UserError(
            f"{images} has no image like {study.cases[0]}_0000{predictions.dataset.ending}. Check --images."
        )
    folder = PageFolder(output, "audit", [*predictions.input_folders, reference, scans.folder, cases])

    with CaseRunner(workers, None, progress) as runner:
        records = runner.run_here(predictions.record, study.cases)
        _require_unseen(predictions, records, held_out=held_out)
        evidence = runner.run(partial(_gather, study), records)
        runner.require_any(evidence, "audited")
        rows = rank(evidence, patients)
        notices = caveats(rows)
        if unpredicted := sorted(study.references.keys() - set(study.cases)):
            notices.append(_not_audited(unpredicted, "they have no prediction"))
        with folder, folder.staging() as stage:
            (stage / PICTURES).mkdir()
            chosen = _choose(rows_to_show(rows), predictions, top)
            drawn = runner.run_all(partial(_draw, study, scans, stage / PICTURES), chosen.values())
            shown = dict(zip(chosen, drawn, strict=True))
            lines = [note, *notices] if note else [*notices]
            if runner.failures:
                lines.append(_not_audited(sorted(runner.failures), "they failed"))
            files = audit_files(rows, shown, title=Path(reference).absolute().name, notices=lines)
            folder.replace_page(files, {case: scan_code(records[case]) for case in evidence}, runner.failures, stage)

    for notice in notices:
        logger.warning("%s", notice)
    if problems := [content["problem"] for content in shown.values() if content["problem"]]:
        logger.warning("%d case(s) are shown without their image. %s", len(problems), problems[0])
    logger.info("%d of %d case(s) are suspect.", len({row.case for row in rows if row.is_suspect}), len(evidence))
    runner.raise_failures()
    return to_table(rows)


def _only_run(study: Study, reference: Path) -> Result:
    if len(study.runs) > 1:
        raise UserError(
            f"{' and '.join(study.runs)} are different runs. Give one folder, or the validation folders of one model."
        )
    if reference.resolve() in [folder.resolve() for folder in study.first.input_folders]:
        raise UserError(f"{reference} is given as both the predictions and the references. Check -i and --reference.")
    return study.first


def _require_unseen(predictions: Result, records: Mapping[str, CaseRecord], *, held_out: bool) -> None:
    """A model that was trained on a label has learned its errors, and would clear it."""
    if seen := [case for case, record in records.items() if record.provenance == Provenance.TRAINED_ON]:
        raise UserError(
            f"The members of {predictions.folder} were trained on {name_some(seen)}, so they repeat the errors of "
            "those labels. Give the folder of a model with the folds 0 to 4, or predict with --out-of-fold."
        )
    unknown = [case for case, record in records.items() if record.provenance == Provenance.UNKNOWN]
    if unknown and not held_out:
        raise UserError(
            f"Whether the members of {predictions.folder} were trained on {name_some(unknown)} cannot be checked, and "
            "a model repeats the errors of its training labels. Give the model's folder, or predict with "
            "--out-of-fold. If you know that they were not, pass --held-out."
        )


def _gather(study: Study, case: str) -> dict[str, Evidence]:
    return gather_evidence(Comparison.read(study.first, case, study.references[case]))


def _choose(by_case: Mapping[str, list[Row]], predictions: Result, top: int | None) -> dict[str, list[Row]]:
    """Keep the first cases: `top` of them, or as many as the page's default size allows."""
    chosen: dict[str, list[Row]] = {}
    total = 0
    for case in list(by_case)[: top or MAX_SHOWN_CASES]:
        voxels = math.prod(predictions.grid(case).shape)
        if voxels > MAX_VOXELS:
            logger.warning("%s has more than %s voxels, which is too much for the page.", case, f"{MAX_VOXELS:,}")
            continue
        total += voxels * len(predictions.dataset.channels)
        if top is None and chosen and total > MAX_SHOWN_VOXELS:
            break
        chosen[case] = by_case[case]
    return chosen


def _draw(study: Study, images: ResultImages, pictures: Path, rows: Sequence[Row]) -> Content:
    case = rows[0].case
    return draw_case(images, pictures, Comparison.read(study.first, case, study.references[case]), rows)


def _not_audited(cases: Sequence[str], cause: str) -> str:
    """A reference that is absent from the ranking must not pass for correct."""
    return f"{len(cases)} reference(s) were not audited, since {cause}: {name_some(cases)}."
