"""Summaries that add up over cases, so that a cohort's numbers and their intervals need no voxels."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from nnunet_unc.errors import UserError


class Additive:
    """A base for dataclasses whose fields are sums: numbers, arrays, or other `Additive`s. `sum` works on them."""

    @classmethod
    def _combine(cls, operation: Callable[..., Any], operands: Sequence[Self]) -> Self:
        """Apply `operation` field by field. It gets one argument from each of the operands."""
        fields = {}
        for field in dataclasses.fields(cls):  # type: ignore[arg-type]
            values = [getattr(operand, field.name) for operand in operands]
            if isinstance(values[0], Additive):
                fields[field.name] = values[0]._combine(operation, values)
                continue
            if len(shapes := {np.shape(value) for value in values}) > 1:
                sizes = " and ".join(str(shape[-1]) for shape in sorted(shapes))
                raise UserError(f"Histograms of {sizes} bins cannot be combined. Give them all the same bins.")
            fields[field.name] = operation(*values)
        return cls(**fields)

    @classmethod
    def stack(cls, summaries: Sequence[Self]) -> Self:
        """Join summaries into one whose fields have a new first axis, with one entry for each summary."""
        return cls._combine(lambda *values: np.array(values), summaries)

    def apply(self, function: Callable[[Any], Any]) -> Self:
        """Return the summary with `function` applied to each of its arrays and numbers."""
        return self._combine(function, [self])

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, type(self)):
            return NotImplemented
        return self._combine(operator.add, [self, other])

    def __radd__(self, other: int) -> Self:
        """Accept the 0 that `sum` starts from."""
        return self if other == 0 else NotImplemented

    def __sub__(self, other: Self) -> Self:
        if not isinstance(other, type(self)):
            return NotImplemented
        return self._combine(operator.sub, [self, other])


def ratio(numerator: np.ndarray | float, denominator: np.ndarray | float, otherwise: float = np.nan) -> np.ndarray:
    """Divide element by element, and give `otherwise`, with no warning, where the denominator is 0."""
    quotient = np.full(np.broadcast(numerator, denominator).shape, otherwise, float)
    return np.divide(numerator, denominator, out=quotient, where=np.not_equal(denominator, 0))[()]
