"""The answer that the page opens with: a regression in sentences that claim no more than its intervals allow."""

import math
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from nnunet_unc.interpret.glossary import describe, short_name
from nnunet_unc.interpret.regression.fit import SIZE, SIZE_AND_FEATURES, Regression
from nnunet_unc.interpret.regression.sample import IOU
from nnunet_unc.metrics.intervals import MIN_PATIENTS

NEGLIGIBLE = 0.05
"""A share of the variance below this is called next to nothing."""
_MAX_WIDTH_TO_QUOTE = 0.3
"""Of a wider interval only the ends are given, since its middle would be taken for the answer."""
SIGNIFICANT = 0.05
Verdict = Literal["adds", "adds_nothing", "cannot_tell"]


@dataclass(frozen=True)
class Answer:
    """What a regression says.

    Attributes:
        verdict: whether the visible features explain the target beyond size.
        headline: that verdict in one sentence.
        evidence: the sentences behind it: size, then what the features add, and which of them lead.
        next_steps: what the user can do now.
        tested_trends: the rows of significance.csv, with the column `confirmed`.
    """

    verdict: Verdict
    headline: str
    evidence: list[str]
    next_steps: list[str]
    tested_trends: pd.DataFrame


def answer(regression: Regression, target: str, scale: str) -> Answer:
    """Put a regression into words. `target` is a name such as "LSU", and `scale` is "lesion" or "case"."""
    scores = regression.scores[regression.scores["split"] == _leading_split(regression.scores)].set_index("feature_set")
    size = scores.loc[SIZE]
    both = scores.loc[SIZE_AND_FEATURES]
    size_matters = size["low"] > 0 if size["patients"] >= MIN_PATIENTS else size["r2"] >= 2 * NEGLIGIBLE
    verdict = _verdict(both)
    tested = _tested_trends(regression)
    confirmed = _confirmed_trends(tested)

    direction = ""
    if size_matters and abs(regression.size_correlation) >= 0.2:
        small = "Smaller lesions" if scale == "lesion" else "Cases with a smaller lesion load"
        direction = f"{small} have a {'higher' if regression.size_correlation < 0 else 'lower'} {target}. "
    patients = f"{size['patients']} test patients" if size["split"] == "test" else f"{size['patients']} patients"
    evidence = [
        f"{direction}In {size['rows']:,} {scale}s of {patients}, size alone explains "
        f"{_share(size['r2'], size['low'], size['high'])} of how {target} varies.",
    ]
    if size["r2"] < 0:  # a gain over a baseline that is worse than none would overstate what the features do
        together = _share(both["r2"], both["low"], both["high"])
        evidence.append(f"Size and the other features that can be seen in the scan together explain {together}.")
    else:
        evidence.append(_gain_sentence(both))
    if confirmed:
        trends = ", and ".join(_trend(*pair) for pair in confirmed[:2])
        evidence.append(f"At the same size, {target} is {trends}. That held in patients who had no part in finding it.")
    elif len(regression.trends) and verdict != "adds_nothing" and min(both["gain"], both["r2"]) >= NEGLIGIBLE:
        lead = _trend(*regression.trends.iloc[0][["feature", "coefficient"]])
        evidence.append(f"The best lead, which is not confirmed: at the same size, {target} is {lead}.")
    return Answer(
        verdict,
        _headline(verdict, target, size_matters=size_matters, has_interval=size["patients"] >= MIN_PATIENTS),
        evidence,
        _next_steps(verdict, scale, size_matters=size_matters, has_lead=bool(confirmed)),
        tested,
    )


def _leading_split(scores: pd.DataFrame) -> str:
    """The test patients lead if they are enough for an interval, or more than the training patients."""
    patients = scores[scores["feature_set"] == SIZE].set_index("split")["patients"]
    return "test" if patients.get("test", 0) >= min(MIN_PATIENTS, patients["cv"] + 1) else "cv"


def _verdict(scores: pd.Series) -> Verdict:
    if scores["gain_low"] > 0 and scores["r2"] > 0:
        return "adds"
    if scores["gain_high"] < NEGLIGIBLE or (scores["gain"] == 0 and scores["patients"] >= MIN_PATIENTS):
        return "adds_nothing"
    return "cannot_tell"


