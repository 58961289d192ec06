"""The review page's pictures: for each lesion three planes of bytes, which the page colours as the reader chooses."""

import base64
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from isal import isal_zlib

from nnunet_unc.io.grid import Grid, to_canonical
from nnunet_unc.io.planes import PLANES, Plane, grey_window
from nnunet_unc.lesions.components import Components

ITEMS_PER_FILE = 100
_FIELD_VOXELS = 64  # the least that is shown, along the finest axis
_MAX_PIXELS, _OVERVIEW_PIXELS = 192, 96
_SELECTED, _OTHER = 2, 1


def _pack(array: np.ndarray) -> str:
    return base64.b64encode(isal_zlib.compress(np.ascontiguousarray(array, np.uint8), 1)).decode()


def _to_bytes(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.nan_to_num((values.astype(np.float32) - low) * (255 / (high - low)) + 0.5).clip(0, 255).astype(np.uint8)


def focus_points(components: Components, grid: Grid) -> np.ndarray:
    """(components, 3): each one's voxel nearest to its centroid, which itself may lie outside a curved lesion."""
    coordinates, which = components.coordinates(), components.numbers - 1
    offsets = coordinates - np.array([components.means(axis) for axis in coordinates])[:, which]
    order = np.lexsort((((offsets * grid.spacing[:, None]) ** 2).sum(axis=0), which))
    return coordinates[:, order[np.cumsum(components.sizes) - components.sizes]].T


class Cropper:
    """Cuts pictures from one case. `layers` maps a name to a map and the value at the top of its colour bar."""

    def __init__(
        self, grid: Grid, image: np.ndarray, mask: np.ndarray, layers: Mapping[str, tuple[np.ndarray, float]]
    ) -> None:
        self._grid, self._frame = grid, to_canonical(grid)
        self._spacing = grid.spacing[list(self._frame.axes)]
        scaled = [(image, *grey_window(image)), *((values, 0, top) for values, top in layers.values())]
        self._layers = [(self._frame.view(values), low, high) for values, low, high in scaled]
        self._mask = self._frame.view(mask)
        self._axes = [axis for axis in range(3) if min(np.delete(self._frame.shape, axis)) > 1] or [0]
        self._overview_axis = Plane.sharpest(grid).axis if len(self._axes) == 3 else self._axes[0]

    def _upright(self, coordinates: np.ndarray) -> np.ndarray:
        """(3, points) on the grid, in the upright frame."""
        turned, last = coordinates[list(self._frame.axes)], np.array(self._frame.shape)[:, None] - 1
        return np.where(np.array(self._frame.flips)[:, None], last - turned, turned)

    def scripts(self, components: Components, name: str) -> Iterator[tuple[str, bytes]]:
        """Script files with `ITEMS_PER_FILE` components each. A page opened from disk can load no other data."""
        numbers = self._frame.view(components.volume())
        by_component = self._upright(components.coordinates())[:, np.argsort(components.numbers, kind="stable")]
        starts = np.cumsum(components.sizes) - components.sizes
        focus = self._upright(focus_points(components, self._grid).T).T
        for file, first in enumerate(range(0, len(components), ITEMS_PER_FILE)):
            items = []
            for index in range(first, min(first + ITEMS_PER_FILE, len(components))):
                voxels = by_component[:, starts[index] : starts[index] + components.sizes[index]]
                box = self._box(voxels.min(axis=1), voxels.max(axis=1) + 1)
                items.append([self._plane(axis, focus[index], box, numbers, index + 1) for axis in self._axes])
            slices = {
                plane["slice"] for plane in itertools.chain(*items) if plane["name"] == self._name(self._overview_axis)
            }
            content = {"items": items, "overviews": {index: self._overview(index) for index in slices}}
            yield f"{name}-{file}.js", f'pictures("{name}-{file}", {json.dumps(content)});\n'.encode()

    def _name(self, axis: int) -> str:
        return PLANES[axis] if self._grid.physical else ("xy", "xz", "yz")[axis]

    def _box(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """(3, 2): about a cube in millimetres around a lesion, moved to lie within the image."""
        shape = np.array(self._frame.shape)
        field = max(
            _FIELD_VOXELS * self._spacing[shape > 1].min(initial=np.inf), 1.4 * ((high - low) * self._spacing).max()
        )
        size = np.minimum(np.ceil(field / self._spacing), shape).astype(int)
        start = ((low + high - size) // 2).clip(0, shape - size)
        return np.stack([start, start + size], axis=1)

    def _geometry(self, axis: int, box: np.ndarray, pixels: int) -> tuple[list[slice], dict[str, Any]]:
        edges = np.delete(box, axis, axis=0).tolist()
        window = [slice(start, stop, math.ceil((stop - start) / pixels)) for start, stop in edges]
        plane = Plane(self._grid, axis)
        return window, {
            "name": self._name(axis),
            "sides": plane.sides,
            "edges": edges,
            "shape": [len(range(part.start, part.stop, part.step)) for part in window],
            "pixel": [size * part.step for size, part in zip(plane.pixel_size, window, strict=True)],
        }

    def _plane(self, axis: int, focus: np.ndarray, box: np.ndarray, numbers: np.ndarray, number: int) -> dict[str, Any]:
        window, geometry = self._geometry(axis, box, _MAX_PIXELS)
        index = (*window[:axis], focus[axis], *window[axis:])
        outline = np.where(numbers[index] == number, _SELECTED, _OTHER * self._mask[index])
        layers = [_to_bytes(values[index], low, high) for values, low, high in self._layers]
        return {**geometry, "slice": int(focus[axis]), "bytes": _pack(np.stack([outline, *layers]))}

    def _overview(self, position: int) -> dict[str, Any]:
        axis = self._overview_axis
        window, geometry = self._geometry(axis, np.array([(0, size) for size in self._frame.shape]), _OVERVIEW_PIXELS)
        image, low, high = self._layers[0]
        return {**geometry, "bytes": _pack(_to_bytes(np.moveaxis(image, axis, 0)[position][tuple(window)], low, high))}
