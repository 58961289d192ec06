"""Sliding-window inference: a member's logits, tile by tile. A slab is given out once no later tile reaches it."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from torch.nn import functional

from nnunet_unc.errors import UserError
from nnunet_unc.inference.device import MemoryPlan, TorchWorkspace
from nnunet_unc.inference.members import Member
from nnunet_unc.inference.network import MemberNetwork
from nnunet_unc.inference.views import View, shift

TilePosition = tuple[int, ...]
"""The number of a tile along z, y and x."""
_MANY_HEADS = 8


def _blending_weights(size: int, tile: int, starts: list[int]) -> Tensor:
    """Return nnU-Net's Gaussian along one axis, divided by its sum over the tiles that cover each voxel.

    The result has a row of `tile` weights for each of the `starts` on an axis of `size` voxels.

    The Gaussian and the grid of tiles are both products over the axes, so the normalised 3D weights are too. That
    leaves nothing to divide, and no tiny weights to round away as stock's float16 does in the image's corners.
    """
    gaussian = np.exp(-0.5 * ((np.arange(tile) - tile // 2) / (tile / 8)) ** 2)
    total = np.zeros(size)
    for start in starts:
        total[start : start + tile] += gaussian
    return torch.tensor(np.array([gaussian / total[start : start + tile] for start in starts]), dtype=torch.float32)


def batch_sizes(passes: int, largest: int) -> list[int]:
    """Split passes into full batches, and the rest into powers of two. Each new size is tuned or compiled anew.

    >>> batch_sizes(21, 8)
    [8, 8, 4, 1]
    """
    full, rest = divmod(passes, largest)
    return [largest] * full + [2**bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def _flip(tile: Tensor, axes: Sequence[int]) -> Tensor:
    return tile.flip(list(axes)) if axes else tile  # `flip` would copy the tile even so


def _zeros_for(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return float32 zeros (heads, *shape) to add such logits to. With many heads, adding is faster in their layout."""
    heads = len(logits)
    if heads >= _MANY_HEADS and logits.stride(0) == 1:
        return logits.new_zeros(*shape, heads, dtype=torch.float32).movedim(-1, 0)
    return logits.new_zeros(heads, *shape, dtype=torch.float32)


def _channels_first(slab: Tensor) -> Tensor:
    """Return a slab in the usual layout. torch transposes a matrix several times faster than it does four axes."""
    return slab.flatten(1).contiguous().view(slab.shape)


