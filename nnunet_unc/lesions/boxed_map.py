"""A map that is constant outside of a box, so that a small organ in a large scan costs little."""

import math
from dataclasses import dataclass

import numpy as np

from nnunet_unc.io.images.grid import Box, bounding_box, box_shape, enclosing_box, shift_box, whole_box
from nnunet_unc.lesions.components import Components
from nnunet_unc.lesions.runs import Runs, concatenated_ranges


@dataclass(frozen=True)
class BoxedMap:
    """An image (z, y, x) that is given within a box, and has one value everywhere else.

    Attributes:
        shape: the shape of the whole image.
        box: for each axis, a slice with a start and a stop. The box may be empty, and need not be the smallest.
        values: the voxels within the box. They may be shared with their source, so they must not be changed.
        outside: the value of all other voxels.
    """

    shape: tuple[int, ...]
    box: Box
    values: np.ndarray
    outside: float = 0

    @classmethod
    def whole(cls, image: np.ndarray) -> "BoxedMap":
        """Wrap an image (z, y, x) in a box that holds all of it. Nothing is copied."""
        return cls(image.shape, whole_box(image.shape), image)

    @classmethod
    def of_components(cls, components: Components) -> "BoxedMap":
        """Return `components.volume()`, the image of their numbers, within their bounding box."""
        runs = components.runs
        shape = components.shape
        if not len(runs):
            return cls(shape, enclosing_box([]), np.zeros((0, 0, 0), components.dtype))
        firsts, lasts = (np.array(np.unravel_index(indices, shape)) for indices in (runs.starts, runs.stops - 1))
        low = firsts.min(axis=1)
        high = lasts.max(axis=1) + 1
        box = tuple(map(slice, low.tolist(), high.tolist()))
        starts = np.ravel_multi_index(tuple(firsts - low[:, None]), box_shape(box))
        numbers = components.run_numbers.astype(components.dtype)
        values = Runs.between(starts, starts + runs.lengths).paint(numbers, math.prod(box_shape(box)))
        return cls(shape, box, values.reshape(box_shape(box)))

    def read_only(self) -> "BoxedMap":
        """Return the same map with a view of its values that cannot be written to."""
        values = self.values.view()
        values.flags.writeable = False
        return BoxedMap(self.shape, self.box, values, self.outside)

    def dense(self) -> np.ndarray:
        """Return the whole image (z, y, x). If the box holds all of it, that is `values` itself."""
        if self.values.shape == self.shape:
            return self.values
        image = np.zeros(self.shape, self.values.dtype)
        if self.outside:
            image.fill(self.outside)
        image[self.box] = self.values
        return image

    def within(self, box: Box) -> np.ndarray:
        """Return the voxels (z, y, x) within a box that encloses this map's own."""
        if not self.values.size:
            return np.full(box_shape(box), self.outside, self.values.dtype)
        inner = shift_box(self.box, (-part.start for part in box))
        return BoxedMap(box_shape(box), inner, self.values, self.outside).dense()

    def cropped_to(self, kept: np.ndarray) -> "BoxedMap":
        """Return the map in the smallest box around the voxels where `kept`, booleans like `values`, is true."""
        inner = bounding_box(kept)
        box = shift_box(inner, (part.start for part in self.box))
        return BoxedMap(self.shape, box, np.ascontiguousarray(self.values[inner]), self.outside)

    def tightened(self) -> "BoxedMap":
        """Return the same map in the smallest box."""
        return self.cropped_to(self.values != self.outside)

    def at(self, indices: np.ndarray) -> np.ndarray:
        """Return the values (voxels,) at flat indices (voxels,) into the whole image."""
        if self.values.shape == self.shape:
            return self.values.ravel()[indices]
        within = np.array(np.unravel_index(indices, self.shape)) - self._corner
        inside = ((within >= 0) & (within < np.array(self.values.shape)[:, None])).all(axis=0)
        values = np.full(len(indices), self.outside, self.values.dtype)
        values[inside] = self.values[tuple(within[:, inside])]
        return values

    def components(self) -> Components:
        """Return the components whose numbers this map holds. This is the inverse of `of_components`."""
        if not self.values.size:
            return Components(self.shape, Runs.empty(), np.zeros(0, np.uint32))
        within = Components.of_numbers(self.values)
        return Components(self.shape, self._in_whole_image(within.runs), within.run_numbers)

    def runs_where(self, chosen: np.ndarray) -> Runs:
        """Return the voxels of the whole image at which `chosen`, a boolean array like `values`, is true."""
        if chosen.shape == self.shape or not chosen.size:
            return Runs.of_mask(chosen)
        within, _ = Runs.of_mask(chosen).split_lines(chosen.shape[-1])
        return self._in_whole_image(within)

    def _in_whole_image(self, within: Runs) -> Runs:
        """Turn runs of the box, each within one line along x, into runs of the whole image."""
        corners = np.array(np.unravel_index(within.starts, self.values.shape)) + self._corner
        starts = np.ravel_multi_index(tuple(corners), self.shape)
        return Runs.between(starts, starts + within.lengths)

    def sum_runs(self, runs: Runs) -> np.ndarray:
        """Sum the image over each run, which must lie within one line along x. Returns float64 (runs,)."""
        starts, lengths = self._parts_in_box(runs)
        sums = (runs.lengths - lengths) * float(self.outside)
        inside = np.flatnonzero(lengths)
        if len(inside):
            lengths = lengths[inside]
            values = self.values.ravel()[concatenated_ranges(starts[inside], lengths)]
            sums[inside] += np.add.reduceat(values, lengths.cumsum() - lengths, dtype=np.float64)
        return sums

    def in_runs(self, runs: Runs) -> np.ndarray:
        """Return `at(runs.indices())` several times faster. Each run must lie within one line along x."""
        starts, lengths = self._parts_in_box(runs)
        if not np.array_equal(lengths, runs.lengths):
            return self.at(runs.indices())
        return self.values.ravel()[concatenated_ranges(starts, lengths)]

    def _parts_in_box(self, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
        """Return where each run's part within the box starts in the flat `values`, and its length, which may be 0."""
        z, y, x = np.array(np.unravel_index(runs.starts, self.shape)) - self._corner
        depth, height, width = self.values.shape
        first_x = x.clip(0, width)
        stop_x = (x + runs.lengths).clip(0, width)
        lengths = np.where((z >= 0) & (z < depth) & (y >= 0) & (y < height), stop_x - first_x, 0)
        return (z * height + y) * width + first_x, lengths

    @property
    def _corner(self) -> np.ndarray:
        """The index of the box's first voxel, with shape (3, 1)."""
        return np.array([[part.start] for part in self.box])
