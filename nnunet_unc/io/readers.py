"""nnU-Net's image readers, which decide the axis order that a network sees and that stock .npz files have."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io import formats
from nnunet_unc.io.bias import BiasCorrection
from nnunet_unc.io.grid import Grid, Reorientation, alignment
from nnunet_unc.io.volume import Volume

_STOCK: dict[str, tuple[str, formats.ImageFormat]] = {
    "SimpleITKIO": ("simpleitk", formats.Itk()),
    "SimpleITKIOWithReorient": ("simpleitk", formats.Itk()),
    "NibabelIO": ("nibabel", formats.Nibabel()),
    "NibabelIOWithReorient": ("nibabel", formats.Nibabel()),
    "Tiff3DIO": ("tif", formats.TiffStack()),
    "NaturalImage2DIO": ("natural_image", formats.Picture()),
}
_PREFERRED = {".nii": "NibabelIO", ".tif": "NaturalImage2DIO"}


@dataclass(frozen=True)
class Scan:
    """A case's channels as nnU-Net reads them. `frame` shows an array on the file's `grid` in that order."""

    channels: np.ndarray
    properties: dict[str, Any]
    grid: Grid
    frame: Reorientation

    def volumes(self) -> list[Volume]:
        """Return each channel in the axis order of the first file."""
        return [Volume(self.frame.restore(channel), self.grid) for channel in self.channels]


@dataclass(frozen=True)
class Reader:
    name: str

    @classmethod
    def all_for_ending(cls, ending: str) -> list["Reader"]:
        """List the stock readers that can read files with this ending, with the one that nnU-Net prefers first."""
        names = [name for name, (_, image_format) in _STOCK.items() if ending.lower().endswith(image_format.endings)]
        if ending in _PREFERRED:
            names.insert(0, _PREFERRED[ending])
        return [cls(name) for name in dict.fromkeys(names)]

    @cached_property
    def _class(self) -> Any:
        if self.name in _STOCK:
            return getattr(importlib.import_module(f"nnunetv2.imageio.{_STOCK[self.name][0]}_reader_writer"), self.name)
        from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name

        try:
            return recursive_find_reader_writer_by_name(self.name)
        except RuntimeError:
            return None

    @cached_property
    def format(self) -> formats.ImageFormat:
        names = [self.name] if self.name in _STOCK else [base.__name__ for base in getattr(self._class, "__mro__", ())]
        for name in names:
            if name in _STOCK:
                return _STOCK[name][1]
        raise UserError(
            f"The plans name the image reader {self.name!r}. Use one of {', '.join(_STOCK)}, or install a subclass "
            "of one in nnunetv2.imageio."
        )

    def read(self, files: Sequence[Path], bias: BiasCorrection | None = None) -> Scan:
        """Read a case, with `bias` corrected where that is still due. Channels are aligned to the first by header."""
        first, *others = (
            self._read_one(path, bias if bias and n in bias.channels else None) for n, path in enumerate(files)
        )
        channels = [first.channels]
        for scan in others:
            to_first = alignment(scan.grid, first.grid)
            channels.append(np.stack([first.frame.view(to_first.view(scan.frame.restore(c))) for c in scan.channels]))
        return replace(first, channels=np.concatenate(channels)) if len(channels) > 1 else first

    def frame(self, grid: Grid) -> Reorientation:
        """How this reader orders the axes of the file behind `grid`."""
        if self.name in _STOCK and not self.name.endswith("WithReorient"):
            return Reorientation(grid.shape)
        return self._read_one(grid.path).frame

    def _read_one(self, path: Path, bias: BiasCorrection | None = None) -> Scan:
        grid = self.format.grid(path)
        with self.format.opened(path) as safe:
            channels, properties = self._class().read_images([str(safe)])
        if not np.isfinite(channels).all():
            raise UserError(f"{path} holds NaN or infinite values. Replace them, usually by 0.")
        seen = replace(grid, shape=channels.shape[1:])
        if itk := properties.get("sitk_stuff"):
            seen = formats.itk_grid(seen.shape, itk["spacing"], itk["origin"], itk["direction"], path)
        elif (affine := properties.get("nibabel_stuff", {}).get("reoriented_affine")) is not None:
            seen = replace(seen, affine=formats.nibabel_affine(affine, grid.native))
        frame = alignment(grid, seen)
        if bias and bias.is_due(grid.note, path):  # in the file's own order, exactly as `correct-bias` does it
            channels = frame.view(bias.apply(frame.restore(channels[0]), grid.spacing, path))[None]
        return Scan(channels, properties, grid, frame)
