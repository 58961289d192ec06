"""The report's CSV files."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from nnunet_unc.calibration.scores import REGIONS, CohortScore
from nnunet_unc.evaluation.summaries import Estimate
from nnunet_unc.io.tables import to_csv

Row = dict[str, Any]


def _metrics(score: CohortScore) -> Iterator[Row]:
    def row(region: str, metric: str, value: Estimate | float) -> Row:
        return {"region": region, "metric": metric, **asdict(value if isinstance(value, Estimate) else Estimate(value))}

    for region in REGIONS:
        yield row(region, "ece", score.ece(region))
        yield row(region, "mce", score.pooled(region).mce)
        yield row(region, "ace", score.pooled(region).ace)
    yield row("candidates", "reference_outside", score.reference_outside_candidates)
    for name, distribution in (("dice", score.dice), (f"avd_{score.volume_unit}", score.avd)):
        yield row("all", name, distribution.mean)
        for statistic in ("sd", "median", "q1", "q3", "cases"):
            yield row("all", f"{name}_{statistic}", getattr(distribution, statistic))


def _bins(score: CohortScore) -> Iterator[Row]:
    for region in REGIONS:
        pooled = score.pooled(region)
        for number, count in enumerate(pooled.counts):
            yield {
                "region": region,
                "bin_low": number / len(pooled.counts),
                "bin_high": (number + 1) / len(pooled.counts),
                "voxels": count,
                "mean_probability": pooled.predicted[number],
                "reference_share": pooled.observed[number],
            }


def _cases(score: CohortScore) -> Iterator[Row]:
    for name, case in score.cases.items():
        overlap = case.overlap
        yield {
            "case": name,
            "dice": overlap.dice,
            "volume_ml": overlap.predicted * overlap.voxel_ml,
            "reference_ml": overlap.reference * overlap.voxel_ml,
            "avd_ml": overlap.avd_ml,
            "voxels": overlap.predicted,
            "reference_voxels": overlap.reference,
            **{
                metric if region == "all" else f"{metric}_{region}": getattr(histogram, metric)
                for region, histogram in case.regions.items()
                for metric in ("ece", "mce", "ace")
            },
        }


def report_tables(scores: Sequence[CohortScore]) -> dict[str, bytes]:
    tables = {}
    for name, rows_of in (("metrics.csv", _metrics), ("reliability.csv", _bins), ("cases.csv", _cases)):
        rows = [{"run": score.run, "label": score.label, **row} for score in scores for row in rows_of(score)]
        tables[name] = to_csv(pd.DataFrame(rows))
    return tables
