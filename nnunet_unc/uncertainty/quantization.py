"""Quantization of a result's maps, so that they compress well.

No value moves by more than `MAX_ERROR`. Below about 0.001 that alone would leave only 0, but the log loss, a
recalibration and the ranking of confident voxels read such values. So there the levels are even in the logarithm.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import logit

from nnunet_unc.lesions.masks import STEPS
from nnunet_unc.uncertainty.accessors import MEAN_LOGIT

MAX_ERROR = 2.0**-11
"""This is 0.00049."""
SMALLEST_PROBABILITY = 2.0**-24
"""A lower probability is stored as 0."""
_STEP = 2 * MAX_ERROR
_MAX_ENTROPY = 12
"""The entropy of 65,536 classes, which is as many as a mask can hold, stays below this."""
_MAX_LOGIT = 128
_LOGIT_STEP = 4 * _STEP
"""The sigmoid's steepest slope is 1/4."""
_SMALLEST_BY_KIND = {"variance": 2.0**-18, "mutual_information": 2.0**-13, "entropy": MAX_ERROR}
"""Lower values are stored as 0. The report ranks voxels by these maps, and higher limits would change its curves."""
_TABLE_BITS = 16
_BLOCK = 2**17


@dataclass(frozen=True)
class Quantizer:
    """A rounding that keeps the order of values.

    Attributes:
        edges: (levels - 1,) ascending float32. Each is the lowest value that is rounded to the next level.
        values: (levels,) float32, the levels themselves.
    """

    edges: np.ndarray
    values: np.ndarray

    def round(self, values: np.ndarray) -> np.ndarray:
        """Return `self.values[np.searchsorted(self.edges, values, side="right")]`, many times faster."""
        flat = np.ascontiguousarray(values, np.float32).ravel()
        rounded = np.empty_like(flat)
        for start in range(0, len(flat), _BLOCK):  # a block's temporaries stay in the cache
            block = flat[start : start + _BLOCK]
            result = rounded[start : start + _BLOCK]
            self._table.take(block.view(np.uint32) >> _TABLE_BITS, out=result, mode="clip")
            (unsettled,) = np.nonzero(np.isnan(result))
            result[unsettled] = self._round_evenly_spaced(block[unsettled])
        return rounded.reshape(np.shape(values))

    def _round_evenly_spaced(self, values: np.ndarray) -> np.ndarray:
        """Round values whose levels are closer together than their first 16 bits can tell."""
        first, table = self._even_table
        rounded = table.take(np.floor(values / np.float32(MAX_ERROR)).astype(np.intp) - first, mode="clip")
        (unsettled,) = np.nonzero(np.isnan(rounded))
        rounded[unsettled] = self._search(values[unsettled])
        return rounded

    def _search(self, values: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.edges, values, side="right")]

    @cached_property
    def _table(self) -> np.ndarray:
        """For the first 16 bits of a float32, the level of all values that begin so, or NaN if an edge parts them."""
        first = np.arange(2**_TABLE_BITS, dtype=np.uint32) << _TABLE_BITS
        return self._level_of_ranges(first.view(np.float32), (first + (2**_TABLE_BITS - 1)).view(np.float32))

    @cached_property
    def _even_table(self) -> tuple[int, np.ndarray]:
        """The number of the first step of `MAX_ERROR` that lies below all edges, and the same for each step from it."""
        first = math.floor(self.edges[0] / MAX_ERROR) - 1
        last = math.ceil(self.edges[-1] / MAX_ERROR) + 1
        starts = (np.arange(first, last + 1) * MAX_ERROR).astype(np.float32)
        return first, self._level_of_ranges(starts[:-1], np.nextafter(starts[1:], -np.inf))

    def _level_of_ranges(self, one_end: np.ndarray, other_end: np.ndarray) -> np.ndarray:
        levels = self._search(one_end)
        return np.where(levels == self._search(other_end), levels, np.float32(np.nan))


@cache
def quantizer_of(kind: str, *, recalibrated: bool = False) -> Quantizer:
    """Return the levels of a kind of map, such as "variance". A `recalibrated` probability has finer ones."""
    if kind == "probability":
        return _probability_quantizer(ratio=2**0.5 if recalibrated else 4)
    if kind == MEAN_LOGIT:
        return _logit_quantizer()
    return _quantizer_between(_edges(_SMALLEST_BY_KIND[kind], _MAX_ENTROPY, ratio=4))


def _edges(smallest: float, largest: float, ratio: float) -> np.ndarray:
    """Return edges that grow by `ratio` from `smallest` up to `_STEP`, and then lie halfway between its multiples."""
    powers = np.arange(math.floor(math.log(_STEP / smallest, ratio) + 1e-9) + 1)
    return np.concatenate([smallest * ratio**powers, np.arange(1.5 * _STEP, largest, _STEP)])


def _probability_quantizer(ratio: float) -> Quantizer:
    """Each threshold that `apply` allows is a level of its own, so that no probability is rounded past one."""
    lower_half = _edges(SMALLEST_PROBABILITY, 0.5, ratio)
    thresholds = (np.arange(1, STEPS) / STEPS).astype(np.float32)
    return _quantizer_between(
        np.concatenate([lower_half, 1 - lower_half, thresholds, np.nextafter(thresholds, 1), [1]])
    )


def _logit_quantizer() -> Quantizer:
    """Negative logits are as fine as probabilities. Positive ones stay even, since two classes may both have one."""
    negative = logit(_edges(SMALLEST_PROBABILITY, 0.25, ratio=4))
    even = np.arange(_LOGIT_STEP / 2 - _MAX_LOGIT, _MAX_LOGIT, _LOGIT_STEP)
    edges = np.concatenate([negative, even[even > negative[-1]]])
    middles = np.rint((edges[1:] + edges[:-1]) / 2 * 2**12) / 2**12
    return Quantizer(
        edges.astype(np.float32), np.concatenate([[-_MAX_LOGIT], middles, [_MAX_LOGIT]]).astype(np.float32)
    )


def _quantizer_between(edges: np.ndarray) -> Quantizer:
    """Put a level between every two positive edges: the shortest binary fraction near their middle.

    Such a float32 ends in bytes of zeros. The first level is 0, and the last is the last edge.
    """
    edges = np.unique(edges.astype(np.float32))
    low = edges[:-1].astype(float)
    high = np.nextafter(edges[1:], 0).astype(float)
    middle = (low + high) / 2
    width = high - low
    slack = np.minimum(width / 4, MAX_ERROR - width / 2 + 2**-20)
    levels = middle
    for bits in range(26, 0, -1):
        shorter = np.rint(middle * 2**bits) / 2**bits
        levels = np.where(np.abs(shorter - middle) <= slack, shorter, levels)
    return Quantizer(edges, np.concatenate([[0], levels, edges[-1:]]).astype(np.float32))
