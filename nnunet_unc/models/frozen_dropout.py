"""MC dropout in which a sample is one fixed network."""

import torch
from torch import Tensor, nn

from nnunet_unc.io.files import digest

CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
"""The channels-last layout for each number of spatial axes."""
_BY_CHANNEL = (nn.Dropout2d, nn.Dropout3d)


class FrozenDropout(nn.Module):
    """Dropout whose mask is drawn once for a sample, and then serves every tile, mirror and case.

    It needs no training mode, so batch norm stays frozen, and no global generator, so nothing else can change it.
    """

    def __init__(self, dropout: nn.Dropout | nn.Dropout2d | nn.Dropout3d) -> None:
        super().__init__()
        self._rate, self._by_channel = dropout.p, isinstance(dropout, _BY_CHANNEL)
        self.draw(None)

    def draw(self, key: object) -> None:
        """Switch to the sample that `key` names, which is any JSON data. None switches dropout off."""
        self._seed = None if key is None else int(digest(key)[:15], 16)
        self._mask: Tensor | None = None

    def forward(self, batch: Tensor) -> Tensor:
        if self._seed is None:
            return batch
        _, channels, *extent = batch.shape
        shape = (1, channels, *[1] * len(extent)) if self._by_channel else (1, channels, *extent)
        if self._mask is None or self._mask.shape != shape:
            generator = torch.Generator(batch.device).manual_seed(self._seed)
            self._mask = torch.rand(shape, generator=generator, device=batch.device) >= self._rate
            if (layout := CHANNELS_LAST.get(len(extent))) and batch.is_contiguous(memory_format=layout):
                self._mask = self._mask.contiguous(memory_format=layout)
        return batch.div(1 - self._rate).mul_(self._mask)


def freeze_dropout(network: nn.Module) -> list[FrozenDropout]:
    """Replace a network's dropout layers by `FrozenDropout` in place, and return the new layers."""
    frozen: dict[nn.Module, FrozenDropout] = {}
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Dropout | nn.Dropout2d | nn.Dropout3d) and 0 < child.p < 1:
                setattr(parent, name, frozen.setdefault(child, FrozenDropout(child)))
    return list(frozen.values())
