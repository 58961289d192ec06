"""A map that is constant outside of a box, so that a small organ in a large scan costs little."""

from dataclasses import dataclass

import numpy as np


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
    box: tuple[slice, ...]
    values: np.ndarray
    outside: float = 0

    @classmethod
    def whole(cls, image: np.ndarray) -> "BoxedMap":
        """Wrap an image (z, y, x) in a box that holds all of it. Nothing is copied."""
        return cls(image.shape, tuple(slice(0, size) for size in image.shape), image)

    def dense(self) -> np.ndarray:
        """Return the whole image (z, y, x). If the box holds all of it, that is `values` itself."""
        if self.values.shape == self.shape:
            return self.values
        image = np.zeros(self.shape, self.values.dtype)
        if self.outside:
            image.fill(self.outside)
        image[self.box] = self.values
        return image

    def at(self, indices: np.ndarray) -> np.ndarray:
        """Return the values (voxels,) at flat indices (voxels,) into the whole image."""
        if self.values.shape == self.shape:
            return self.values.ravel()[indices]
        within = np.array(np.unravel_index(indices, self.shape)) - [[part.start] for part in self.box]
        inside = ((within >= 0) & (within < np.array(self.values.shape)[:, None])).all(axis=0)
        values = np.full(len(indices), self.outside, self.values.dtype)
        values[inside] = self.values[tuple(within[:, inside])]
        return values
