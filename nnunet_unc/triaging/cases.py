"""`triage`'s one pass over a case. It reads no image or map where the case's record says enough."""

import math

from nnunet_unc.results.case import describe_mask
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.records import CaseRecord, StoredTable, TableName


def current_record(images: ResultImages, name: str) -> CaseRecord:
    """Return the record of a case as it is now: with any edit of its mask, and with a check of its image.

    Its tables have only the rows of cases.csv, with the column `volume_voxels` too, and the lesions' `votes`.

    Args:
        images: the result that holds the case, and its images.
    """
    result = images.result
    record = result.record(name)
    images.check_not_replaced(name, record)
    scan = images.scan_record(name, record)
    has_all_signals = all(signals.of_mean_logits for signals in record.signals.values())
    if record.mask and has_all_signals and result.has_written_mask(name, record):
        tables = {label: _as_tables(record.case_row(label), record.votes(label)) for label in result.labels}
        return record.model_copy(update={"scan": scan, "tables": tables})

    case = result.case(name)
    tables = {}
    signals = {} if case.mask_changed else dict(record.signals)
    for label in result.labels:
        assessment = case.assessment(label)
        row = assessment.case | {"volume_voxels": int(assessment.lesions.components.sizes.sum())}
        tables[label] = _as_tables(row, record.votes(label))
        if case.has("probability", label):
            signals[label] = case.signals(label, assessment)
    mask = describe_mask(case.label_map.values, case.grid)
    return record.model_copy(
        update={"scan": scan, "tables": tables, "signals": signals, "mask": mask, "edited": case.edited}
    )


def _as_tables(row: dict[str, float], votes: list[float]) -> dict[TableName, StoredTable]:
    columns = {name: [None if math.isnan(value) else value] for name, value in row.items()}
    return {"cases": columns, "lesions": {"votes": [*votes]}}
