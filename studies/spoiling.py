"""Errors that are planted in label maps (z, y, x), for the study of `audit`. Nothing here uses the package.

Each function takes a label map, another case's, and a random generator. It returns None if the error cannot be made.
"""

import numpy as np
from scipy import ndimage

NEIGHBOURS = ndimage.generate_binary_structure(3, 2)
IN_PLANE = ndimage.generate_binary_structure(2, 1)[None]


def _some_lesion(labels, rng):
    """Return the connected component of a random labelled voxel, so a lesion is drawn in proportion to its size."""
    voxel = tuple(rng.choice(np.argwhere(labels)))
    numbers, _ = ndimage.label(labels == labels[voxel], NEIGHBOURS)
    return numbers == numbers[voxel]


def _centred(labels, shape):
    """Crop or pad a label map to a shape, about its middle."""
    padded = np.pad(labels, [(size, size) for size in shape])
    starts = [(whole - size) // 2 for whole, size in zip(padded.shape, shape, strict=True)]
    return padded[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))].copy()


def missing_lesion(labels, other, rng):
    """Erase one lesion."""
    return np.where(_some_lesion(labels, rng), 0, labels)


def spurious_lesion(labels, other, rng):
    """Paste a lesion of the other case at a random place where it touches no label."""
    lesion = np.where(_some_lesion(other, rng), other, 0)
    lesion = lesion[ndimage.find_objects((lesion > 0).astype(np.uint8))[0]]
    lesion = _centred(lesion, np.minimum(lesion.shape, labels.shape))
    near = ndimage.binary_dilation(labels, NEIGHBOURS)
    for _ in range(100):
        corner = rng.integers(np.subtract(labels.shape, lesion.shape) + 1)
        box = tuple(slice(start, start + size) for start, size in zip(corner, lesion.shape, strict=True))
        if not near[box][lesion > 0].any():
            spoiled = labels.copy()
            spoiled[box] += lesion
            return spoiled
    return None


def missing_slice(labels, other, rng):
    """Erase a labelled slice between two labelled ones."""
    labelled = labels.any(axis=(1, 2))
    inner = 1 + np.flatnonzero(labelled[:-2] & labelled[1:-1] & labelled[2:])
    if not len(inner):
        return None
    spoiled = labels.copy()
    spoiled[rng.choice(inner)] = 0
    return spoiled


def shifted(labels, other, rng):
    """Move all labels by 2 to 5 voxels within the slices, in any direction."""
    angle = rng.uniform(0, 2 * np.pi)
    steps = rng.uniform(2, 5) * np.array([0, np.sin(angle), np.cos(angle)])
    return ndimage.shift(labels, steps.round(), order=0)


def flipped(labels, other, rng):
    """Reverse the rows or the columns."""
    return np.flip(labels, rng.integers(1, 3)).copy()


def swapped_labels(labels, other, rng):
    """Exchange the labels 1 and 2."""
    return np.array([0, 2, 1], labels.dtype)[labels] if labels.max() == 2 else None


def other_case(labels, other, rng):
    """Take the other case's labels."""
    return _centred(other, labels.shape)


def dilated(labels, other, rng):
    """Draw 2 voxels too wide within the slices."""
    wider = labels
    for _ in range(2):
        wider = np.where(wider > 0, wider, ndimage.grey_dilation(wider, footprint=IN_PLANE))
    return wider


def eroded(labels, other, rng):
    """Draw 1 voxel too narrow within the slices."""
    return np.where(ndimage.binary_erosion(labels, IN_PLANE), labels, 0)


def unfinished(labels, other, rng):
    """Stop after half of the labelled slices."""
    labelled = np.flatnonzero(labels.any(axis=(1, 2)))
    spoiled = labels.copy()
    spoiled[labelled[(len(labelled) + 1) // 2 :]] = 0
    return spoiled


def boxed(labels, other, rng):
    """Fill each lesion's bounding box in each slice."""
    spoiled = labels.copy()
    for value in np.unique(labels[labels > 0]):
        for index, plane in enumerate(labels == value):
            for box in ndimage.find_objects(ndimage.label(plane)[0]):
                spoiled[index][box] = value
    return spoiled


def rotated(labels, other, rng):
    """Turn the slices by 15 to 30 degrees."""
    angle = rng.choice([-1, 1]) * rng.uniform(15, 30)
    return ndimage.rotate(labels, angle, axes=(1, 2), reshape=False, order=0)


def transposed(labels, other, rng):
    """Exchange the rows and the columns."""
    return _centred(labels.transpose(0, 2, 1), labels.shape)


NAMED = (missing_lesion, spurious_lesion, missing_slice, shifted, flipped, swapped_labels, other_case)
"""The errors that `audit` has a name for."""
UNFORESEEN = (dilated, eroded, unfinished, boxed, rotated, transposed)
"""The errors that it was not designed for."""


def spoil_a_tenth(references, errors, rng):
    """Return the name of the error and the spoiled label map by case, for a random tenth of the cases.

    Each error is drawn at random, and goes to a random case with a label that it changes.
    """
    labelled = [case for case, labels in references.items() if labels.any()]
    has_two_labels = any(labels.max() == 2 for labels in references.values())
    errors = [error for error in errors if has_two_labels or error is not swapped_labels]
    spoiled = {}
    while len(spoiled) < max(1, round(len(references) / 10)):
        error = errors[rng.integers(len(errors))]
        for case in rng.permutation([case for case in labelled if case not in spoiled]).tolist():
            other = references[rng.choice([name for name in labelled if name != case])]
            labels = error(references[case], other, rng)
            if labels is not None and not np.array_equal(labels, references[case]):
                spoiled[case] = (error.__name__, labels)
                break
    return spoiled
