"""The formats without a place in the patient: 3D TIFF stacks, and 2D pictures."""

import io
import re
import struct
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFile
import tifffile

from nnunet_unc.errors import DamagedFileError, UserError, wrap_read_errors
from nnunet_unc.io.files import read_json, write_json
from nnunet_unc.io.images.base import DAMAGED, ImageFormat, require_length
from nnunet_unc.io.images.grid import Grid, alignment, reverse_axes

_TIFF_ENDINGS = (".tif", ".tiff")
_PNG_END = b"IEND\xaeB`\x82"
_FULL = 255
"""The value of an opaque or white pixel, which is also that of the foreground in a binary picture."""


class TiffStack(ImageFormat):
    """The 3D files of Tiff3DIO. Their spacing has no unit, is kept in CASE.json, and is no part of their affine."""

    endings = _TIFF_ENDINGS

    @staticmethod
    def array_shape(path: Path) -> tuple[int, ...]:
        """Return the shape of the array in any TIFF file."""
        with wrap_read_errors(path, DAMAGED):
            _require_whole_tiff(path)  # or a stack that lost its last pages would pass for a smaller one
            with tifffile.TiffFile(path) as file:
                return tuple(file.series[0].shape)

    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        _write_tiff(path, array)
        write_json(self.sidecars(path)[0], {"spacing": grid.native})

    def sidecars(self, path: Path) -> list[Path]:
        return [path.with_suffix(".json")]

    def companions(self, path: Path) -> list[Path]:
        """A mask's spacing is in the JSON file of its own name, and an image's in that without the channel number."""
        without_channel = path.with_name(re.sub(r"_[0-9]{4}$", "", path.stem) + ".json")
        for candidate in [*self.sidecars(path), without_channel]:
            if candidate.is_file():
                return [candidate]
        return []

    def _grid(self, path: Path) -> Grid:
        shape = self.array_shape(path)
        if len(shape) != 3:
            raise UserError(f"{path} has shape {shape}, but this model's reader takes 3D stacks. Save it as one.")
        spacing = [1, 1, 1]
        for companion in self.companions(path):
            with wrap_read_errors(companion, 'Make it hold {"spacing": [z, y, x]}.'):
                spacing = read_json(companion)["spacing"]
        return Grid(shape, reverse_axes(np.eye(4)), False, path, native=spacing)

    def _read(self, path: Path) -> np.ndarray:
        return tifffile.imread(path)


class Picture(ImageFormat):
    """The 2D files of NaturalImage2DIO. Their maps are TIFF files, since PNG and BMP hold no floating-point numbers."""

    endings = (".png", ".bmp", *_TIFF_ENDINGS)
    colour = True

    def read_grey(self, path: Path, like: Grid) -> np.ndarray:
        alignment(self.grid(path), like)
        with wrap_read_errors(path, DAMAGED), PIL.Image.open(path) as picture:
            return np.asarray(picture.convert("F"))[None]

    def write(self, path: Path, array: np.ndarray, grid: Grid, note: str = "") -> None:
        if path.suffix.lower() in _TIFF_ENDINGS:
            _write_tiff(path, array[0])
            return
        content = io.BytesIO()  # Pillow overlooks a write to a file that is cut short
        PIL.Image.fromarray(np.ascontiguousarray(array[0])).save(content, path.suffix.removeprefix("."))
        path.write_bytes(content.getbuffer())

    def map_ending(self, ending: str) -> str:
        return ".tif"

    def _grid(self, path: Path) -> Grid:
        with PIL.Image.open(path) as picture:
            _require_whole_picture(path, picture.format)
            if picture.format == "TIFF" and len(TiffStack.array_shape(path)) > 2 and len(picture.getbands()) == 1:
                raise UserError(f"{path} is a stack, but this model's reader takes 2D pictures. Save each on its own.")
            return Grid((1, picture.height, picture.width), reverse_axes(np.eye(4)), False, path)

    def _read(self, path: Path) -> np.ndarray:
        with PIL.Image.open(path) as picture:
            return _one_value_per_pixel(picture, path)[None]


