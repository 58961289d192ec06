"""What readers have said about a case as a whole, as its record keeps it and cases.csv shows it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Mark = Literal["checked", "unusable", ""]


class CaseReview(BaseModel):
    """The outcome of all reviews of one case.

    Attributes:
        mark: whether a reader marked the case as checked or as unusable. It is empty if she only decided on findings.
        missed: the number of points at which a reader saw a lesion that the mask lacks.
        conflicts: the findings on which readers disagreed, in words. They stay as the model had them.
        notes: the readers' notes on the case, on its findings and on those points.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    mark: Mark = ""
    missed: int = 0
    conflicts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def review_columns(review: CaseReview | None) -> dict[str, str | int]:
    """Return the columns of cases.csv that describe a case's review. `review` is None if nobody reviewed the case."""
    shown = review or CaseReview()
    return {
        "reviewed": "false" if review is None else "true",
        "review_mark": shown.mark,
        "review_missed": shown.missed,
        "review_conflicts": "; ".join(shown.conflicts),
        "review_notes": "; ".join(shown.notes),
    }
