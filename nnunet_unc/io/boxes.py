"""Boxes within an image, so that work can be kept to the part of a scan that holds an organ or a lesion."""

from collections.abc import Iterable

import numpy as np

Box = tuple[slice, ...]
"""For each axis of an image, a slice with a start and a stop. A box may be empty."""


def box_shape(box: Box) -> tuple[int, ...]:
    """Return the number of voxels along each axis of a box."""
    return tuple(part.stop - part.start for part in box)


def whole_box(shape: tuple[int, ...]) -> Box:
    """Return the box that holds all of an image."""
    return tuple(slice(0, size) for size in shape)


def bounding_box(mask: np.ndarray) -> Box:
    """Return the smallest box that holds all true voxels of a boolean image. It is empty if there are none."""
    dimensions, box = mask.ndim, []
    for _ in range(dimensions):
        occupied = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
        if not len(occupied):
            return (slice(0, 0),) * dimensions
        box.append(slice(int(occupied[0]), int(occupied[-1]) + 1))
        mask = np.logical_or.reduce(mask[box[-1]], axis=0)
    return tuple(box)


def enclosing_box(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that holds all these boxes. Empty ones do not count, and none give one of three axes."""
    filled = [box for box in boxes if all(box_shape(box))] or [(slice(0, 0),) * 3]
    return tuple(
        slice(min(part.start for part in parts), max(part.stop for part in parts))
        for parts in zip(*filled, strict=True)
    )


def shift_box(box: Box, steps: Iterable[int]) -> Box:
    """Move a box by so many voxels along each axis."""
    return tuple(slice(part.start + step, part.stop + step) for part, step in zip(box, steps, strict=True))