def _headline(verdict: Verdict, target: str, *, size_matters: bool, has_interval: bool) -> str:
    if not has_interval:
        start = f"Size seems to matter for {target}, but there" if size_matters else "There"
        return f"{start} are too few patients to tell what {'else does' if size_matters else f'explains {target}'}."
    if size_matters:
        return {
            "adds": f"Size explains part of {target}, and other features that can be seen in the scan add to that.",
            "adds_nothing": f"Size explains part of {target}, and the other features add next to nothing.",
            "cannot_tell": f"Size explains part of {target}. Whether the other features add to it cannot be told.",
        }[verdict]
    return {
        "adds": f"Features that can be seen in the scan explain part of {target}, beyond what size does.",
        "adds_nothing": f"Size is not shown to explain {target}, and the other features add next to nothing.",
        "cannot_tell": f"Neither size nor the other features are shown to explain {target} in these patients.",
    }[verdict]


def _share(value: float, low: float, high: float) -> str:
    """Word an R^2 with its interval, which is NaN if there is none. A negative R^2 explains nothing."""
    if math.isnan(low):
        return "next to nothing" if value < NEGLIGIBLE else f"very roughly {value:.0%}"
    if high < NEGLIGIBLE:
        return "next to nothing"
    if low <= 0:
        return f"anything from nothing to {high:.0%}"
    if high - low > _MAX_WIDTH_TO_QUOTE:
        return f"between {low:.0%} and {high:.0%}"
    return f"{value:.0%} (95% interval {low:.0%} to {high:.0%})"


def _gain_sentence(scores: pd.Series) -> str:
    start = "The other features that can be seen in the scan"
    gain, low, high = (100 * scores[column] for column in ("gain", "gain_low", "gain_high"))
    if gain == 0:
        return f"{start} add nothing to that: none improved the prediction for other patients."
    if math.isnan(low):
        if scores["patients"] < MIN_PATIENTS:
            reason = f"an interval takes {MIN_PATIENTS} patients"
        else:
            reason = "too few of the patients bear on it for an interval"
        return f"{start} change that by {gain:+.0f} percentage points, which may be chance: {reason}."
    if low <= 0:
        return f"{start} change that by anything from {low:+.0f} to {high:+.0f} percentage points."
    if high - low > 100 * _MAX_WIDTH_TO_QUOTE:
        return f"{start} add between {low:.0f} and {high:.0f} percentage points to that."
    return f"{start} add {gain:.0f} percentage points to that (95% interval {low:.0f} to {high:.0f})."


def _tested_trends(regression: Regression) -> pd.DataFrame:
    table = regression.significance.table
    return table.assign(confirmed=table["p_holm"] < SIGNIFICANT)


def _confirmed_trends(tested: pd.DataFrame) -> list[tuple[str, float]]:
    """List each family's strongest visible feature that passed its test, with its coefficient, from the strongest."""
    passed = tested[tested["confirmed"] & (tested["feature"] != IOU)]
    strongest: dict[str, tuple[str, float]] = {}
    for row in passed.sort_values("coefficient", key=abs, ascending=False).itertuples():
        strongest.setdefault(describe(row.feature).family, (row.feature, row.coefficient))
    return list(strongest.values())


def _trend(feature: str, coefficient: float) -> str:
    return f"{'higher' if coefficient > 0 else 'lower'} where {describe(feature).meaning} ({short_name(feature)})"


def _next_steps(verdict: Verdict, scale: str, *, size_matters: bool, has_lead: bool) -> list[str]:
    steps = []
    if verdict == "adds" or has_lead:
        steps.append(
            "Look at the leading features below. If the uncertain kind is rare or inconsistently marked in your "
            "training data, more or better examples of it are worth trying."
        )
    if verdict == "cannot_tell":
        steps.append(
            "For a firmer answer, add patients. `nnunet-unc predict --out-of-fold` gives fair results for the model's "
            "own training cases, and `explain` needs no reference."
        )
    if size_matters and scale == "lesion":
        steps.append(
            "Before you sort lesions by their uncertainty, run `nnunet-unc report` with references: it says whether "
            "uncertainty finds false lesions better than size does."
        )
    return steps
