"""The same network, faster: channels-last, a norm that keeps that layout, and half precision."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_unc.inference.process_wide import ProcessWide
from nnunet_unc.models.frozen_dropout import CHANNELS_LAST

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_SMALL_VOXELS = 2**10


class ChannelsLastInstanceNorm(nn.Module):
    """Instance norm as a batch norm of each sample. torch's own copies its input to channels-first and back."""

    def __init__(self, norm: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, batch: Tensor) -> Tensor:
        if len(batch) > 1 and batch[0, 0].numel() <= _SMALL_VOXELS:
            return self._side_by_side(batch)
        samples = []
        for sample in batch.split(1):
            mean, variance = _statistics(sample) if sample.is_cpu else (None, None)
            samples.append(
                functional.batch_norm(sample, mean, variance, self.weight, self.bias, mean is None, 0, self.eps)
            )
        return samples[0] if len(samples) == 1 else torch.cat(samples)

    def _side_by_side(self, batch: Tensor) -> Tensor:
        """Many small samples in one call, as further channels of one. Two copies cost less than a call for each."""
        samples, channels, *shape = batch.shape
        columns = batch.flatten(2).permute(2, 0, 1).reshape(-1, samples * channels)
        weight, bias = (None if values is None else values.repeat(samples) for values in (self.weight, self.bias))
        columns = functional.batch_norm(columns, None, None, weight, bias, True, 0, self.eps)
        return columns.view(*shape, samples, channels).movedim(-2, 0).contiguous().movedim(-1, 1)


def _statistics(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, in float32.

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
    """In float32, torch gives a single tile's first and deepest layers to a kernel of half oneDNN's speed."""

    def forward(self, batch: Tensor) -> Tensor:
        if self.padding_mode != "zeros" or isinstance(self.padding, str) or torch.compiler.is_compiling():
            return super().forward(batch)
        geometry = self.padding, self.stride, self.dilation
        return torch.mkldnn_convolution(batch, self.weight, self.bias, *geometry, self.groups)


def optimize_for_inference(
    network: nn.Module, dimensions: int, dtype: torch.dtype, device: torch.device
) -> torch.memory_format:
    """Change `network` in place, and return the layout for its input. Its state-dict keys stay.

    Run it under autocast unless `dtype` is float32.
    """
    if device.type == "mps":  # exactly as stock nnU-Net runs it
        return torch.contiguous_format
    one_dnn = device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    for parent in list(network.modules()):
        if type(parent) in _CONVOLUTIONS:
            parent.to(dtype)
            if parent.weight.ndim == dimensions + 2:
                parent.to(memory_format=CHANNELS_LAST[dimensions])  # type: ignore[call-overload]
        if one_dnn and type(parent) is nn.Conv3d:
            parent.__class__ = OneDnnConv3d
        for name, child in parent.named_children():
            if type(child) in (nn.InstanceNorm2d, nn.InstanceNorm3d) and not child.track_running_stats:
                setattr(parent, name, ChannelsLastInstanceNorm(child))  # type: ignore[arg-type]
    return CHANNELS_LAST[dimensions]


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Have glibc keep freed blocks. Otherwise it maps each activation afresh, and page faults take 40% of a pass."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)
    try:
        yield
    finally:  # the values at which glibc's own adjustment ends
        libc.mallopt(mmap_max, 2**16)
        libc.mallopt(mmap_threshold, 2**25)
        libc.mallopt(trim_threshold, 2**26)
        libc.malloc_trim(0)


REUSING_MEMORY = ProcessWide(_reusing_memory)
AUTOTUNING = ProcessWide(lambda: torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False))
