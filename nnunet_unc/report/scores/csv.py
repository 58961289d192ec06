"""The report's CSV files. They lay out an `Evaluation`, and compute nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.evaluate import Evaluation
from nnunet_unc.io.tables import to_csv
from nnunet_unc.metrics.intervals import Estimate

Row = dict[str, Any]
_LESION_COUNTS = ("lesions", "reference_lesions")


def _interval(estimate: Estimate, value_column: str = "value") -> Row:
    return {value_column: estimate.value, "low": estimate.low, "high": estimate.high}


def _metrics(metrics: Mapping[tuple[str, str], Estimate]) -> Iterator[Row]:
    for (region, metric), estimate in metrics.items():
        yield {"region": region, "metric": metric, **_interval(estimate)}


def _parts(column: str, parts: Mapping[Any, Mapping[str, Estimate]]) -> Iterator[Row]:
    for part, estimates in parts.items():
        for metric, estimate in estimates.items():
            yield {column: part, "metric": metric, **_interval(estimate)}


def _bins(score: CohortScore) -> Iterator[Row]:
    for region, calibration in score.calibration.items():
        counts = calibration.histogram.counts
        predicted = calibration.histogram.predicted
        for index, share in enumerate(calibration.shares):
            row = {"region": region, "bin": index + 1, "voxels": counts[index], "mean_probability": predicted[index]}
            yield row | _interval(share, "reference_share")


def _sizes(score: CohortScore) -> Iterator[Row]:
    for (low, high), estimates in score.sizes.items():
        row = {"size_from": low, "size_below": high, "unit": score.unit}
        row |= {name: estimates[name].value for name in _LESION_COUNTS}
        for metric, estimate in estimates.items():
            if metric not in _LESION_COUNTS:
                yield row | {"metric": metric} | _interval(estimate)


def _froc(score: CohortScore) -> Iterator[Row]:
    if score.froc:
        for rate, sensitivity in score.froc.sensitivities.items():
            row = {"ranked_by": score.froc.ranked_by, "false_lesions_per_scan": rate}
            yield row | _interval(sensitivity, "sensitivity")


def _tables(evaluation: Evaluation) -> Iterator[tuple[str, Row, pd.DataFrame]]:
    """Yield each part of each table: the table's name, the cells that start all its rows, and the rows."""
    for label in evaluation.labels:
        for score in label.scores:
            start = {"run": score.run, "label": label.label}
            yield "metrics", start, pd.DataFrame(_metrics(score.metrics))
            yield "reliability", start, pd.DataFrame(_bins(score))
            yield "cases", start, score.case_table.reset_index()
            yield "lesion_sizes", start, pd.DataFrame(_sizes(score))
            yield "froc", start, pd.DataFrame(_froc(score))
            yield "members", start, pd.DataFrame(_parts("members", score.members))
            yield "folds", start, pd.DataFrame(_parts("fold", score.folds))
            lesions = score.lesion_table()
            yield "lesions", {"run": score.run, "case": lesions.pop("case"), "label": label.label}, lesions
        for comparison in label.comparisons:
            start = {"run": comparison.run, "label": label.label, "baseline": comparison.baseline}
            yield "comparison", start, pd.DataFrame(_metrics(comparison.metrics))
        for (column, value), scores in label.subgroups.items():
            for score in scores:
                start = {"run": score.run, "label": label.label, "column": column, "subgroup": value}
                yield "subgroups", start, pd.DataFrame(_metrics(score.metrics))


def report_tables(evaluation: Evaluation) -> dict[str, bytes]:
    """Return the CSV files by name. A table that no run has anything for is left out, except lesions.csv."""
    tables: dict[str, list[pd.DataFrame]] = {}
    for name, start, rows in _tables(evaluation):
        if len(rows.columns):
            tables.setdefault(name, []).append(rows.assign(**start)[[*start, *rows.columns]])
    return {f"{name}.csv": to_csv(pd.concat(parts, ignore_index=True)) for name, parts in tables.items()}
