"""The comparison of the optimised network with the untouched one, which decides which of them a device runs."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from nnunet_unc.errors import cause_of
from nnunet_unc.inference.device import is_out_of_memory

Forward = Callable[[Tensor], Tensor]
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The largest `relative_difference` that rounding explains, for each precision."""
_SLOWER_RATIO = 1.2
_SLOWER_SECONDS = {"cpu": 0.1, "cuda": 0.005}
"""A network is slower only if a batch is so by that factor and by this time, so that noise does not change a result."""
_MIN_TIMINGS, _MIN_TIMING_SECONDS = 3, 1.0
"""It must also stay so for this many calls and this long, since other work on the machine delays single calls."""


def objection_to(
    optimized: Forward, plain: Forward, tiles: Tensor, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Run both networks on one batch, and return in words why the optimised one is unfit, or None if it is fit."""
    try:
        logits, best_optimized = _timed(optimized, tiles)
    except Exception as error:
        return objection_from(error)
    expected, best_plain = _timed(plain, tiles)
    difference = relative_difference(logits, expected)
    if not difference <= TOLERANCES[dtype]:
        return f"differed by {difference:.2g} of the logits' size"
    if device.type == "cpu" and not _is_slower(best_optimized, best_plain, device):
        return None
    best_optimized = best_plain = math.inf  # the first calls have paid for tuning and compiling
    timings, start = 0, time.perf_counter()
    while timings < _MIN_TIMINGS or time.perf_counter() - start < _MIN_TIMING_SECONDS:
        timings += 1
        best_optimized = min(best_optimized, _timed(optimized, tiles)[1])
        best_plain = min(best_plain, _timed(plain, tiles)[1])
        if not _is_slower(best_optimized, best_plain, device):
            return None
    return f"took {best_optimized / best_plain:.1f} times as long"


def objection_from(error: Exception) -> str:
    """Return the words for an error of the optimised network. Lack of memory is no fault of it, and is raised."""
    if is_out_of_memory(error):
        raise error
    return f"failed ({cause_of(error)[:200]})"


def _is_slower(seconds: float, other_seconds: float, device: torch.device) -> bool:
    return seconds > max(_SLOWER_RATIO * other_seconds, other_seconds + _SLOWER_SECONDS[device.type])


def relative_difference(logits: Tensor, expected: Tensor) -> float:
    """Return the root mean square of the difference over that of `expected`, for the worst tile of a batch."""
    if logits.shape != expected.shape:
        return math.inf
    logits, expected = logits.float(), expected.float()
    difference, size = (values.flatten(1).square().mean(1).sqrt() for values in (logits - expected, expected))
    return float((difference / size.clamp_min(1)).max())  # an error in logits near 0 matters only by its own size


def _timed(network: Forward, tiles: Tensor) -> tuple[Tensor, float]:
    start = time.perf_counter()
    logits = network(tiles)
    float(logits.sum())  # which waits for the device
    return logits, time.perf_counter() - start
