"""Dropout after the norm of each convolution block, and MC dropout in which a sample is one fixed network."""

import math
from collections import OrderedDict

import numpy as np
import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest


def add_dropout(network: nn.Module, rate: float, kind: str) -> None:
    """Add dropout to a network in place. `kind` is "element" or "channel", and `rate` the share that is dropped.

    nnU-Net's own `dropout_op` sits before the norm and renumbers the layers after it, which a named layer does not.
    The projections on the shortcuts of residual blocks get none. Nor does the output, which is no such block.
    """
    blocks = [
        block
        for name, block in network.named_modules()
        if isinstance(block, ConvDropoutNormReLU) and "skip" not in name.split(".")
    ]
    if not blocks:
        raise UserError(f"dropout needs nnU-Net's plain or residual U-Net, not {type(network).__name__}.")
    for block in blocks:
        channel_dropout = nn.Dropout3d if isinstance(block.conv, nn.Conv3d) else nn.Dropout2d
        follows = type(getattr(block, "norm", block.conv))
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for name, layer in block.all_modules.named_children():
            if name != "dropout":
                layers[name] = layer
            if isinstance(layer, follows):
                layers["dropout"] = nn.Dropout(rate) if kind == "element" else channel_dropout(rate)
        block.all_modules = nn.Sequential(layers)


_BY_CHANNEL = (nn.Dropout2d, nn.Dropout3d)


class FrozenDropout(nn.Module):
    """Dropout whose mask is drawn once for a sample, and then serves every tile, mirror and case.

    It needs no training mode, so batch norm stays frozen, and no global generator, so nothing else can change it.
    """

    def __init__(self, dropout: nn.Dropout | nn.Dropout2d | nn.Dropout3d) -> None:
        super().__init__()
        self._rate = dropout.p
        self._by_channel = isinstance(dropout, _BY_CHANNEL)
        self._seed: int | None = None
        self._mask: Tensor | None = None

    def draw(self, key: object) -> None:
        """Switch to the sample that `key` names, which is any JSON data. None switches dropout off."""
        seed = None if key is None else int(digest(key)[:15], 16)
        if seed != self._seed:
            self._seed = seed
            self._mask = None

    def forward(self, batch: Tensor) -> Tensor:
        if self._seed is None:
            return batch
        _, channels, *extent = batch.shape
        shape = (*([1] * len(extent) if self._by_channel else extent), channels)
        if self._mask is None or self._mask.shape[1:] != (channels, *shape[:-1]):
            self._mask = draw_mask(shape, self._rate, self._seed, batch.device).movedim(-1, 0)[None]
            if batch.is_contiguous():
                self._mask = self._mask.contiguous()
        return batch.div(1 - self._rate).mul_(self._mask)


def draw_mask(shape: tuple[int, ...], rate: float, seed: int, device: torch.device) -> Tensor:
    """Return booleans of which a share `rate` is false. A seed gives the same ones on every device.

    A device's own generator differs between GPU models, and drawing every element on the host would take far longer
    than a GPU's forward pass. So the host draws one small table of 16-bit numbers for each axis, which lacks that axis,
    and the device adds them up with overflow. Each sum is uniform, and any 2^n - 1 sums of n axes are independent.
    """
    bits = np.random.PCG64(seed)
    total = torch.zeros(shape, dtype=torch.int16, device=device)
    for axis in range(len(shape)):
        table_shape = (*shape[:axis], 1, *shape[axis + 1 :])
        size = math.prod(table_shape)
        table = bits.random_raw(-(-size // 4)).view(np.int16)[:size].reshape(table_shape)
        total += torch.from_numpy(table).to(device)
    return total >= min(round(rate * 2**16), 2**16 - 1) - 2**15


def freeze_dropout(network: nn.Module) -> list[FrozenDropout]:
    """Replace a network's dropout layers by `FrozenDropout` in place, and return the new layers."""
    frozen: dict[nn.Module, FrozenDropout] = {}
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Dropout | nn.Dropout2d | nn.Dropout3d) and 0 < child.p < 1:
                setattr(parent, name, frozen.setdefault(child, FrozenDropout(child)))
    return list(frozen.values())
