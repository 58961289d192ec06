"""The sliding window, streamed: a slab of logits is given out as soon as no later tile reaches it."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from torch.nn import functional

Corner = tuple[int, ...]
Mirror = tuple[int, ...]
"""The axes of the patch that are flipped."""


def _blending_weights(size: int, tile: int, starts: list[int]) -> Tensor:
    """(tiles, tile) along one axis: nnU-Net's Gaussian, divided by its sum over the tiles that cover each voxel.

    The Gaussian and the grid of tiles are both products over the axes, so the normalised 3D weights are too. That
    leaves nothing to divide, and no tiny weights to round away as stock's float16 does in the image's corners.
    """
    gaussian = np.exp(-0.5 * ((np.arange(tile) - tile // 2) / (tile / 8)) ** 2)
    total = np.zeros(size)
    for start in starts:
        total[start : start + tile] += gaussian
    return torch.tensor(np.array([gaussian / total[start : start + tile] for start in starts]), dtype=torch.float32)


def mirror_combinations(axes: Sequence[int]) -> list[Mirror]:
    return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


class TiledImage:
    """An image (channels, z, y, x), padded and cut into tiles as nnU-Net does it. A 2D patch is one slice thick."""

    def __init__(self, image: Tensor, patch: tuple[int, ...], step_size: float, slab_rows: int) -> None:
        self._flat = len(patch) == 2
        self._patch = (1, *patch) if self._flat else patch
        margins = [max(tile - size, 0) for tile, size in zip(self._patch, image.shape[1:], strict=True)]
        self._inside = [slice(m // 2, m // 2 + size) for m, size in zip(margins, image.shape[1:], strict=True)]
        padding = [amount for margin in reversed(margins) for amount in (margin // 2, margin - margin // 2)]
        self._image = functional.pad(image, padding) if any(margins) else image
        shape = self._image.shape[1:]
        self._starts = compute_steps_for_sliding_window(shape, self._patch, step_size)
        if self._flat:
            self._starts[0] = list(range(shape[0]))
        self._weights = [
            _blending_weights(*axis).to(image.device) for axis in zip(shape, self._patch, self._starts, strict=True)
        ]
        self.corners: list[Corner] = list(itertools.product(*(range(len(starts)) for starts in self._starts)))
        self._slab_rows = slab_rows

    def _window(self, corner: Corner) -> list[slice]:
        starts = (self._starts[axis][index] for axis, index in enumerate(corner))
        return [slice(start, start + tile) for start, tile in zip(starts, self._patch, strict=True)]

    def tile(self, corner: Corner) -> Tensor:
        return self._image[:, *self._window(corner)]

    def tile_logits(
        self, network: Callable[[Tensor], Tensor], mirrors: Sequence[Mirror], batch_size: int
    ) -> Iterator[tuple[Corner, Tensor]]:
        """Each tile's logits, averaged over its mirrors. A batch may span tiles."""
        mirrors = [tuple(axis + 1 + self._flat for axis in mirror) for mirror in mirrors]
        passes = itertools.product(self.corners, mirrors)
        while batch := list(itertools.islice(passes, batch_size)):
            tiles = torch.stack([self.tile(corner).flip(mirror) for corner, mirror in batch])
            outputs = network(tiles[:, :, 0])[:, :, None] if self._flat else network(tiles)
            for (corner, mirror), logits in zip(batch, outputs, strict=True):
                if mirror == mirrors[0]:
                    total = logits.flip(mirror).contiguous()
                else:
                    total += logits.flip(mirror)
                if mirror == mirrors[-1]:
                    yield corner, total.div_(len(mirrors))

    def logits(
        self,
        network: Callable[[Tensor], Tensor],
        mirrors: Sequence[Mirror],
        batch_size: int,
        report: Callable[[float], None],
    ) -> Iterator[Tensor]:
        """Consecutive float32 slabs (heads, z, y, x) that fill the image. `report` gets each tile's share of it."""
        rows, *plane = self._inside
        cuts = [*range(rows.start, rows.stop, self._slab_rows), rows.stop]
        open_slabs: dict[int, Tensor] = {}
        for corner, logits in self.tile_logits(network, mirrors, batch_size):
            z, y, x = self._window(corner)
            for slab in [slab for slab in open_slabs if cuts[slab + 1] <= z.start]:
                yield open_slabs.pop(slab)[:, :, *plane]
            along_z, along_y, along_x = (self._weights[axis][index] for axis, index in enumerate(corner))
            logits = logits.to(self._image.device).mul_(along_z[:, None, None] * (along_y[:, None] * along_x))
            first = max(bisect.bisect_right(cuts, z.start) - 1, 0)
            for slab in range(first, min(bisect.bisect_left(cuts, z.stop), len(cuts) - 1)):
                top, bottom = cuts[slab : slab + 2]
                if slab not in open_slabs:
                    open_slabs[slab] = logits.new_zeros(len(logits), bottom - top, *self._image.shape[2:])
                start, stop = max(top, z.start), min(bottom, z.stop)
                open_slabs[slab][:, start - top : stop - top, y, x] += logits[:, start - z.start : stop - z.start]
            report(1 / len(self.corners))
        for slab in list(open_slabs):
            yield open_slabs.pop(slab)[:, :, *plane]
