"""The voxels that the review page shows. templates/review/viewer/pictures.js decompresses them.

They are compressed into scripts, since a page that is opened from disk can load no other data.
"""

import base64
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from nnunet_unc.io.images.grid import Reorientation
from nnunet_unc.io.images.planes import grey_window
from nnunet_unc.lesions.boxed_map import BoxedMap

VOXELS_PER_FILE = 2**23
_GREY_LEVELS = 2**16
_LEVELS_PER_WINDOW = 2**12


@dataclass(frozen=True)
class PictureWriter:
    """Writes the volumes of one case. Each method takes one (z, y, x) and returns what the page needs to load them.

    A file is named by a hash of its content, so a page that is still open cannot load the pictures of a later build.

    Attributes:
        folder: where the files go.
        case: the case's name. It enters the hash, so that no two workers write the same file.
        frame: turns the case's arrays into the orientation in which they are shown.
    """

    folder: Path
    case: str
    frame: Reorientation

    def image(self, values: np.ndarray) -> dict[str, Any]:
        """Write an image in 16 bits, with its default `window`. An intensity is `offset` + `step` x the number.

        Whole numbers that fit are kept exactly. Others get 4,096 levels within the default window, and are clipped
        only far outside it.
        """
        low, high = grey_window(values)
        lowest = float(np.fmin.reduce(values, axis=None))
        step = 1.0
        if values.dtype.kind == "f" or float(values.max()) - lowest >= _GREY_LEVELS:
            step = (high - low) / _LEVELS_PER_WINDOW
            lowest = float(np.fmax(lowest, low - step * _GREY_LEVELS / 4))
        stored = _quantize(values, offset=lowest, step=step, dtype=np.uint16)
        return self.numbers(BoxedMap.whole(stored)) | {"offset": lowest, "step": step, "window": [low, high]}

    def map(self, boxed: BoxedMap, top: float) -> dict[str, Any]:
        """Write a map whose values lie between 0 and `top` in 8 bits."""
        step = top / 255
        if boxed.outside >= step / 2:
            boxed = BoxedMap.whole(boxed.dense())
        boxed = boxed.cropped_to(boxed.values >= step / 2)
        stored = _quantize(boxed.values, offset=0, step=step, dtype=np.uint8)
        return self._write_box(replace(boxed, values=stored)) | {"top": top}

    def numbers(self, boxed: BoxedMap) -> dict[str, Any]:
        """Write unsigned whole numbers that are 0 outside their box. Only the smallest such box is kept."""
        return self._write_box(boxed.tightened())

    def _write_box(self, boxed: BoxedMap) -> dict[str, Any]:
        shown = replace(self.frame, full_shape=boxed.values.shape).view(boxed.values)
        voxels = np.ascontiguousarray(shown, shown.dtype.newbyteorder("<")).ravel()
        origin = [
            boxed.shape[axis] - boxed.box[axis].stop if is_flipped else boxed.box[axis].start
            for axis, is_flipped in zip(self.frame.axes, self.frame.flips, strict=True)
        ]
        starts = range(0, len(voxels), VOXELS_PER_FILE)
        return {
            "origin": [int(index) for index in origin],
            "shape": shown.shape,
            "bytesPerVoxel": voxels.itemsize,
            "files": [self._write(voxels[start : start + VOXELS_PER_FILE]) for start in starts],
        }

    def _write(self, voxels: np.ndarray) -> str:
        """All the lowest bytes come first, then the next ones, which compresses better than voxel by voxel."""
        content = voxels.view(np.uint8).reshape(len(voxels), -1).T.tobytes()
        checksum = hashlib.sha256(ascii(self.case).encode())
        checksum.update(content)
        name = checksum.hexdigest()[:20]
        compressed = base64.b64encode(isal_zlib.compress(content, 1))
        (self.folder / f"{name}.js").write_bytes(b'document.currentScript.receive({"bytes": "' + compressed + b'"});\n')
        return name


def _quantize(values: np.ndarray, *, offset: float, step: float, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """Round (values - offset) / step to the nearest number of `dtype`. NaN becomes 0."""
    scaled = np.subtract(values, offset, dtype=np.result_type(values, np.float32))
    np.fmax(scaled, 0, out=scaled)
    np.minimum(scaled, np.iinfo(dtype).max * step, out=scaled)
    scaled /= step
    return np.rint(scaled, out=scaled).astype(dtype)
