"""Split conformal quantiles that hold for a share of scans, where a patient may have several.

With N scans, the limit is the ceil(level (N + c))-th lowest score. With one scan for each patient c is 1, and this is
the usual quantile. Otherwise c is `scans_per_patient`: a new scan's patient is missing from the calibration as a whole,
and all of that patient's scans are taken to exceed the limit. That is conformal risk control
with the size of the new patient replaced by its expectation, so the level is then approximate.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

_DIGITS = 9
"""Products are rounded to so many digits, so that 0.9 * 10 is 9."""


def scans_per_patient(patients: Sequence[Hashable]) -> float:
    """Return the number of scans that a scan's patient has, on average over the scans: sum(m^2) / sum(m)."""
    scans = np.array(list(Counter(patients).values()))
    return float((scans**2).sum() / scans.sum()) if len(scans) else 1.0


def patients_needed(level: float, patients: Sequence[Hashable] = ()) -> int:
    """Return the fewest patients from which a bound at this level is finite.

    Args:
        patients: each scan's patient in a cohort like the one meant. It takes more patients if they differ in their
            numbers of scans.
    """
    inequality = scans_per_patient(patients) * len(set(patients)) / len(patients) if len(patients) else 1
    return math.ceil(round(inequality * level / (1 - level), _DIGITS))


def scans_to_cover(patients: Sequence[Hashable], level: float, sides: int = 1) -> int:
    """Return how many of the scans must lie within a bound that has a limit on so many sides. It may be above N."""
    unseen = scans_per_patient(patients)
    return math.ceil(round(level * (len(patients) + unseen) + (sides - 1) * unseen, _DIGITS))


def conformal_quantile(scores: ArrayLike, patients: Sequence[Hashable], level: float) -> float | None:
    """Return the limit that a share `level` of new scans' scores stay within, or None if there are too few patients."""
    rank = scans_to_cover(patients, level)
    return float(np.sort(scores)[rank - 1]) if rank <= len(patients) else None


def conformal_range(scores: ArrayLike, patients: Sequence[Hashable], level: float) -> tuple[float, float] | None:
    """Return the limits between which a share `level` of new scans' signed scores lie.

    Each side has its own limit and half of the misses. That takes about twice the patients, so
    with fewer, both sides get the limit of the absolute score. With too few for that, the result is None.
    """
    ordered = np.sort(scores)
    outside = len(ordered) - scans_to_cover(patients, level, sides=2)
    if outside < 0:
        limit = conformal_quantile(np.abs(scores), patients, level)
        return None if limit is None else (-limit, limit)
    below = (outside + 1) // 2
    return float(ordered[below]), float(ordered[-1 - (outside - below)])


def constant_errors(values: ArrayLike) -> np.ndarray:
    """Return the absolute errors of the best constant estimate of these values, which is their median.

    A bound is left out if the estimate that it lies around is no better. Comparing the bounds' own widths would keep
    just those that are too narrow by chance, and those cover too seldom.
    """
    return np.abs(np.subtract(values, np.median(np.asarray(values))))
