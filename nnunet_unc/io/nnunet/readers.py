"""nnU-Net's image readers, which decide the axis order that a network sees and that stock .npz files have."""

import importlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from nnunet_unc.errors import UserError
from nnunet_unc.io.images.base import ImageFormat, require_finite
from nnunet_unc.io.images.bias import BiasCorrection
from nnunet_unc.io.images.grid import Grid, Reorientation, alignment, reverse_axes, to_orientation
from nnunet_unc.io.images.itk import ItkGeometry, itk_grid
from nnunet_unc.io.images.medical import Itk, Nibabel
from nnunet_unc.io.images.pictures import Picture, TiffStack
from nnunet_unc.io.images.volume import Volume

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _StockReader:
    """The module of nnunetv2.imageio that defines a reader, and the format of its files."""

    module: str
    format: ImageFormat


_STOCK = {
    "SimpleITKIO": _StockReader("simpleitk_reader_writer", Itk()),
    "SimpleITKIOWithReorient": _StockReader("simpleitk_reader_writer", Itk()),
    "NibabelIO": _StockReader("nibabel_reader_writer", Nibabel()),
    "NibabelIOWithReorient": _StockReader("nibabel_reader_writer", Nibabel()),
    "Tiff3DIO": _StockReader("tif_reader_writer", TiffStack()),
    "NaturalImage2DIO": _StockReader("natural_image_reader_writer", Picture()),
}
_PREFERRED = {".nii": "NibabelIO", ".tif": "NaturalImage2DIO"}
"""The endings for which nnU-Net's planner does not try the readers in the order above."""


@dataclass(frozen=True)
class Scan:
    """The channels of a case as nnU-Net's reader gives them to the network.

    Attributes:
        channels: The voxels, as float32 of shape (channels, z, y, x) in the reader's axis order.
        properties: What the reader returns with them, such as their "spacing".
        grid: The geometry of the first channel's file.
        frame: The reorientation from the axis order of that file to the reader's.
    """

    channels: np.ndarray
    properties: dict[str, Any]
    grid: Grid
    frame: Reorientation

    def volumes(self) -> list[Volume]:
        """Return each channel in the axis order of the first file."""
        return [Volume(self.frame.restore(channel), self.grid) for channel in self.channels]


@dataclass(frozen=True)
class Reader:
    """One of nnU-Net's reader classes, or a subclass that is installed in nnunetv2.imageio.

    Attributes:
        name: The name of the class, as plans.json gives it.
    """

    name: str

    @classmethod
    def all_for_ending(cls, ending: str) -> list["Reader"]:
        """List the stock readers that can read files with this ending, with the one that nnU-Net prefers first."""
        names = [name for name, stock in _STOCK.items() if ending.lower().endswith(stock.format.endings)]
        if ending in _PREFERRED:
            names.insert(0, _PREFERRED[ending])
        return [cls(name) for name in dict.fromkeys(names)]

    @cached_property
    def format(self) -> ImageFormat:
        """The format of this reader's files. For a subclass, it is that of the stock reader that it derives from."""
        if self.name in _STOCK:
            return _STOCK[self.name].format
        for base in getattr(self._class, "__mro__", ()):
            if base.__name__ in _STOCK:
                return _STOCK[base.__name__].format
        raise UserError(
            f"The plans name the image reader {self.name!r}. Use one of {', '.join(_STOCK)}, or install a subclass "
            "of one in nnunetv2.imageio."
        )

    def read(self, files: Sequence[Path], bias: BiasCorrection | None = None) -> Scan:
        """Read a case. Later channels are aligned to the first by their headers.

        Args:
            files: The files in channel order.
            bias: The correction to apply to those of its channels that have not had it yet.
        """
        scans = []
        for channel, path in enumerate(files):
            is_corrected = bias is not None and channel in bias.channels
            scans.append(self._read_file(path, bias if is_corrected else None))
        first, *others = scans
        if not others:
            return first
        channels = list(first.channels)
        for scan in others:
            channels += [first.frame.view(volume.aligned_to(first.grid).voxels) for volume in scan.volumes()]
        return replace(first, channels=np.stack(channels))

    def frame(self, grid: Grid) -> Reorientation:
        """Find the reorientation from the axis order of the file behind `grid` to this reader's.

        For a stock reader that follows from the header, unless it leaves open which affine the reader takes.
        """
        reorients = self.name.endswith("WithReorient")
        if self.name in _STOCK and not (reorients and grid.physical):
            return Reorientation(grid.shape)
        if self.name == "NibabelIOWithReorient":
            return to_orientation(grid, "SAR")
        if self.name == "SimpleITKIOWithReorient" and not grid.other_affines:
            return _itk_to_ras(grid)
        return self._read_file(grid.path).frame

    @cached_property
    def _class(self) -> Any:
        """The reader class, or None if it is not installed."""
        if self.name in _STOCK:
            return getattr(importlib.import_module(f"nnunetv2.imageio.{_STOCK[self.name].module}"), self.name)
        from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name

        try:
            return recursive_find_reader_writer_by_name(self.name)
        except RuntimeError:
            return None

    def _read_file(self, path: Path, bias: BiasCorrection | None = None) -> Scan:
        grid = self.format.grid(path)
        if grid.voxel_size is not None:
            logger.warning(
                "%s states a voxel size (pixdim) that its sform does not have. As in nnU-Net, the voxel size counts "
                "for resampling and volumes. If it is the wrong one, correct the header.",
                path,
            )
        with self.format.opened(path) as opened:
            stored = self.format.reader_grid(opened, grid)
            channels, properties = self._class().read_images([str(opened)])
        require_finite(channels, path)
        frame = _frame_of(stored, channels.shape[1:], properties)
        if bias and bias.is_due(grid.note, path):  # in the file's own order, exactly as `correct-bias` does it
            channels = frame.view(bias.apply(frame.restore(channels[0]), grid.spacing, path))[None]
        return Scan(channels, properties, grid, frame)


def _frame_of(stored: Grid, shape: tuple[int, ...], properties: dict[str, Any]) -> Reorientation:
    """Work out how a reader reoriented a file, from the `shape` (z, y, x) and the `properties` that it returned."""
    if geometry := properties.get("sitk_stuff"):
        seen = itk_grid(shape, geometry["spacing"], geometry["origin"], geometry["direction"], stored.path)
        return alignment(stored, seen)
    affines = properties.get("nibabel_stuff", {})
    if "reoriented_affine" in affines:  # both affines are in the header's unit, whereas a grid is in millimetres
        original = replace(stored, affine=reverse_axes(affines["original_affine"]))
        return alignment(original, replace(stored, shape=shape, affine=reverse_axes(affines["reoriented_affine"])))
    return alignment(stored, replace(stored, shape=shape))


def _itk_to_ras(grid: Grid) -> Reorientation:
    """Find how ITK reorients an image to RAS, by reorienting a few voxels. For oblique axes nibabel may differ."""
    sample = replace(grid, shape=(2, 3, 4))
    image = sitk.DICOMOrient(ItkGeometry.of(grid).image(np.zeros(sample.shape, np.uint8)), "RAS")
    seen = itk_grid(image.GetSize()[::-1], image.GetSpacing(), image.GetOrigin(), image.GetDirection(), grid.path)
    return replace(alignment(sample, seen), full_shape=grid.shape)
