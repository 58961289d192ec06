"""Making a network faster, and the comparison with the untouched one that decides which of them a device runs."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_unc.errors import cause_of
from nnunet_unc.inference.device import is_out_of_memory

_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_SMALL_VOXELS = 2**10


class ChannelsLastInstanceNorm(nn.Module):
    """Instance norm as a batch norm of each sample. torch's own copies its input to channels-first and back."""

    def __init__(self, norm: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps

    def forward(self, batch: Tensor) -> Tensor:
        if len(batch) > 1 and batch[0, 0].numel() <= _SMALL_VOXELS:
            return self._side_by_side(batch)
        samples = [self._normalize(sample) for sample in batch.split(1)]
        return samples[0] if len(samples) == 1 else torch.cat(samples)

    def _normalize(self, sample: Tensor) -> Tensor:
        if sample.is_cpu:
            mean, variance = _statistics(sample)
            return functional.batch_norm(sample, mean, variance, self.weight, self.bias, training=False, eps=self.eps)
        return functional.batch_norm(sample, None, None, self.weight, self.bias, training=True, eps=self.eps)

    def _side_by_side(self, batch: Tensor) -> Tensor:
        """Normalise many small samples as further channels of one. Two copies cost less than a call for each."""
        samples, channels, *shape = batch.shape
        columns = batch.flatten(2).permute(2, 0, 1).reshape(-1, samples * channels)
        weight, bias = (None if values is None else values.repeat(samples) for values in (self.weight, self.bias))
        columns = functional.batch_norm(columns, None, None, weight, bias, training=True, eps=self.eps)
        return columns.view(*shape, samples, channels).movedim(-2, 0).contiguous().movedim(-1, 1)


def _statistics(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance, in float32.

    torch's channels-last CPU kernels add a channel's voxels one by one in float32. On a 128^3 tile with a flat
    background (a skull-stripped brain) that puts batch norm off by 0.05 and group norm by more than 2. Treating
    neighbouring voxels as channels of their own makes each sum that many times shorter, at no cost.
    """
    channels = sample.shape[1]
    lanes = math.gcd(sample[0, 0].numel(), 128 if sample.dtype == torch.float32 else 32)
    rows = sample.movedim(1, -1).reshape(-1, lanes * channels)
    unused = torch.zeros(lanes * channels)  # float32 running statistics ask for float32 results
    means, variances = (values.view(lanes, channels) for values in torch.batch_norm_update_stats(rows, unused, None, 0))
    mean = means.mean(0)
    return mean, variances.addcmul_(means.sub_(mean), means).mean(0)


class OneDnnConv3d(nn.Conv3d):
    """A convolution that always uses oneDNN, with the parameters of the one that it replaces.

    In float32, torch gives a single tile's first and deepest layers to a kernel of half that speed.
    """

    def __init__(self, conv: nn.Conv3d) -> None:
        geometry = {name: getattr(conv, name) for name in ("kernel_size", "stride", "padding", "dilation", "groups")}
        super().__init__(conv.in_channels, conv.out_channels, **geometry, device="meta")
        self.weight = conv.weight
        self.bias = conv.bias

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        """Return whether a layer is a plain 3D convolution, with nothing such as a weight norm added to it."""
        return (
            type(layer) is nn.Conv3d
            and layer.padding_mode == "zeros"
            and not isinstance(layer.padding, str)
            and set(layer.state_dict()) <= {"weight", "bias"}
        )

    def forward(self, batch: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(batch)
        geometry: tuple[Any, ...] = self.padding, self.stride, self.dilation, self.groups
        return torch.mkldnn_convolution(batch, self.weight, self.bias, *geometry)


def optimize_for_inference(
    network: nn.Module, dimensions: int, dtype: torch.dtype, device: torch.device
) -> torch.memory_format:
    """Make a network faster, in place and under the same state-dict keys.

    Args:
        network: The network. Afterwards it must run under autocast, unless `dtype` is float32.
        dimensions: The number of axes of its patch, 2 or 3.
        dtype: The precision of its convolutions.
        device: Where it will run.

    Returns:
        The memory layout that its input should have.
    """
    for layer in network.modules():
        if type(layer) in _CONVOLUTIONS:
            layer.to(dtype)
            if layer.weight.ndim == dimensions + 2:
                layer.to(memory_format=_CHANNELS_LAST[dimensions])  # type: ignore[call-overload]
    use_one_dnn = device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.InstanceNorm2d, nn.InstanceNorm3d) and not child.track_running_stats:
                setattr(parent, name, ChannelsLastInstanceNorm(child))  # type: ignore[arg-type]
            elif use_one_dnn and OneDnnConv3d.can_replace(child):
                setattr(parent, name, OneDnnConv3d(child))  # type: ignore[arg-type]
    return _CHANNELS_LAST[dimensions]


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
    timings = 0
    start = time.perf_counter()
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
    logits = logits.float()
    expected = expected.float()
    difference, size = (values.flatten(1).square().mean(1).sqrt() for values in (logits - expected, expected))
    return float((difference / size.clamp_min(1)).max())  # an error in logits near 0 matters only by its own size


def _timed(network: Forward, tiles: Tensor) -> tuple[Tensor, float]:
    start = time.perf_counter()
    logits = network(tiles)
    float(logits.sum())  # which waits for the device
    return logits, time.perf_counter() - start
