"""Summaries that add up over cases, so that leaving a patient out is a subtraction and needs no voxels."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Self


def _combine(mine: Any, theirs: Any, operation: Callable[[Any, Any], Any]) -> Any:
    if isinstance(mine, dict):  # only what both have can be summed
        return {key: _combine(value, theirs[key], operation) for key, value in mine.items() if key in theirs}
    return operation(mine, theirs)


class Additive:
    """For dataclasses whose fields are numbers, arrays, other `Additive`s, or dicts of those."""

    def _combined(self, other: Self, operation: Callable[[Any, Any], Any]) -> Self:
        names = [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        return type(self)(*(_combine(getattr(self, name), getattr(other, name), operation) for name in names))

    def __add__(self, other: Self) -> Self:
        return self._combined(other, operator.add)

    def __sub__(self, other: Self) -> Self:
        return self._combined(other, operator.sub)
