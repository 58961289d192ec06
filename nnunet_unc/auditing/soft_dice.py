"""The soft Dice between one label of a reference and its predicted probability, as drawn and after moving it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnunet_unc.io.images.grid import Box, box_shape, shift_box
from nnunet_unc.lesions.boxed_map import BoxedMap

_SHIFT_SAMPLE = 1024


@dataclass(frozen=True)
class SoftDice:
    """2 sum(p y) / (sum(p) + sum(y)), for a probability p and a label y. Both are 0 outside their boxes.

    Attributes:
        drawn: y, as booleans in the smallest box.
        probability: p.
    """

    drawn: BoxedMap
    probability: BoxedMap

    @cached_property
    def voxels(self) -> int:
        """sum(y)."""
        return int(np.count_nonzero(self.drawn.values))

    @cached_property
    def mass(self) -> float:
        """sum(p)."""
        return float(self.probability.values.sum(dtype=np.float64))

    @cached_property
    def overlap(self) -> float:
        """sum(p y)."""
        return self._overlap(self.drawn.box, self.drawn.values)

    @property
    def value(self) -> float:
        """The soft Dice of the label as it was drawn."""
        return self.of(self.overlap, self.voxels)

    @property
    def expected(self) -> float:
        """The soft Dice that p expects of a correct label, sum(p p) / sum(p): both sums of y are at their means."""
        return self.of(float(np.square(self.probability.values).sum(dtype=np.float64)), self.mass)

    def of(self, overlap: float, voxels: float) -> float:
        """Return the soft Dice of another label, from its sum(p y) and its sum(y). It is 1 if p and y are empty."""
        return 2 * overlap / (self.mass + voxels) if self.mass + voxels else 1.0

    def shifted(self, steps: Sequence[int]) -> float:
        """Return the soft Dice after moving the label by `steps` (z, y, x). Voxels that leave the image still count."""
        return self.of(self._overlap(shift_box(self.drawn.box, steps), self.drawn.values), self.voxels)

    def flipped(self, axis: int) -> float:
        """Return the soft Dice after reversing the label along an axis of the image."""
        box = list(self.drawn.box)
        size = self.drawn.shape[axis]
        box[axis] = slice(size - box[axis].stop, size - box[axis].start)
        return self.of(self._overlap(tuple(box), np.flip(self.drawn.values, axis)), self.voxels)

    def by_shift(self, reach: Sequence[int]) -> np.ndarray:
        """Estimate `shifted` for all steps from -`reach` to `reach`, from a sample of the voxels if they are many.

        Returns:
            An array (z, y, x) of shape 2 `reach` + 1, whose middle stands for no shift.
        """
        shape = tuple(2 * steps + 1 for steps in reach)
        if not self.voxels:
            return np.full(shape, self.value)
        indices = np.flatnonzero(self.drawn.values)
        if len(indices) > _SHIFT_SAMPLE:
            indices = indices[np.random.default_rng(0).choice(len(indices), _SHIFT_SAMPLE, replace=False)]
        grown = tuple(
            slice(part.start - steps, part.stop + steps) for part, steps in zip(self.drawn.box, reach, strict=True)
        )
        windows = sliding_window_view(cut(self.probability, grown), shape)
        mean = windows[np.unravel_index(indices, self.drawn.values.shape)].mean(axis=0)
        return 2 * mean * self.voxels / (self.mass + self.voxels)

    def _overlap(self, box: Box, drawn: np.ndarray) -> float:
        return float(cut(self.probability, box).sum(where=drawn, dtype=np.float64))


def cut(image: BoxedMap, box: Box) -> np.ndarray:
    """Return the voxels (z, y, x) within any box, even one that leaves the image. They are 0 outside the map's box."""
    values = np.zeros(box_shape(box), image.values.dtype)
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(image.box, box, strict=True))
    if min(box_shape(shared)) > 0:
        source = shift_box(shared, (-part.start for part in image.box))
        values[shift_box(shared, (-part.start for part in box))] = image.values[source]
    return values
