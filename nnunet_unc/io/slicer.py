"""Masks as 3D Slicer saves them: NRRD files that may be cropped, name their segments, and have several layers.

The format is described under "Segmentation labelmap file format" in Slicer's developer guide. Slicer numbers segments
in the order in which they were made, so it is their names that say which label they are.
"""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.images import itk
from nnunet_unc.io.images.base import DAMAGED, require_finite
from nnunet_unc.io.images.grid import Grid, alignment, check_size, lattice_indices
from nnunet_unc.io.labels import LabelScheme

logger = logging.getLogger(__name__)
ENDINGS = (".nrrd", ".nhdr")
SEGMENTATION_ENDING = ".seg.nrrd"
POINTS_ENDING = ".mrk.json"
_FINDING_NAME = re.compile(r"(?P<label>.*): (?P<kind>doubtful|candidate) [0-9]+", re.DOTALL | re.IGNORECASE)
_DEFAULT_NAME = re.compile(r"(?:segment|label) ([0-9]+)")


def finding_name(label: str, number: int, *, is_candidate: bool) -> str:
    """Name the segment of a doubtful lesion, which counts as its label, or of a candidate, which does not count."""
    return f"{label}: {'candidate' if is_candidate else 'doubtful'} {number}"


@dataclass(frozen=True)
class Segment:
    """A named structure: the voxels of one layer that have one value.

    Before version 4.11, Slicer gave each segment a layer of its own and stated no value. `value` is then None.
    """

    name: str
    layer: int
    value: int | None
    tags: Mapping[str, str] = field(compare=False)

    @property
    def is_candidate(self) -> bool:
        """Whether it still has the name that `export` gives to a candidate, which is no part of the mask."""
        finding = _FINDING_NAME.fullmatch(self.name)
        return finding is not None and finding["kind"].lower() == "candidate"


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A NRRD mask on the whole grid of its case.

    Attributes:
        path: The file.
        layers: Its voxels, of shape (z, y, x, layers). Segments that overlap are in different layers.
        segments: The segments that the header names. A plain label map has none, and one layer.
    """

    path: Path
    layers: np.ndarray
    segments: list[Segment]

    @classmethod
    def read(cls, path: Path, like: Grid) -> "Segmentation":
        """Read a file that covers `like` or a part of it. What the file does not cover is background."""
        with wrap_read_errors(path, DAMAGED):
            header = itk.read_header(path)
            grid = header.grid
            segments = list(_segments(header.metadata))
            from_slicer = any(key.startswith("Segmentation_") for key in header.metadata) or bool(segments)
            if header.values_per_voxel > 1 and not segments:
                raise UserError(f"{path} holds several volumes or colours. Save the mask as one label map.")
            if any(not 0 <= segment.layer < header.values_per_voxel for segment in segments):
                raise ValueError("a segment lies in a layer that the file does not have")
            check_size((*like.shape, header.values_per_voxel), path)
            check_size((*grid.shape, header.values_per_voxel), path)
            layers = itk.read_voxels(path).reshape(*grid.shape, -1)
            require_finite(layers, path)
            if from_slicer and math.prod(grid.shape) == 1:  # how Slicer saves a segmentation that is empty
                return cls(path, np.zeros((*like.shape, layers.shape[-1]), layers.dtype), segments)
            return cls(path, _placed(layers, grid, like, may_overhang=from_slicer), segments)

    def foreground(self) -> np.ndarray:
        """Return where any segment but a candidate lies, as booleans of shape (z, y, x)."""
        layers = self.layers != 0
        for segment in self.segments:
            if segment.is_candidate:
                layers[..., segment.layer] &= ~self.voxels(segment)
        return np.asarray(layers.any(axis=-1))

    def label_map(self, labels: LabelScheme) -> np.ndarray:
        """Return the label values of dataset.json, as `labels.dtype` of shape (z, y, x).

        Where segments overlap, the label that comes later in dataset.json wins, as it does among nnU-Net's regions.
        """
        if not self.segments:
            return labels.validated(self.layers[..., 0], self.path)
        self._require_only_named_values()
        drawn = [segment for segment in self.segments if not segment.is_candidate and self.voxels(segment).any()]
        values = {segment: self._label_value(segment, labels) for segment in drawn}
        painting_order = [0, *labels.painted, *values.values()]
        label_map = np.zeros(self.layers.shape[:3], labels.dtype)
        for segment in sorted(drawn, key=lambda segment: painting_order.index(values[segment])):
            label_map[self.voxels(segment)] = values[segment]
        if not labels.regions:
            for segment in drawn:
                self._check_overlap(segment, label_map, values[segment])
        return label_map

    def voxels(self, segment: Segment) -> np.ndarray:
        """Return where one of `segments` lies, as booleans of shape (z, y, x)."""
        layer = self.layers[..., segment.layer]
        return layer != 0 if segment.value is None else layer == segment.value

    def _require_only_named_values(self) -> None:
        """Refuse voxels that belong to no segment, as after a script changed the voxels and kept the header."""
        for number in range(self.layers.shape[-1]):
            named = {segment.value for segment in self.segments if segment.layer == number}
            layer = self.layers[..., number]
            unnamed = set(np.unique(layer[layer != 0]).tolist()) - named
            if unnamed and None not in named:
                raise UserError(
                    f"{self.path} holds the value {min(unnamed):g}, which none of its segments has. "
                    "Save it again from Slicer, or as a plain label map."
                )

    def _label_value(self, segment: Segment, labels: LabelScheme) -> int:
        """Find the value of dataset.json that a segment stands for, and refuse to guess."""
        by_name = {"background": 0, **dict(zip(map(_plain, labels.names), labels.painted, strict=True))}
        if labels.ignore is not None:
            by_name["ignore"] = labels.ignore
        finding = _FINDING_NAME.fullmatch(segment.name)
        written = finding["label"] if finding else segment.name
        if written in labels.names:  # two labels may differ only in their capitals
            return labels.painted[labels.index(written)]
        name = _plain(written)
        for spelling in (name, re.sub(r" [0-9]+$", "", name)):  # "Lesion 2" is a second segment of the label "lesion"
            if spelling in by_name:
                return by_name[spelling]
        if len(self.segments) == 1 and len(labels.names) == 1:
            return labels.painted[0]
        default_name = _DEFAULT_NAME.fullmatch(name)
        if default_name and int(default_name[1]) == segment.value and segment.value in labels.allowed_values:
            return int(default_name[1])  # a label map that was opened in Slicer keeps its values
        raise UserError(
            f"{self.path} has a segment {segment.name!r}, which is none of the labels {', '.join(labels.names)}. "
            "Name each segment as its label in dataset.json, and name those that do not count 'background'."
        )

    def _check_overlap(self, segment: Segment, label_map: np.ndarray, value: int) -> None:
        """Report the voxels that a segment lost to another label, although the labels exclude each other."""
        lost = label_map[self.voxels(segment)] != value
        if value == 0 or not lost.any():
            return
        if lost.all():
            raise UserError(
                f"{self.path}: the segment {segment.name!r} lies wholly within labels that come later in dataset.json, "
                "and a voxel can have only one label. Subtract it from those segments in Slicer."
            )
        logger.warning(
            "%s: %d voxel(s) of the segment %r also belong to a later label of dataset.json, and count as that.",
            self.path,
            lost.sum(),
            segment.name,
        )


def read_segments(path: Path) -> list[Segment]:
    """Read only the segments that an image's header names."""
    return list(_segments(itk.read_header(path).metadata))


