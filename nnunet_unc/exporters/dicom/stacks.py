"""The DICOM images below a folder, sorted by their headers into stacks of parallel slices."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.misc import is_dicom

from nnunet_unc.errors import UserError, cause_of
from nnunet_unc.io.images.grid import LPS_TO_RAS

logger = logging.getLogger(__name__)
_DERIVED_MODALITIES = ("SEG", "RTDOSE")
_IDENTITY = ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID", "SeriesInstanceUID")
_SAME_STEP_MM = 1e-4
_SAME_POSITION_DECIMALS = 2


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice: a file, or one frame of a file that has several.

    Attributes:
        path: Its file.
        index: Its place among the frames of that file, from 0.
        position: (3,) the centre of its first pixel, in RAS millimetres.
        steps: (2, 3) the way to the next row and to the next column, in RAS millimetres.
    """

    path: Path
    index: int
    position: np.ndarray
    steps: np.ndarray


@dataclass(frozen=True, eq=False)
class Stack:
    """Parallel slices of one series, each in a place of its own. A series of several echoes or times has several.

    Attributes:
        series: What tells its series from every other.
        description: The series' number and description, for messages.
        shape: The rows and columns of a slice.
        frames: The slices, in order along their normal.
    """

    series: tuple[str, ...]
    description: str
    shape: tuple[int, int]
    frames: list[Frame]

    @property
    def steps(self) -> np.ndarray:
        """The way to the next row and to the next column, of shape (2, 3), in RAS millimetres."""
        return self.frames[0].steps

    @cached_property
    def normal(self) -> np.ndarray:
        """The unit vector (3,) across the slices."""
        return _normal(self.steps)

    @cached_property
    def positions(self) -> np.ndarray:
        """The centre of each slice's first pixel, of shape (slices, 3), in RAS millimetres."""
        return np.array([frame.position for frame in self.frames])

    @cached_property
    def centre(self) -> np.ndarray:
        """The middle (3,) of the stack, in RAS millimetres."""
        return self.positions[[0, -1]].mean(axis=0) + (np.array(self.shape) - 1) / 2 @ self.steps

    def __str__(self) -> str:
        return f"the series {self.description} in {self.frames[0].path.parent}"


def frame_attribute(header: pydicom.Dataset, index: int, group: str, keyword: str) -> Any:
    """Look up an attribute of a frame, or return None.

    An enhanced file keeps it in the functional `group` of that frame or in the shared one; other files at the top.
    """
    per_frame = header.get("PerFrameFunctionalGroupsSequence")
    holders = [per_frame[index]] if per_frame else []
    for holder in [*holders, *header.get("SharedFunctionalGroupsSequence", [])]:
        if holder.get(group) and keyword in holder.get(group)[0]:
            return holder.get(group)[0].get(keyword)
    return header.get(keyword)