class TiledImage:
    """An image, padded and cut into tiles as nnU-Net does it.

    Args:
        image: The image (channels, z, y, x).
        patch: The shape of a tile. One with two axes is one slice thick.
        step_size: The distance between tiles, as a share of the patch.
        slab_rows: The thickness along z of the slabs in which blended logits are given out.
    """

    def __init__(self, image: Tensor, patch: tuple[int, ...], step_size: float, slab_rows: int) -> None:
        self._is_2d = len(patch) == 2
        self._patch = (1, *patch) if self._is_2d else patch
        sizes = image.shape[1:]
        margins = [max(tile - size, 0) for tile, size in zip(self._patch, sizes, strict=True)]
        self._unpadded = [slice(margin // 2, margin // 2 + size) for margin, size in zip(margins, sizes, strict=True)]
        padding = [amount for margin in reversed(margins) for amount in (margin // 2, margin - margin // 2)]
        self._image = functional.pad(image, padding) if any(margins) else image
        shape = self._image.shape[1:]
        self._starts = compute_steps_for_sliding_window(shape, self._patch, step_size)
        if self._is_2d:
            self._starts[0] = list(range(shape[0]))
        self._weights = [
            _blending_weights(*axis).to(image.device) for axis in zip(shape, self._patch, self._starts, strict=True)
        ]
        self._positions: list[TilePosition] = list(itertools.product(*(range(len(starts)) for starts in self._starts)))
        self._slab_rows = slab_rows

    def _window(self, position: TilePosition) -> list[slice]:
        starts = (self._starts[axis][index] for axis, index in enumerate(position))
        return [slice(start, start + tile) for start, tile in zip(starts, self._patch, strict=True)]

    def central_tiles(self, view: View, batch_size: int) -> Tensor:
        """Return a batch of the size of a view's first, made of the tiles nearest to the image's centre."""
        size = batch_sizes(len(self._positions) * len(view.mirrors), batch_size)[0]
        centre = np.array([len(starts) - 1 for starts in self._starts]) / 2
        positions = sorted(self._positions, key=lambda position: float(np.square(position - centre).sum()))
        chosen = itertools.islice(itertools.cycle(positions), size)
        tiles = torch.stack([self._image[:, *self._window(position)] for position in chosen])
        return tiles[:, :, 0] if self._is_2d else tiles

    def _passes(
        self, network: Callable[[Tensor], Tensor], view: View, batch_size: int
    ) -> Iterator[tuple[TilePosition, Tensor]]:
        """Yield a tile's position and logits (heads, z, y, x) for each of its mirrors. A batch may span tiles."""
        first_axis = 2 if self._is_2d else 1  # of the patch, within a tile (channels, z, y, x)
        mirrors = [tuple(first_axis + axis for axis in mirror) for mirror in view.mirrors]
        image = view.with_intensities(self._image)
        shifts = view.shifts(self._patch[first_axis - 1 :])
        shifts_back = [-voxels for voxels in shifts]
        passes = itertools.product(self._positions, mirrors)
        for size in batch_sizes(len(self._positions) * len(mirrors), batch_size):
            batch = list(itertools.islice(passes, size))
            tiles = [_flip(shift(image[:, *self._window(position)], shifts), mirror) for position, mirror in batch]
            stacked = torch.stack(tiles)
            outputs = network(stacked[:, :, 0])[:, :, None] if self._is_2d else network(stacked)
            for (position, mirror), logits in zip(batch, outputs, strict=True):
                yield position, shift(_flip(logits, mirror), shifts_back).to(image.device)

    def blended_logits(
        self, network: Callable[[Tensor], Tensor], view: View, batch_size: int, on_tile: Callable[[float], None]
    ) -> Iterator[Tensor]:
        """Yield consecutive float32 slabs (heads, z, y, x) that fill the image.

        Args:
            network: It turns a batch of tiles into their logits.
            view: The mirrors that each tile is averaged over, and the variation of the image.
            batch_size: The most tiles and mirrors in one call of `network`.
            on_tile: It is called after each tile, with that tile's share of the work.
        """
        rows, *plane = self._unpadded
        edges = [*range(rows.start, rows.stop, self._slab_rows), rows.stop]
        weights_z, weights_y, weights_x = self._weights
        weights_z = weights_z / len(view.mirrors)
        open_slabs: dict[int, Tensor] = {}
        for position, passes in itertools.groupby(self._passes(network, view, batch_size), itemgetter(0)):
            z, y, x = self._window(position)
            for slab in [slab for slab in open_slabs if edges[slab + 1] <= z.start]:
                yield _channels_first(open_slabs.pop(slab))[:, :, *plane]
            weights = weights_z[position[0], :, None, None] * (weights_y[position[1], :, None] * weights_x[position[2]])
            first = max(bisect.bisect_right(edges, z.start) - 1, 0)
            reached = range(first, min(bisect.bisect_left(edges, z.stop), len(edges) - 1))
            for _, logits in passes:
                for slab in reached:
                    top, bottom = edges[slab : slab + 2]
                    if slab not in open_slabs:
                        open_slabs[slab] = _zeros_for(logits, (bottom - top, *self._image.shape[2:]))
                    start = max(top, z.start)
                    stop = min(bottom, z.stop)
                    in_tile = slice(start - z.start, stop - z.start)
                    open_slabs[slab][:, start - top : stop - top, y, x].addcmul_(logits[:, in_tile], weights[in_tile])
            on_tile(1 / len(self._positions))
        for slab in list(open_slabs):
            yield _channels_first(open_slabs.pop(slab))[:, :, *plane]


class SlidingWindowPredictor:
    """nnU-Net's sliding window for one image, which all members of a model share.

    Logits come as consecutive float32 slabs (heads, z, y, x) that fill the image. The network holds one member at a
    time, so they must be used up before the next member's are asked for.

    Args:
        network: The network.
        image: The preprocessed image (channels, z, y, x).
        step_size: The distance between tiles, as a share of the patch.
        workspace: Where tiles are blended, and how thick a slab is.
        memory: How large a batch is, and whether weights are kept.
        on_passes: It is told after each tile how many forward passes over the whole image that amounts to.
    """

    def __init__(
        self,
        network: MemberNetwork,
        image: Tensor,
        *,
        step_size: float,
        workspace: TorchWorkspace,
        memory: MemoryPlan,
        on_passes: Callable[[float], None],
    ) -> None:
        self._network = network
        self._memory = memory
        slab_rows = workspace.rows_per_slab((network.heads, *image.shape[1:]))
        self._image = TiledImage(image.to(workspace.device), network.patch, step_size, slab_rows)
        self._channels = len(image)
        self._on_passes = on_passes

    def logits(self, member: Member) -> Iterator[Tensor]:
        """Yield a member's logits, averaged over the mirrors of its view."""
        network = self._network
        view = member.view
        network.load(member, keep=self._memory.keep_weights)
        if network.choice is None:  # a corner tile is often empty, and would show no fault
            network.choose(member, lambda: self._image.central_tiles(view, self._batch_size()))
        slabs = self._image.blended_logits(
            network, view, self._batch_size(), lambda share: self._on_passes(share * len(view.mirrors))
        )
        for slab in slabs:
            if not slab.sum().isfinite():
                remedy = "Try --precision fp32" if network.dtype == torch.float16 else "Retrain that fold"
                raise UserError(f"{member.checkpoint.path} gives NaN or infinite outputs. {remedy}, or leave it out.")
            yield slab

    def _batch_size(self) -> int:
        return self._network.batch_size(self._channels, self._memory.batch_share)