def _plain(name: str) -> str:
    """Return a name in lower case, with single spaces between its words and before a closing number."""
    return " ".join(re.sub(r"[_-]|(?<=[^0-9])(?=[0-9]+$)", " ", name).casefold().split())


def _segments(metadata: dict[str, str]) -> Iterator[Segment]:
    """Yield the segments that the fields SegmentN_... of a header describe."""
    numbers = {int(match[1]) for key in metadata if (match := re.fullmatch(r"Segment([0-9]+)_(ID|Name)", key))}
    for number in sorted(numbers):
        prefix = f"Segment{number}_"
        value = metadata.get(f"{prefix}LabelValue")
        yield Segment(
            name=metadata.get(f"{prefix}Name") or metadata.get(f"{prefix}ID", ""),
            layer=int(metadata.get(f"{prefix}Layer", number if value is None else 0)),
            value=None if value is None else int(value),
            tags=dict(re.findall(r"([^:|]+):([^|]*)", metadata.get(f"{prefix}Tags", ""))),
        )


def _placed(layers: np.ndarray, grid: Grid, like: Grid, *, may_overhang: bool) -> np.ndarray:
    """Put `layers` (z, y, x, layers), which lie on `grid`, on the grid `like`.

    Args:
        layers: The voxels of the file.
        grid: Their geometry.
        like: A grid with the same voxels, or with more of them around.
        may_overhang: Whether background may lie outside `like`, as it does after Slicer has padded a segment.
    """
    mapping = lattice_indices(grid, like)
    if mapping is not None and not _covers_exactly(mapping, grid, like):
        indices = np.argwhere(layers.any(axis=-1))
        targets = indices @ mapping[:3, :3].T + mapping[:3, 3]
        must_be_inside = targets if may_overhang else apply_affine(mapping, _ends(grid))
        if ((must_be_inside >= 0) & (must_be_inside < like.shape)).all():
            placed = np.zeros((*like.shape, layers.shape[-1]), layers.dtype)
            placed[tuple(targets.T)] = layers[tuple(indices.T)]
            return placed
    to_like = alignment(grid, like)  # which explains why, if the grids do not fit
    return np.stack([to_like.view(layer) for layer in np.moveaxis(layers, -1, 0)], axis=-1)


def _ends(grid: Grid) -> np.ndarray:
    """Return the indices, of shape (2, 3), of the first and the last voxel of a grid."""
    return np.array([(0, 0, 0), np.subtract(grid.shape, 1)])


def _covers_exactly(mapping: np.ndarray, grid: Grid, like: Grid) -> bool:
    """Tell whether `mapping` takes the voxels of `grid` to all of those of `like`."""
    ends = np.sort(apply_affine(mapping, _ends(grid)), axis=0)
    return np.array_equal(ends, _ends(like))
