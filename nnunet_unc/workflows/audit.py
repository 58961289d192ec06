"""Rank the references by how likely they are to be wrong, judged by predictions that did not see them."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from nnunet_unc.io.images.grid import Grid, Reorientation, alignment
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.splits import find_splits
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

    No label is changed. Predictions of cases that the members were trained on are refused, and so are results that
    were reviewed or calibrated. A case that cannot be read, or whose predicted mask was edited, is left out and
    named on the page; the files are written, and `CasesFailedError` is raised.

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
    _require_unchanged(predictions)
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
        audited = runner.run(partial(_audit_case, study), records)
        runner.require_any(audited, "audited")
        rows = rank({case: each.evidence for case, each in audited.items()}, patients)
        chosen, too_large = _choose(rows_to_show(rows), predictions, top)
        notices = [*_about_references(study, audited), *_about_predictions(predictions, records), *caveats(rows)]
        if too_large:
            notices.append(
                f"{len(too_large)} case(s) have more than {MAX_VOXELS:,} voxels, so only audit.csv lists them: "
                f"{name_some(too_large)}."
            )
        with folder, folder.staging() as stage:
            (stage / PICTURES).mkdir()
            drawn = runner.run_all(partial(_draw, study, scans, stage / PICTURES), chosen.values())
            shown = dict(zip(chosen, drawn, strict=True))
            lines = [note, *notices] if note else [*notices]
            if study.unreferenced:  # `Study` has logged it
                lines.append(
                    f"{len(study.unreferenced)} predicted case(s) have no reference: {name_some(study.unreferenced)}."
                )
            if runner.failures:
                lines.append(_not_audited(sorted(runner.failures), "they failed"))
            files = audit_files(rows, shown, title=Path(reference).absolute().name, notices=lines)
            folder.replace_page(files, {case: scan_code(records[case]) for case in audited}, runner.failures, stage)

    for notice in notices:
        logger.warning("%s", notice)
    if problems := [content["problem"] for content in shown.values() if content["problem"]]:
        logger.warning("%d case(s) are shown without their image. %s", len(problems), problems[0])
    logger.info("%d of %d case(s) are suspect.", len({row.case for row in rows if row.is_suspect}), len(audited))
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


def _require_unchanged(predictions: Result) -> None:
    """A reader or a calibration may have seen the references, and a lesion that was dropped cannot be found missing."""
    settings = predictions.run.settings
    if settings.reviewed or settings.calibration:
        change = "a reader's decisions" if settings.reviewed else "a calibration"
        raise UserError(
            f"{predictions.folder} was made with {change}, so its masks are not the model's own and may hide the "
            f"errors of the labels. Give the model's folder, or a result without {change}."
        )


def _require_unseen(predictions: Result, records: Mapping[str, CaseRecord], *, held_out: bool) -> None:
    """A model that was trained on a label has learned its errors, and would clear it."""
    if seen := [case for case, record in records.items() if record.provenance == Provenance.TRAINED_ON]:
        raise UserError(
            f"The members of {predictions.folder} were trained on {name_some(seen)}, so they repeat the errors of "
            "those labels. Give the folder of a model with the folds 0 to 4, or predict with --out-of-fold."
        )
    out_of_fold = {case for case, record in records.items() if record.provenance == Provenance.OUT_OF_FOLD}
    splits = find_splits(predictions.dataset, predictions.folder) if out_of_fold else None
    if seen := sorted({case for split in splits or () for case in split.training & split.validation & out_of_fold}):
        raise UserError(
            f"In the splits_final.json of {predictions.folder}, a fold was both trained and validated on "
            f"{name_some(seen)}, so it repeats the errors of those labels. Train with splits that do not overlap."
        )
    unknown = [case for case, record in records.items() if record.provenance == Provenance.UNKNOWN]
    if unknown and not held_out:
        raise UserError(
            f"Whether the members of {predictions.folder} were trained on {name_some(unknown)} cannot be checked, and "
            "a model repeats the errors of its training labels. Give the model's folder, or predict with "
            "--out-of-fold. If you know that they were not, pass --held-out."
        )


@dataclass(frozen=True)
class _AuditedCase:
    """The evidence by label, and whether nnU-Net would read the reference in another axis order than the image."""

    evidence: dict[str, Evidence]
    is_misread: bool


def _audit_case(study: Study, case: str) -> _AuditedCase:
    path = study.references[case]
    comparison = Comparison.read(study.first, case, path)
    return _AuditedCase(gather_evidence(comparison), _is_misread(study.first.dataset, case, path, comparison.grid))


def _is_misread(dataset: Dataset, case: str, reference: Path, grid: Grid) -> bool:
    """We align a reference by its header. nnU-Net trains on its voxels as they are stored, unless it reorients."""
    if dataset.reader.name.endswith("WithReorient") or reference.name != case + dataset.ending:
        return False
    return alignment(dataset.reader.format.grid(reference), grid) != Reorientation(grid.shape)


def _about_references(study: Study, audited: Mapping[str, _AuditedCase]) -> Iterator[str]:
    """Name the references that the ranking does not clear, however low they are in it."""
    if unpredicted := sorted(study.references.keys() - set(study.cases)):
        yield _not_audited(unpredicted, "they have no prediction")
    if misread := [case for case, each in audited.items() if each.is_misread]:
        yield (
            f"{len(misread)} reference(s) are stored in another axis order than their images: {name_some(misread)}. "
            f"They were aligned by their headers here, but nnU-Net's {study.first.dataset.reader.name} does not do "
            "that in training. Save them in the order of their images."
        )


def _about_predictions(predictions: Result, records: Mapping[str, CaseRecord]) -> Iterator[str]:
    """Say what the ranking takes on trust, and what these predictions cannot show."""
    if unknown := [case for case, record in records.items() if record.provenance == Provenance.UNKNOWN]:
        yield f"That no member was trained on {len(unknown)} of these cases was stated with --held-out, not checked."
    if others := [label for label in predictions.dataset.labels.names if label not in predictions.labels]:
        yield f"The result was made with --labels, so these were not audited: {name_some(others)}."
    if predictions.run.settings.masked:
        yield (
            "The result was made with --mask. Outside that mask a drawn lesion may seem spurious, and a missing one "
            "is not found. The mask must not have been made from the references."
        )
    if (smallest := predictions.run.settings.min_lesion_voxels) > 1:
        yield (
            f"The result has no lesions of fewer than {smallest} voxels, so a drawn one of that size may seem "
            "spurious, and a missing one is not found."
        )


def _choose(
    by_case: Mapping[str, list[Row]], predictions: Result, top: int | None
) -> tuple[dict[str, list[Row]], list[str]]:
    """Keep the first cases: `top` of them, or as many as the page's default size allows.

    Returns:
        Their rows by case, and the cases among the first that are too large to show.
    """
    chosen: dict[str, list[Row]] = {}
    too_large = []
    total = 0
    for case in list(by_case)[: top or MAX_SHOWN_CASES]:
        voxels = math.prod(predictions.grid(case).shape)
        if voxels > MAX_VOXELS:
            too_large.append(case)
            continue
        total += voxels * len(predictions.dataset.channels)
        if top is None and chosen and total > MAX_SHOWN_VOXELS:
            break
        chosen[case] = by_case[case]
    return chosen, too_large


def _draw(study: Study, images: ResultImages, pictures: Path, rows: Sequence[Row]) -> Content:
    case = rows[0].case
    return draw_case(images, pictures, Comparison.read(study.first, case, study.references[case]), rows)


def _not_audited(cases: Sequence[str], cause: str) -> str:
    """A reference that is absent from the ranking must not pass for correct."""
    return f"{len(cases)} reference(s) were not audited, since {cause}: {name_some(cases)}."
