"""The axis order that a model's training images are stored in, and how to bring a scan to it.

nnU-Net's default readers hand the network the voxels as the file stores them. A network that has seen only axial
storage then fails on the same scan stored sagittally, although the header of that file is valid.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.orientations import aff2axcodes, io_orientation

from nnunet_unc.errors import UserError
from nnunet_unc.io.grid import Grid, Reorientation
from nnunet_unc.io.readers import Reader, Scan

Vector = tuple[float, float, float]

_READERS_THAT_KEEP_THE_ORDER = ("SimpleITKIO", "NibabelIO")
_MAX_HEADERS = 200
"""A larger dataset is judged by so many headers, evenly spread over its cases."""
_MAX_TILT_DEGREES = 60
"""Well above 45, so that a very oblique scan does not have its axes swapped for a few degrees more."""
_THICK_SLICE_RATIO = 2


@dataclass(frozen=True)
class Orientation:
    """The directions in which the axes z, y and x of an array run, as unit vectors in RAS coordinates."""

    z: Vector
    y: Vector
    x: Vector

    @classmethod
    def of(cls, grid: Grid) -> "Orientation | None":
        """Return the orientation in an image's header, or None if the header gives none."""
        if not grid.physical:
            return None
        if grid.path.name.lower().endswith((".nii", ".nii.gz")):
            header = nibabel.load(grid.path).header
            if not header["sform_code"] and not header["qform_code"]:  # each reader then makes up another one
                return None
        return cls.from_matrix(grid.affine[:3, :3])

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> "Orientation":
        """Take the directions from the columns of a (3, 3) array, whatever their length."""
        z, y, x = (matrix / np.linalg.norm(matrix, axis=0)).T.round(6).tolist()
        return cls(tuple(z), tuple(y), tuple(x))

    @classmethod
    def mean(cls, orientations: Sequence["Orientation"]) -> "Orientation":
        """Return the mean direction of each axis."""
        return cls.from_matrix(np.mean([orientation.matrix for orientation in orientations], axis=0))

    @property
    def matrix(self) -> np.ndarray:
        """The three directions as the columns of a (3, 3) array."""
        return np.array([self.z, self.y, self.x]).T

    @property
    def code(self) -> str:
        """Where x, y and z point most nearly, in nibabel's letters. Axial DICOM slices are "LPS"."""
        return "".join(aff2axcodes(nibabel.affines.from_matvec(self.matrix[:, ::-1])))

    def has_axis_order_of(self, other: "Orientation") -> bool:
        """Return whether the two differ only by a tilt, and not by swapped or flipped axes."""
        cosines = (self.matrix * other.matrix).sum(axis=0)
        return bool(cosines.min() > math.cos(math.radians(_MAX_TILT_DEGREES))) or self.code == other.code

    def reorientation_of(self, grid: Grid) -> Reorientation | None:
        """Return the permutation and flips that bring an array on `grid` nearest to this orientation.

        Returns None if the array has this axis order already, or if its header gives no orientation.
        """
        stored = Orientation.of(grid)
        if stored is None or stored.has_axis_order_of(self):
            return None
        rotation = np.linalg.solve(self.matrix, stored.matrix)
        target_axes, signs = io_orientation(nibabel.affines.from_matvec(rotation)).T
        axes = tuple(np.argsort(target_axes).tolist())
        reorientation = Reorientation(grid.shape, axes, tuple(bool(signs[axis] < 0) for axis in axes))
        return None if reorientation == Reorientation(grid.shape) else reorientation


def reorient(scan: Scan, reorientation: Reorientation) -> Scan:
    """Return a scan as if its file stored the voxels in the axis order of `reorientation`."""
    channels = np.empty((len(scan.channels), *reorientation.shape), scan.channels.dtype)
    for source, target in zip(scan.channels, channels, strict=True):
        target[...] = reorientation.view(scan.frame.restore(source))
    spacing_of_file_axis = dict(zip(scan.frame.axes, scan.properties["spacing"], strict=True))
    properties = {**scan.properties, "spacing": [spacing_of_file_axis[axis] for axis in reorientation.axes]}
    return replace(scan, channels=channels, properties=properties, frame=reorientation)


def axis_code(grid: Grid, reorientation: Reorientation) -> str:
    """Return the `Orientation.code` that an array on `grid` has after `reorientation`."""
    signs = np.where(reorientation.flips, -1, 1)
    return Orientation.from_matrix(grid.affine[:3, list(reorientation.axes)] * signs).code


def thick_axis(spacing: Sequence[float]) -> int | None:
    """Return the axis along which voxels are at least twice as long as along both others, if there is one."""
    _, second, largest = sorted(spacing)
    return list(spacing).index(largest) if largest >= _THICK_SLICE_RATIO * second else None


def find_training_orientation(
    plans: Mapping[str, Any], ending: str, model_folder: Path | None = None
) -> Orientation | None:
    """Read the orientation that a model's training images share from the headers that are at hand.

    Args:
        plans: The content of plans.json, which names the dataset and the reader.
        ending: The dataset's file ending.
        model_folder: A trained model. nnU-Net gave the masks in its validation folders their images' headers.

    Returns:
        The mean orientation. It is None if no header is at hand, if the axis order differs between them, or if the
        model's reader reorients each image by itself.
    """
    if plans.get("image_reader_writer") not in _READERS_THAT_KEEP_THE_ORDER:
        return None
    paths = _dataset_files(plans.get("dataset_name"), ending)
    if model_folder:
        paths += sorted(model_folder.glob(f"fold_*/validation/*{ending}"))
    orientations: list[Orientation] = []
    for grid in _sample_grids(paths, Reader(plans["image_reader_writer"])):
        orientation = Orientation.of(grid)
        if orientation is None or (orientations and not orientation.has_axis_order_of(orientations[0])):
            return None
        orientations.append(orientation)
    return Orientation.mean(orientations) if orientations else None


def _dataset_files(dataset_name: str | None, ending: str) -> list[Path]:
    """Return the raw training images or, failing that, the labels that nnU-Net copied while preprocessing."""
    for variable, pattern in (("nnUNet_raw", "imagesTr/*_0000"), ("nnUNet_preprocessed", "gt_segmentations/*")):
        root = os.environ.get(variable)
        if root and dataset_name and (paths := sorted(Path(root, dataset_name).glob(pattern + ending))):
            return paths
    return []


def _sample_grids(paths: Sequence[Path], reader: Reader) -> Iterator[Grid]:
    step = max(1, math.ceil(len(paths) / _MAX_HEADERS))
    for path in paths[::step]:
        try:
            yield reader.format.grid(path)
        except UserError:
            continue  # a damaged training image is no reason to stop a prediction
