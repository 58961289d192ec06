"""Numbers as a page prints them."""

import math
from dataclasses import dataclass

from nnunet_unc.metrics.intervals import Estimate
from nnunet_unc.metrics.measure import Direction, Measure

_LEAST_DECIMALS = {"number": 2, "fine": 3, "percent": 1}
_MAX_DECIMALS = 6


def number(value: float, decimals: int = 2) -> str:
    """Print a number with so many decimals, and with commas between its thousands."""
    if math.isinf(value):
        return "infinite"
    return "n/a" if math.isnan(value) else f"{value:z,.{decimals}f}"


def fine(value: float) -> str:
    """Print three decimals, or two significant digits where that shows too little."""
    return number(value, _decimals(value, _LEAST_DECIMALS["fine"]))


def percent(share: float) -> str:
    """Print a share in per cent with one decimal, or with two significant digits where that shows too little."""
    if math.isnan(share):
        return number(share)
    return number(100 * share, _decimals(100 * share, _LEAST_DECIMALS["percent"])) + "%"


def counted(count: float, noun: str) -> str:
    """Print a count with its noun, such as "1 case" or "1,200 cases"."""
    return f"{number(count, 0)} {noun}" if count == 1 else f"{number(count, 0)} {noun}s"


def _decimals(value: float, least: int) -> int:
    """Return the decimals that show two significant digits, and at least `least`."""
    if not 1e-12 < abs(value) < math.inf:
        return least
    return min(max(1 - math.floor(math.log10(abs(value))), least), _MAX_DECIMALS)


@dataclass(frozen=True)
class Printed:
    """An estimate as text. `interval` is empty if it has none, and `str` gives both as a sentence quotes them."""

    value: str
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} (95% interval {self.interval})" if self.interval else self.value


def printed(estimate: Estimate, measure: Measure, *, difference: bool = False) -> Printed:
    """Print an estimate in the style of its measure, with equally many decimals for the value and its interval.

    A difference has a sign, and is in points where the measure is in per cent. Some measures, such as a bias, are
    differences in themselves.
    """
    if measure.style == "count" or math.isnan(estimate.value):
        return Printed(number(estimate.value, 0))
    is_bias = measure.direction == Direction.TARGET and measure.target == 0
    is_signed = difference or is_bias or "_minus_" in measure.name
    factor = 100 if measure.style == "percent" else 1
    value = factor * estimate.value
    low = factor * estimate.low
    high = factor * estimate.high
    has_interval = not math.isnan(low)
    size = max(abs(value), min(abs(low), abs(high))) if has_interval else value
    decimals = _decimals(size, _LEAST_DECIMALS[measure.style])
    write = _signed if is_signed or value < 0 or low < 0 else number
    value_unit = interval_unit = ""
    if measure.style == "percent":
        value_unit, interval_unit = (" points", "") if is_signed else ("%", "%")
    interval = f"{write(low, decimals)}{interval_unit} to {write(high, decimals)}{interval_unit}"
    return Printed(write(value, decimals) + value_unit, interval if has_interval else "")


def _signed(value: float, decimals: int) -> str:
    if abs(value) < 1e-12:
        return number(0, decimals)
    return ("+" if value > 0 else "\N{MINUS SIGN}") + number(abs(value), decimals)
