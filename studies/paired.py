"""Scores with 95% intervals over patients, which subtract as paired differences, and tables of them."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from nnunet_unc.metrics.intervals import Estimate, Jackknife


def estimate(scans: pd.DataFrame, score: Callable[..., float], *columns: str) -> Estimate:
    """Compute `score` of these columns on all scans, and again with each group of the column `patient` left out."""
    arrays = [scans[column].to_numpy() for column in columns]
    samples = Jackknife(scans["patient"].tolist()).kept
    values = np.array([score(*(array[kept] for array in arrays)) for kept in samples])
    return Estimate(values[0], values[1:])


def with_interval(value: float, low: float, high: float, digits: int) -> str:
    """Format a value with its interval, if it has one."""
    if np.isnan(low):
        return f"{value:.{digits}f}"
    return f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def show(score: Estimate, digits: int = 2) -> str:
    """Format an estimate with its interval."""
    return with_interval(score.value, score.low, score.high, digits)


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    """Print a Markdown table, given each row's cells by their column."""
    table = pd.DataFrame.from_dict(rows, orient="index").fillna("")
    lines = [[title, *table.columns], ["---"] * (table.shape[1] + 1), *table.itertuples()]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
