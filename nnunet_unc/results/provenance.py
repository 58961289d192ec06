"""How a case relates to the training data of the members that predicted it."""

from collections.abc import Iterable
from enum import StrEnum


class Provenance(StrEnum):
    """Whether the members that predicted a case had seen it. Cases are recognised by their names.

    Attributes:
        HELD_OUT: no member was trained on the case.
        UNKNOWN: for some member that could not be checked.
        OUT_OF_FOLD: the case is a training case, predicted only by the folds that did not see it. That is fair, but
            those members are not the ensemble that predicts new cases.
        TRAINED_ON: some member was trained on the case, so its scores are too good.
    """

    HELD_OUT = "held_out"
    UNKNOWN = "unknown"
    OUT_OF_FOLD = "out_of_fold"
    TRAINED_ON = "trained_on"

    @classmethod
    def merge(cls, provenances: Iterable["Provenance"]) -> "Provenance":
        """Return the provenance of several members, or of several cases, together: the one that allows the least.

        >>> Provenance.merge([Provenance.HELD_OUT, Provenance.TRAINED_ON, Provenance.UNKNOWN]).value
        'trained_on'
        """
        return max(provenances, key=list(cls).index)

    @classmethod
    def from_training(cls, was_trained_on: bool | None) -> "Provenance":
        """Translate whether any member was trained on a case, with None for unknown."""
        if was_trained_on is None:
            return cls.UNKNOWN
        return cls.TRAINED_ON if was_trained_on else cls.HELD_OUT
