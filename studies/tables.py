"""The studies' last step: print their tables from the CSV files that `score.py` left in reports/."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from paired import print_table, with_interval


@dataclass(frozen=True)
class Column:
    """A metric of `report`, and how to print it. Paired differences use the union of two runs' regions."""

    title: str
    metric: str
    region: str = "all"
    digits: int = 3
    scale: float = 1


DICE = Column("Dice", "dice")
LOG_LOSS = Column("log loss", "nll", "candidates")
CALIBRATION = [
    DICE,
    Column("ECE, all voxels", "ece", digits=2, scale=100),
    Column("ECE", "ece", "candidates", digits=1, scale=100),
    Column("MCE", "mce", "candidates", digits=1, scale=100),
    LOG_LOSS,
]
ERRORS = [
    Column("lesions by LSU", "retention_lesion_lsu"),
    Column("by size", "retention_lesion_voxels"),
    Column("LSU minus size", "retention_lesion_lsu_minus_size"),
    Column("mean probability minus size", "retention_lesion_mean_probability_minus_size"),
    Column("pairwise Dice minus size", "retention_case_pairwise_dice_minus_size"),
]
RATERS = [
    Column("members' Dice", "pairwise_dice", digits=2),
    Column("raters' Dice", "rater_dice", digits=2),
    Column("model minus rater", "model_minus_rater_dice"),
    Column("GED", "ged"),
    Column("NCC", "ncc", digits=2),
    Column("of the outline", "ncc_outline", digits=2),
    Column("NCC minus that", "ncc_minus_outline", digits=2),
]
BOUNDS = [
    Column("ECE of a perfect model", "ece_perfect", "candidates", digits=1, scale=100),
    Column("its MCE", "mce_perfect", "candidates", digits=1, scale=100),
    Column("volume held", "volume_coverage", digits=0, scale=100),
    Column("width", "volume_interval_width", digits=1),
    Column("count held", "lesion_count_coverage", digits=0, scale=100),
    Column("generous mask held", "generous_recall", digits=0, scale=100),
    Column("its size", "generous_size", digits=1),
]
TABLES = {
    "nodules/stock": [CALIBRATION, BOUNDS, ERRORS, RATERS],
    "nodules/sampling": [CALIBRATION, ERRORS],
    "nodules/methods": [[DICE, Column("lesion F1", "lesion_f1"), *CALIBRATION[2:]], ERRORS, RATERS],
    "hippocampus/sampling": [CALIBRATION, ERRORS[-1:]],
    "ms/calibration": [CALIBRATION, ERRORS[:3]],
    "ms/sampling": [CALIBRATION],
}


def print_metrics(path: Path, columns: Sequence[Column]) -> None:
    """Print these columns of a report's metrics.csv or comparison.csv, as one table for each label."""
    metrics = pd.read_csv(path)
    metrics["region"] = metrics["region"].str.removesuffix("_union")
    if "baseline" in metrics:
        metrics["run"] += " minus " + metrics["baseline"]
    for label, of_label in metrics.groupby("label"):
        rows: dict[str, dict[str, str]] = {run: {} for run in of_label["run"]}
        for column in columns:
            chosen = of_label[(of_label["metric"] == column.metric) & (of_label["region"] == column.region)]
            for run, values in chosen.set_index("run")[["value", "low", "high"]].iterrows():
                rows[run][column.title] = with_interval(*(values * column.scale), column.digits)
        print_table(f"{path.parent.name}, {label}", rows)


def print_explanation(folder: Path) -> None:
    """Print the test R² of each set of features that `explain` fitted, and the trends that it tested."""
    scores = pd.read_csv(folder / "scores.csv").query("split == 'test'").set_index("feature_set")
    cells = {name: with_interval(row.r2, row.low, row.high, 2) for name, row in scores.iterrows()}
    both = scores.loc["size_and_features"]
    cells["gain"] = with_interval(both.gain, both.gain_low, both.gain_high, 2)
    print_table(folder.name, {f"{both.rows} lesions of {both.patients} patients": cells})
    trends = {
        row.feature: {"slope": with_interval(row.coefficient, row.low, row.high, 3), "p, Holm": f"{row.p_holm:.4f}"}
        for row in pd.read_csv(folder / "significance.csv").itertuples()
    }
    print_table("trend", trends)


def print_triage(reports: Path) -> None:
    """Print how many of the nodules' test scans got each verdict, and how many of those have a Dice below 0.5."""
    dice = pd.read_csv(reports / "nodules/stock/cases.csv").query("run == 'stock_held_out'")[["case", "dice"]]
    scans = pd.read_csv(reports / "nodules/triage/triage.csv").merge(dice, on="case")
    groups = {"all": scans, **dict(list(scans.groupby("verdict")))}
    rows = {name: {"scans": f"{len(of)}", "bad": f"{(of['dice'] < 0.5).mean():.0%}"} for name, of in groups.items()}
    print_table("triage", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the working folder of the other steps")
    reports = parser.parse_args().work / "reports"
    for name, tables in TABLES.items():
        print(f"## {name}\n")
        if not (reports / name).is_dir():
            print("This report has not been made.\n")
            continue
        for columns in tables:
            print_metrics(reports / name / "metrics.csv", columns)
            print_metrics(reports / name / "comparison.csv", columns)
    for folder in sorted(reports.glob("nodules/explain_*")):
        print_explanation(folder)
    if (reports / "nodules/triage").is_dir():
        print_triage(reports)


if __name__ == "__main__":
    main()
