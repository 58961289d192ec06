"""The shape, intensity, texture and surroundings of the lesions in one case's images."""

import hashlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.cache import Cache, grid_key
from nnunet_unc.interpret.foreground import z_scored
from nnunet_unc.interpret.inputs import InputFiles
from nnunet_unc.interpret.options import AppearanceOptions
from nnunet_unc.interpret.radiomics.library import library_table, library_version
from nnunet_unc.interpret.radiomics.table import radiomics_table
from nnunet_unc.interpret.surroundings import surroundings_table
from nnunet_unc.io.files import sha256
from nnunet_unc.io.images.grid import Grid, Reorientation, to_canonical
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.lesions.components import Components
from nnunet_unc.results.identity import image_checksums


@dataclass(frozen=True)
class CohortAxes:
    """The axes along which all scans of a cohort are described, since shape features depend on them.

    Attributes:
        orientation: the axis order that most scans have, as its reorientation to the canonical one.
        planar: whether every scan has one slice. Only then are shapes measured in 2D.
    """

    orientation: Reorientation
    planar: bool

    @classmethod
    def of(cls, grids: Collection[Grid]) -> "CohortAxes":
        """Choose the axes for the scans with these grids."""
        orientations = Counter(replace(to_canonical(grid), full_shape=()) for grid in grids)
        return cls(orientations.most_common(1)[0][0], planar=all(grid.shape[0] == 1 for grid in grids))

    def frame(self, grid: Grid) -> Reorientation:
        """Go from a grid's axis order to the canonical one, and from there back to the cohort's. 2D images stay."""
        if self.planar:
            return Reorientation(grid.shape)
        canonical = to_canonical(grid)
        flips = tuple(there != back for there, back in zip(canonical.flips, self.orientation.flips, strict=True))
        return replace(canonical, flips=flips).compose(np.argsort(self.orientation.axes).tolist())


class CaseImages:
    """One case's images. They are read only when the cache lacks an answer.

    Args:
        name: the name of the case.
        grid: the grid of its result.
        files: where the images are.
        options: how appearance is described.
        axes: the cohort's axes.
        cache: where appearance is kept.
    """

    def __init__(
        self, name: str, grid: Grid, *, files: InputFiles, options: AppearanceOptions, axes: CohortAxes, cache: Cache
    ) -> None:
        self._files = files
        self._options = options
        self._cache = cache
        self._name = name
        self._grid = grid
        self._paths = self._files.image_files(name)
        self._format = self._files.dataset.reader.format
        self._planar = axes.planar
        self._frame = axes.frame(grid)
        if self._options.masked and name not in self._files.masks:
            raise UserError(f"--mask has no mask for {name}. Add it, or name its folder too.")

    @cached_property
    def key(self) -> list[Any]:
        """JSON data that determine `channels`."""
        checksums = image_checksums(self._paths, self._format)
        return [checksums, self._files.dataset.reader.name, grid_key(self._grid)]

    @property
    def image_id(self) -> tuple[str, ...]:
        """The checksum of each channel's largest file. A separate header changes when an image is renamed."""
        channels = ([path, *self._format.companions(path)] for path in self._paths)
        return tuple(sha256(max(files, key=lambda file: file.stat().st_size)) for files in channels)

    @cached_property
    def channels(self) -> list[Volume]:
        """The raw channels, on the result's grid."""
        return self._files.read_channels(self._name, self._grid)

    @cached_property
    def _intensities(self) -> dict[str, np.ndarray]:
        """Each channel as the features see it, by the prefix of its columns."""
        dataset = self._files.dataset
        images = [channel.voxels for channel in self.channels]
        if self._options.z_scores:
            within = None
            if self._options.masked:
                within = dataset.read_binary_mask(self._files.masks[self._name], self._grid)
            images = [z_scored(image, within, self._paths[0]) for image in images]
        names = dataset.channels
        prefixes = [f"{name}_" if names.count(name) == 1 else f"{name}{number}_" for number, name in enumerate(names)]
        return {prefix: self._frame.view(image) for prefix, image in zip(prefixes, images, strict=True)}

    @cached_property
    def _appearance_key(self) -> dict[str, Any]:
        """JSON data that, with the lesions, determine their appearance."""
        options = self._options
        return {
            "images": self.key,
            "channels": self._files.dataset.channels,
            "frame": repr(self._frame),
            "planar": self._planar,
            "mask": image_checksums([self._files.masks[self._name]], self._format) if options.masked else None,
            "z_scores": options.z_scores,
            "bin_width": options.bin_width,
            "library": [sha256(options.parameters), library_version()] if options.parameters else None,
            "surroundings": options.surroundings,
        }

    def appearance(self, numbers: np.ndarray) -> pd.DataFrame:
        """Describe the lesions in a (z, y, x) image of their numbers on the result's grid, with a row for each."""
        lesions = Components.of_numbers(self._frame.view(numbers))
        spacing = self._grid.spacing[list(self._frame.axes)]
        options = self._options

        def compute() -> list[tuple[str, list[float]]]:
            if options.parameters:
                table = library_table(lesions, self._intensities, spacing, options.parameters, planar=self._planar)
            else:
                table = radiomics_table(lesions, self._intensities, spacing, options.bin_width, planar=self._planar)
            if options.surroundings:
                table = table.join(surroundings_table(lesions, self._intensities, spacing))
            return list(table.to_dict("list").items())

        voxels = hashlib.sha256(lesions.indices.tobytes() + lesions.numbers.tobytes()).hexdigest()
        columns = self._cache.get(["appearance", self._appearance_key, voxels], compute)
        table = pd.DataFrame(dict(columns), pd.RangeIndex(1, len(lesions) + 1), dtype=float)
        return table.where(np.isfinite(table))
