"""The views of an image that a member can take: mirrors, and mild variations that keep left and right."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Mirror = tuple[int, ...]
"""The axes of the patch that are flipped."""

_MAX_SHIFT = 2
"""Shifts of up to two voxels reach every phase of a U-Net's first two strides."""
_VOXELS_PER_SHIFT = 16
"""An axis is shifted by at most one voxel for so many of the patch, so a few thick slices stay where they are."""
_MAX_GAMMA = 1.25
"""nnU-Net trains with exponents from 0.7 to 1.5."""
_IRRATIONAL_STEPS = tuple(math.sqrt(prime) for prime in (2, 3, 5, 7))
"""The fractional parts of their multiples spread evenly, and independently for the exponent and for each axis."""


@dataclass(frozen=True)
class View:
    """How a member sees an image.

    Attributes:
        mirrors: The mirrors of each tile, whose logits are averaged. Each costs one forward pass.
        variation: 0 leaves the image as it is. Any other number names one small shift of the tiles together with one
            mild gamma curve. Each even number is the opposite of the odd one before it.
    """

    mirrors: tuple[Mirror, ...]
    variation: int = 0

    def __str__(self) -> str:
        mirrors = " + ".join(f"mirror {','.join(map(str, axes))}" if axes else "no mirror" for axes in self.mirrors)
        return f"{mirrors}, variation {self.variation}" if self.variation else mirrors

    def _amount(self, parameter: int) -> float:
        """Return how far one of the variation's parameters is from neutral, between -1 and 1."""
        if not self.variation:
            return 0
        pair, is_second = divmod(self.variation - 1, 2)
        amount = 2 * ((pair + 1) * _IRRATIONAL_STEPS[parameter] % 1) - 1
        return -amount if is_second else amount

    def shifts(self, patch: Sequence[int]) -> tuple[int, ...]:
        """Return by how many voxels a tile's content is moved along each axis of `patch`."""
        limits = [min(_MAX_SHIFT, size // _VOXELS_PER_SHIFT) for size in patch]
        return tuple(round(self._amount(1 + axis) * (limit + 0.49)) for axis, limit in enumerate(limits))

    def with_intensities(self, image: Tensor) -> Tensor:
        """Return a normalised image (channels, z, y, x) under the view's gamma curve.

        As in nnU-Net's training, each channel keeps its mean and its standard deviation. Voxels that are exactly 0 are
        masked background, and stay so. A mere scale or offset would be undone by the network's first norm.
        """
        if not self.variation:
            return image
        return torch.stack([_with_gamma(channel, _MAX_GAMMA ** self._amount(0)) for channel in image])


def _with_gamma(channel: Tensor, exponent: float) -> Tensor:
    tiny = torch.finfo(channel.dtype).tiny
    curved = (channel - channel.min()).pow_(exponent)
    curved.sub_(curved.mean()).div_(curved.std(correction=0).clamp_min(tiny))
    return curved.mul_(channel.std(correction=0)).add_(channel.mean()).masked_fill_(channel == 0, 0)


def shift(tile: Tensor, shifts: Sequence[int]) -> Tensor:
    """Move the content of a tile's last axes by so many voxels, and fill the gap with the nearest voxel's value."""
    for axis, voxels in enumerate(shifts, -len(shifts)):
        if voxels:
            size = tile.shape[axis]
            tile = tile.index_select(axis, torch.arange(-voxels, size - voxels, device=tile.device).clamp_(0, size - 1))
    return tile


def mirror_combinations(axes: Sequence[int]) -> list[Mirror]:
    """Return every subset of the axes, with the smaller ones first.

    >>> mirror_combinations([0, 1])
    [(), (0,), (1,), (0, 1)]
    """
    return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


def balanced_mirrors(axes: Sequence[int]) -> list[Mirror]:
    """Return the same subsets, each followed by its opposite, so that every pair flips every axis once.

    >>> balanced_mirrors([0, 1])
    [(), (0, 1), (0,), (1,)]
    """
    mirrors = mirror_combinations(axes)
    return list(dict.fromkeys(itertools.chain.from_iterable(zip(mirrors, reversed(mirrors), strict=True))))
