"""The axis order that a model's training images are stored in, and how to bring a scan to it.

nnU-Net's default readers hand the network the voxels as the file stores them. A network that has seen only axial
storage then fails on the same scan stored sagittally, although the header of that file is valid.
"""

import math
import os
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from nibabel.nifti1 import Nifti1Header
from nibabel.orientations import aff2axcodes, io_orientation

from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import Grid, Reorientation
from nnunet_unc.io.nnunet.readers import Reader, Scan

Vector = tuple[float, float, float]

_READERS_THAT_KEEP_THE_ORDER = ("SimpleITKIO", "NibabelIO")
_MAX_HEADERS = 200
"""A larger dataset is judged by so many headers, evenly spread over its cases."""
_MAX_TILT_DEGREES = 55
"""It is above 45, so that a very oblique scan does not have its axes swapped for a few degrees more."""
_THICK_SLICE_RATIO = 2


@dataclass(frozen=True)
class Orientation:
    """The directions in which the axes of an array run, or their mean over a dataset.

    Attributes:
        z, y, x: The direction of each axis, as a unit vector in RAS coordinates.
        reversible: The numbers of the axes that run the opposite way in some of the dataset's images. Left and right
            often do. The network has seen both, so either will do.
    """

    z: Vector
    y: Vector
    x: Vector
    reversible: tuple[int, ...] = ()

    @classmethod
    def of(cls, grid: Grid) -> "Orientation | None":
        """Return the orientation in an image's header, or None if the header gives none."""
        header = grid.native
        if isinstance(header, Nifti1Header) and not header["sform_code"] and not header["qform_code"]:
            return None  # each reader then makes up another one
        return cls.from_matrix(grid.affine[:3, :3]) if grid.physical else None

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, reversible: tuple[int, ...] = ()) -> "Orientation":
        """Take the directions from the columns of a (3, 3) array, whatever their length."""
        z, y, x = (matrix / np.linalg.norm(matrix, axis=0)).T.round(6).tolist()
        return cls(tuple(z), tuple(y), tuple(x), reversible)

    @classmethod
    def shared_by(cls, images: Iterable["Orientation | None"]) -> "Orientation | None":
        """Return the mean orientation of images, with each axis running as it most commonly does.

        Returns None if there are no images, if one has no orientation, or if their axes are in different orders.
        """
        first = None
        aligned = []
        all_signs = []
        for image in images:
            first = first or image
            if image is None or first is None or (signs := image.signs_against(first)) is None:
                return None
            aligned.append(image.matrix * signs)
            all_signs.append(signs)
        if not aligned:
            return None
        reversible = tuple(axis for axis in range(3) if any(signs[axis] < 0 for signs in all_signs))
        return cls.from_matrix(np.mean(aligned, axis=0) * statistics.mode(all_signs), reversible)

    @property
    def matrix(self) -> np.ndarray:
        """The three directions as the columns of a (3, 3) array."""
        return np.array([self.z, self.y, self.x]).T

    @property
    def code(self) -> str:
        """Where x, y and z point most nearly, in nibabel's letters. Axial DICOM slices are "LPS"."""
        return "".join(aff2axcodes(from_matvec(self.matrix[:, ::-1])))

    def signs_against(self, other: "Orientation") -> tuple[int, ...] | None:
        """Return 1 for each axis that runs as in `other`, apart from a tilt, and -1 for each that runs against it.

        Returns None if the axes are in another order: they are then tilted too far, and also nearest to other axes
        of the body.
        """
        cosines = (self.matrix * other.matrix).sum(axis=0)
        if np.abs(cosines).min() > math.cos(math.radians(_MAX_TILT_DEGREES)):
            return tuple(np.sign(cosines).astype(int).tolist())
        body_axes, signs = io_orientation(from_matvec(self.matrix)).T
        other_body_axes, other_signs = io_orientation(from_matvec(other.matrix)).T
        if np.array_equal(body_axes, other_body_axes):
            return tuple((signs * other_signs).astype(int).tolist())
        return None

    def reorientation_of(self, grid: Grid) -> Reorientation | None:
        """Return the permutation and flips that bring an array on `grid` nearest to this orientation.

        Returns None if the array has this orientation already, or if its header gives none.
        """
        stored = Orientation.of(grid)
        if stored is None:
            return None
        signs = stored.signs_against(self)
        if signs and all(sign > 0 or axis in self.reversible for axis, sign in enumerate(signs)):
            return None
        target_axes, target_signs = io_orientation(from_matvec(np.linalg.solve(self.matrix, stored.matrix))).T
        axes = tuple(np.argsort(target_axes).tolist())
        reorientation = Reorientation(grid.shape, axes, tuple(bool(target_signs[axis] < 0) for axis in axes))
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
    """Read the orientation that a model's training images share from the headers that are available.

    Args:
        plans: The content of plans.json, which names the dataset and the reader.
        ending: The dataset's file ending.
        model_folder: A trained model. nnU-Net gave the masks in its validation folders their images' headers.

    Returns:
        The mean orientation. It is None if no header is available, if the images have their axes in different orders,
        or if the model's reader reorients each image by itself.
    """
    if plans.get("image_reader_writer") not in _READERS_THAT_KEEP_THE_ORDER:
        return None
    paths = _dataset_files(plans.get("dataset_name"), ending)
    if model_folder:
        paths += sorted(model_folder.glob(f"fold_*/validation/*{ending}"))
    return Orientation.shared_by(map(Orientation.of, _sample_grids(paths, Reader(plans["image_reader_writer"]))))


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
