"""Cutting an image into tiles, and blending their logits. A slab is given out as soon as no later tile reaches it."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from torch.nn import functional

TilePosition = tuple[int, ...]
"""The number of a tile along z, y and x."""
Mirror = tuple[int, ...]
"""The axes of the patch that are flipped."""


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


def mirror_combinations(axes: Sequence[int]) -> list[Mirror]:
    """Return every subset of the axes, with the smaller ones first.

    >>> mirror_combinations([0, 1])
    [(), (0,), (1,), (0, 1)]
    """
    return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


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

    def tile(self, position: TilePosition) -> Tensor:
        """Return the tile (channels, z, y, x) at a position."""
        return self._image[:, *self._window(position)]

    def tile_logits(
        self, network: Callable[[Tensor], Tensor], mirrors: Sequence[Mirror], batch_size: int
    ) -> Iterator[tuple[TilePosition, Tensor]]:
        """Yield each tile's position and logits (heads, z, y, x), averaged over `mirrors`. A batch may span tiles."""
        first_axis = 2 if self._is_2d else 1  # of the patch, within a tile (channels, z, y, x)
        mirrors = [tuple(first_axis + axis for axis in mirror) for mirror in mirrors]
        passes = itertools.product(self._positions, mirrors)
        while batch := list(itertools.islice(passes, batch_size)):
            tiles = torch.stack([self.tile(position).flip(mirror) for position, mirror in batch])
            outputs = network(tiles[:, :, 0])[:, :, None] if self._is_2d else network(tiles)
            for (position, mirror), logits in zip(batch, outputs, strict=True):
                if mirror == mirrors[0]:
                    total = logits.flip(mirror).contiguous()
                else:
                    total += logits.flip(mirror)
                if mirror == mirrors[-1]:
                    yield position, total.div_(len(mirrors))

    def blended_logits(
        self,
        network: Callable[[Tensor], Tensor],
        mirrors: Sequence[Mirror],
        batch_size: int,
        on_tile: Callable[[float], None],
    ) -> Iterator[Tensor]:
        """Yield consecutive float32 slabs (heads, z, y, x) that fill the image.

        Args:
            network: It turns a batch of tiles into their logits.
            mirrors: The mirrors that each tile is averaged over.
            batch_size: The number of tiles and mirrors in one call of `network`.
            on_tile: It is called after each tile, with that tile's share of the work.
        """
        rows, *plane = self._unpadded
        edges = [*range(rows.start, rows.stop, self._slab_rows), rows.stop]
        open_slabs: dict[int, Tensor] = {}
        for position, logits in self.tile_logits(network, mirrors, batch_size):
            z, y, x = self._window(position)
            for slab in [slab for slab in open_slabs if edges[slab + 1] <= z.start]:
                yield open_slabs.pop(slab)[:, :, *plane]
            along_z, along_y, along_x = (self._weights[axis][index] for axis, index in enumerate(position))
            logits = logits.to(self._image.device).mul_(along_z[:, None, None] * (along_y[:, None] * along_x))
            first = max(bisect.bisect_right(edges, z.start) - 1, 0)
            for slab in range(first, min(bisect.bisect_left(edges, z.stop), len(edges) - 1)):
                top, bottom = edges[slab : slab + 2]
                if slab not in open_slabs:
                    open_slabs[slab] = logits.new_zeros(len(logits), bottom - top, *self._image.shape[2:])
                start, stop = max(top, z.start), min(bottom, z.stop)
                open_slabs[slab][:, start - top : stop - top, y, x] += logits[:, start - z.start : stop - z.start]
            on_tile(1 / len(self._positions))
        for slab in list(open_slabs):
            yield open_slabs.pop(slab)[:, :, *plane]
