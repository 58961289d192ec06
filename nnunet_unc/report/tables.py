"""The report's CSV files."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from nnunet_unc.evaluation.cohort_score import CohortScore
from nnunet_unc.io.tables import to_csv
from nnunet_unc.metrics.intervals import Estimate

Row = dict[str, Any]


def _interval(estimate: Estimate) -> Row:
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high}


def _estimates(score: CohortScore, table: str) -> Iterator[tuple[Any, str, Estimate]]:
    return ((part, metric, estimate) for (name, part, metric), estimate in score.estimates.items() if name == table)


def _metrics(score: CohortScore) -> Iterator[Row]:
    for region, metric, estimate in _estimates(score, "metrics"):
        yield {"region": region, "metric": metric, **_interval(estimate)}
    plain = {
        f"{name}_{key}": value
        for name in ("dice", f"avd_{score.unit}")
        for key, value in score.distribution(name).items()
    }
    plain |= zip((f"agreement_{end}_{score.unit}" for end in ("low", "high")), score.agreement_limits(), strict=True)
    plain |= zip(("lesions", "reference_lesions"), score.lesion_counts(), strict=True)
    for metric, value in plain.items():
        yield {"region": "all", "metric": metric, "value": value, "low": math.nan, "high": math.nan}


def _bins(score: CohortScore) -> Iterator[Row]:
    for (region, number), _, share in _estimates(score, "bins"):
        histogram = score.histogram(region)
        counted = {"voxels": histogram.counts[number], "mean_probability": histogram.predicted[number]}
        yield {
            "region": region,
            "bin": number + 1,
            **counted,
            "reference_share": share.value,
            "low": share.low,
            "high": share.high,
        }


def _sizes(score: CohortScore) -> Iterator[Row]:
    for (low, high), metric, estimate in _estimates(score, "sizes"):
        counts = dict(zip(("lesions", "reference_lesions"), score.lesion_counts(low, high), strict=True))
        yield {
            "size_from": low,
            "size_below": high,
            "unit": score.unit,
            **counts,
            "metric": metric,
            **_interval(estimate),
        }


def _members(score: CohortScore) -> Iterator[Row]:
    return ({"members": count, "metric": metric, **_interval(e)} for count, metric, e in _estimates(score, "members"))


def _cases(score: CohortScore) -> Iterator[Row]:
    for name, case in score.cases.items():
        by_region = {
            metric if region == "all" else f"{metric}_{region}": value
            for region, metrics in case.calibration.items()
            for metric, value in metrics.items()
        }
        yield {"case": name, **case.scores, **by_region}


def _lesions(score: CohortScore) -> pd.DataFrame:
    tables = {(score.run, name, score.label): case.lesions for name, case in score.cases.items()}
    return pd.concat(tables, names=["run", "case", "label", None]).droplevel(-1).reset_index()


def _differences(score: CohortScore, baseline: CohortScore) -> Iterator[Row]:
    for region, metric, estimate in _estimates(score, "metrics") if score is not baseline else ():
        if ("metrics", region, metric) in baseline.estimates:
            difference = _interval(estimate - baseline(metric, region))
            yield {"baseline": baseline.run, "region": region, "metric": metric, **difference}


def report_tables(
    scores: Sequence[CohortScore], subgroups: Sequence[tuple[tuple[str, str], CohortScore]]
) -> dict[str, bytes]:
    """Tables that would have no rows are left out."""
    baselines = {score.label: score for score in reversed(scores)}
    makers: dict[str, Callable[[CohortScore], Iterator[Row]]] = {
        "metrics": _metrics,
        "reliability": _bins,
        "cases": _cases,
        "lesion_sizes": _sizes,
        "members": _members,
        "comparison": lambda score: _differences(score, baselines[score.label]),
    }
    rows = {
        name: [{"run": s.run, "label": s.label, **row} for s in scores for row in make(s)]
        for name, make in makers.items()
    }
    rows["subgroups"] = [
        {"run": score.run, "label": score.label, "column": column, "subgroup": value, **row}
        for (column, value), score in subgroups
        for row in _metrics(score)
    ]
    tables = {name: pd.DataFrame(content) for name, content in rows.items() if content}
    tables["lesions"] = pd.concat([_lesions(score) for score in scores], ignore_index=True)
    return {f"{name}.csv": to_csv(table) for name, table in tables.items()}