def _one_value_per_pixel(picture: PIL.ImageFile.ImageFile, path: Path) -> np.ndarray:
    """Return the values (y, x) of a mask or map, however a painting program saved them."""
    if picture.mode == "1":
        return (np.asarray(picture) != 0).astype(np.uint8)
    if picture.mode == "P" and _indices_are_labels(picture):
        return np.asarray(picture)
    if picture.mode != "P" and len(picture.getbands()) == 1:
        return np.asarray(picture)
    if any(";16" in str(arguments) for *_, arguments in picture.tile):  # Pillow would keep only the upper eight bits
        raise UserError(f"{path} has several channels of 16 bits. Save the mask with one grey channel.")
    return _painted_values(np.asarray(picture.convert("RGBA")), path)


def _indices_are_labels(picture: PIL.Image.Image) -> bool:
    """Tell a label map with a colour table from a picture that was saved with a palette only to make it small.

    The former has colours in its palette, and only its background, the index 0, can be black or transparent.
    """
    rgba = np.asarray(picture.convert("RGBA"))
    looks_empty = (rgba[..., 3] == 0) | ~rgba[..., :3].any(axis=-1)
    palette = np.array(picture.getpalette()).reshape(-1, 3)
    return not _is_grey(palette) and not np.asarray(picture)[looks_empty].any()


def _painted_values(rgba: np.ndarray, path: Path) -> np.ndarray:
    """Reduce a mask of shape (y, x, 4) to its grey values or, if it has one colour, to the painted shape."""
    colours = rgba[..., :3]
    alpha = rgba[..., 3]
    if not alpha.any() and not _is_flat(colours.reshape(-1, 3)):  # the alpha channel was never filled in
        alpha = np.full_like(alpha, _FULL)
    visible = alpha > 0
    shown = colours[visible]
    if _is_grey(shown):
        is_black_or_white_paint = _is_flat(shown) and np.isin(shown[:1], (0, _FULL)).all()
        if is_black_or_white_paint and (alpha < _FULL).any():
            return alpha
        return np.where(visible, colours[..., 0], 0)
    painted = visible & colours.any(axis=-1)
    if not _is_flat(rgba[painted]):
        raise UserError(
            f"{path} is painted in several colours, or with soft edges. Save the label values in one grey channel."
        )
    return np.where(painted, _FULL, 0).astype(np.uint8)


def _is_grey(colours: np.ndarray) -> bool:
    """Tell whether all of `colours` (pixels, 3) have as much red as green and blue."""
    return bool((colours == colours[:, :1]).all())


def _is_flat(colours: np.ndarray) -> bool:
    """Tell whether all of `colours` (pixels, channels) are the same."""
    return bool((colours == colours[:1]).all())


def _write_tiff(path: Path, array: np.ndarray) -> None:
    content = io.BytesIO()
    tifffile.imwrite(content, array, compression="zlib", photometric="minisblack")
    path.write_bytes(content.getbuffer())


def _require_whole_picture(path: Path, kind: str | None) -> None:
    """Refuse a file that lost its end. Pillow notices that only if pixels are missing. `kind` is Pillow's format."""
    if kind == "TIFF":
        _require_whole_tiff(path)
    elif kind == "PNG" and _PNG_END not in path.read_bytes():
        raise DamagedFileError(f"{path} is truncated: it lacks the end of a PNG file. Copy or export it again.")
    elif kind == "BMP":
        with path.open("rb") as file:
            (stated_size,) = struct.unpack("<2xI", file.read(6))
        require_length(path, path.stat().st_size, stated_size)


def _require_whole_tiff(path: Path) -> None:
    """Refuse a TIFF file that lacks pages or pixels. tifffile only logs that, and returns what is there."""
    with tifffile.TiffFile(path) as file:
        size = file.filehandle.size
        for page in file.pages:
            ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)]
            require_length(path, size, max(ends))
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):  # the last page points to none
            raise DamagedFileError(f"{path} is truncated: its last pages are missing. Copy or export it again.")