def find_stacks(folder: Path) -> list[Stack]:
    """Read the header of every DICOM file below a folder, whatever its name, and sort the images into stacks.

    Files that are not DICOM, or not images with a position, are passed over. So is a second copy of an image.
    """
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Check --source.")
    groups: dict[tuple[Any, ...], _Group] = {}
    for path in _files_below(folder):
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True) if is_dicom(path) else pydicom.Dataset()
            if frames := _frames(header, path):
                series = _series_identity(header, path)
                # A SEG can refer to the frames of only one multi-frame file, so each of those is a stack of its own.
                own_file = (header.get("SOPInstanceUID") or path) if len(frames) > 1 else None
                key = (series, header.Rows, header.Columns, own_file)
                groups.setdefault(key, _Group(series, header)).add(header, frames)
        except Exception as error:  # pydicom raises many kinds on a damaged file
            logger.warning("%s is left out, since it cannot be read (%s).", path, cause_of(error))
    if not groups:
        raise UserError(f"{folder} and its subfolders hold no DICOM image with a position. Check --source.")
    return [stack for group in groups.values() for stack in group.stacks()]


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the files in sorted order. Links to folders are followed, each folder once."""
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        if Path(parent).resolve() in visited:
            subfolders.clear()
            continue
        visited.add(Path(parent).resolve())
        subfolders.sort()
        yield from (path for name in sorted(names) if (path := Path(parent, name)).is_file())


def _frames(header: pydicom.Dataset, path: Path) -> list[Frame]:
    """List a file's frames. There are none unless it is an acquired image, and each frame has a position."""
    count = int(header.get("NumberOfFrames") or 1)
    if header.get("Modality") in _DERIVED_MODALITIES or not header.get("Rows"):
        return []
    if count > 1 and not header.get("PerFrameFunctionalGroupsSequence"):
        return []
    frames = []
    for index in range(count):
        position = frame_attribute(header, index, "PlanePositionSequence", "ImagePositionPatient")
        cosines = frame_attribute(header, index, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = frame_attribute(header, index, "PixelMeasuresSequence", "PixelSpacing")
        if not (position and cosines and spacing):
            return []
        along_row, along_column = np.array(cosines, float).reshape(2, 3)
        steps = np.array([along_column * float(spacing[0]), along_row * float(spacing[1])])
        to_ras = LPS_TO_RAS[:3, :3]
        frame = Frame(path, index, np.array(position, float) @ to_ras, steps @ to_ras)
        if not (np.isfinite(frame.position).all() and np.linalg.norm(np.cross(*steps)) > 0):
            raise ValueError("its position, orientation or pixel spacing is not usable")
        frames.append(frame)
    return frames


def _series_identity(header: pydicom.Dataset, path: Path) -> tuple[str, ...]:
    """An anonymiser may have emptied the UID of the series. Its folder, number and description then stand in."""
    identity = [header.get(keyword, "") for keyword in _IDENTITY]
    if not header.get("SeriesInstanceUID"):
        identity += [path.parent, header.get("SeriesNumber"), header.get("SeriesDescription")]
    return tuple(map(str, identity))


def _normal(steps: np.ndarray) -> np.ndarray:
    normal = np.cross(steps[1], steps[0])
    return normal / np.linalg.norm(normal)


class _Group:
    """Gathers the frames of one series that have one size."""

    def __init__(self, series: tuple[str, ...], header: pydicom.Dataset) -> None:
        self._series = series
        self._shape = (int(header.Rows), int(header.Columns))
        words = [str(header.get(keyword) or "") for keyword in ("SeriesNumber", "SeriesDescription")]
        self._description = repr(" ".join(words).strip())
        self._instances: dict[Any, tuple[int, list[Frame]]] = {}

    def add(self, header: pydicom.Dataset, frames: list[Frame]) -> None:
        """Take in the frames of a file, unless it is a copy of an earlier one."""
        instance = (header.get("SOPInstanceUID") or frames[0].path, *frames[0].position)
        self._instances.setdefault(instance, (int(header.get("InstanceNumber") or 0), frames))

    def stacks(self) -> Iterator[Stack]:
        """Split the frames by orientation. Of those in one place, the n-th to be acquired goes to the n-th stack."""
        instances = sorted(self._instances.values(), key=lambda instance: instance[0])
        remaining = [frame for _, frames in instances for frame in frames]
        while remaining:
            steps = remaining[0].steps
            is_parallel = np.abs([frame.steps - steps for frame in remaining]).max(axis=(1, 2)) <= _SAME_STEP_MM
            volumes: dict[int, list[Frame]] = {}
            visits: Counter[tuple[float, ...]] = Counter()
            for index in np.flatnonzero(is_parallel):
                place = tuple(remaining[index].position.round(_SAME_POSITION_DECIMALS))
                volumes.setdefault(visits[place], []).append(remaining[index])
                visits[place] += 1
            for frames in volumes.values():
                order = np.argsort([frame.position for frame in frames] @ _normal(steps))
                yield Stack(self._series, self._description, self._shape, [frames[index] for index in order])
            remaining = [remaining[index] for index in np.flatnonzero(~is_parallel)]
