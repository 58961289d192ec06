"""The one pass of `explain` over a case: from its files to its lesions' features."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.study import read_reference
from nnunet_unc.interpret.cache import Cache, grid_key, image_checksums
from nnunet_unc.interpret.foreground import z_scored
from nnunet_unc.interpret.locating import Locator, Registration
from nnunet_unc.interpret.location import location_table
from nnunet_unc.interpret.options import AppearanceOptions
from nnunet_unc.interpret.radiomics.library import library_table, library_version
from nnunet_unc.interpret.radiomics.table import radiomics_table
from nnunet_unc.interpret.surroundings import surroundings_table
from nnunet_unc.interpret.train_test import TrainTestRuns
from nnunet_unc.io.files import sha256
from nnunet_unc.io.grid import Grid, Reorientation, alignment, to_canonical
from nnunet_unc.io.nnunet import Dataset
from nnunet_unc.io.volume import Volume
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.results.result import Result


@dataclass(frozen=True)
class LesionFeatures:
    """The lesions of one label, in one case of one run.

    Attributes:
        features: a row for each lesion number, and a column for each feature.
        measures: the same rows, with the columns of lesions.csv, the `structure`, and with a reference `iou_adj`.
        case_scores: the case's row of cases.csv, and its `mean_entropy`.
    """

    features: pd.DataFrame
    measures: pd.DataFrame
    case_scores: dict[str, float]


@dataclass(frozen=True)
class CaseFeatures:
    """All that `explain` takes from one case.

    Attributes:
        lesions: its lesions, by run and label.
        registration: where it lies in the atlas' space, or None without an atlas.
        image_id: checksums of its voxels' files, by which a copy under another name is recognised.
        edited_in: the runs in which its mask was edited by hand.
    """

    lesions: dict[tuple[str, str], LesionFeatures]
    registration: Registration | None
    image_id: tuple[str, ...]
    edited_in: list[str]


@dataclass(frozen=True, kw_only=True)
class InputFiles:
    """The user's files, each by case.

    Attributes:
        dataset: says how they are read.
        images: the files of each case, by channel number.
        references: the reference masks. A case may lack one.
        masks: the masks within which to z-score.
    """

    dataset: Dataset
    images: Mapping[str, Mapping[int, Path]]
    references: Mapping[str, Path]
    masks: Mapping[str, Path]

    @classmethod
    def find(
        cls, runs: TrainTestRuns, *, images: Sequence[Path], references: Sequence[Path], masks: Sequence[Path]
    ) -> "InputFiles":
        """Look for the files of the runs' cases in these folders."""
        dataset = runs.dataset
        reference_files = runs.find(references, dataset.masks)
        if references and not reference_files:
            raise UserError(
                f"{references[0]} holds no reference for any case, such as {next(iter(runs.split_of))}. "
                "Check --reference, or leave it out."
            )
        return cls(
            dataset=dataset,
            images=runs.find(images, lambda folder: dataset.images(folder)[0]),
            references=reference_files,
            masks=runs.find(masks, dataset.masks),
        )

    def image_files(self, case: str) -> list[Path]:
        """Return a case's image files in channel order."""
        if case not in self.images:
            raise UserError(f"--images has no {case}_0000{self.dataset.ending}. Add it, or name its folder too.")
        return self.dataset.channel_files(case, self.images[case])

    def read_channels(self, case: str, grid: Grid) -> list[Volume]:
        """Read a case's channels, in the axis order of `grid`."""
        scan = self.dataset.reader.read(self.image_files(case))
        if len(scan.channels) != len(self.dataset.channels):
            raise UserError(f"{scan.grid.path} does not give the channels {list(self.dataset.channels)}. Check it.")
        return [volume.aligned_to(grid) for volume in scan.volumes()]


def commonest_orientation(grids: Iterable[Grid]) -> Reorientation:
    """Find the axis order that most of the grids have, as its reorientation to the canonical one."""
    return Counter(replace(to_canonical(grid), full_shape=()) for grid in grids).most_common(1)[0][0]


@dataclass(frozen=True, kw_only=True)
class Extractor:
    """Computes the features of a case's lesions. It may be sent to other processes.

    Attributes:
        files: the images, references and masks.
        labels: the labels whose lesions are described.
        options: how appearance is described.
        locator: how lesions are located, or None to leave that out.
        channel: the number of the channel that is registered and shown.
        orientation: the cohort's `commonest_orientation`. Shape features depend on the axis order, so all get this.
        planar: whether every image of the cohort has one slice. Only then are shapes measured in 2D.
        cache: where appearance and registrations are kept. Location and `iou_adj` are quick, and never cached.
    """

    files: InputFiles
    labels: Sequence[str]
    options: AppearanceOptions
    locator: Locator | None
    channel: int
    orientation: Reorientation
    planar: bool
    cache: Cache

    def __call__(self, name: str, results: Mapping[str, Result]) -> CaseFeatures:
        """Describe the lesions of the case `name` in each of `results`, which are by run."""
        grid = next(iter(results.values())).grid(name)
        scan = _Scan(self, name, grid)
        registration = None
        if self.locator:
            head_key = [scan.key, self.channel]
            registration = self.locator.locate(name, lambda: scan.channels[self.channel], head_key, self.cache)
        dataset, reference, annotated = self.files.dataset, None, None
        if name in self.files.references:
            reference, annotated = read_reference(dataset, self.files.references[name], grid)

        described, edited_in = {}, []
        for run, result in results.items():
            case = result.case(name)
            if case.edited:
                edited_in.append(run)
            for label in self.labels:
                assessment = case.assessment(label)
                lesions, measures = assessment.lesions.components, assessment.lesions.table
                numbers = Volume(lesions.volume(), case.grid).aligned_to(grid).voxels
                features = scan.appearance(numbers)
                if self.locator and registration:
                    transform = None if registration.problem else registration.transform
                    features = features.join(location_table(lesions, case.grid, self.locator.atlas, transform))
                    measures = measures.assign(structure=features.pop("structure"))
                if reference is not None:
                    connectivity = case.thresholds.options.connectivity
                    true_lesions = Components.of_mask(dataset.labels.mask(reference, label), connectivity)
                    measures = measures.join(
                        match_lesions(Components.of_numbers(numbers), true_lesions, annotated).predicted
                    )
                case_scores = assessment.case | {"mean_entropy": assessment.mean_entropy}
                described[run, label] = LesionFeatures(features, measures, case_scores)
        return CaseFeatures(described, registration, scan.image_id, edited_in)


class _Scan:
    """One case's images. They are read only when the cache lacks an answer."""

    def __init__(self, extractor: Extractor, name: str, grid: Grid) -> None:
        self._files, self._options, self._cache = extractor.files, extractor.options, extractor.cache
        self._name, self._grid = name, grid
        self._paths = self._files.image_files(name)
        self._format = self._files.dataset.reader.format
        self._planar = extractor.planar
        self._frame = Reorientation(grid.shape) if self._planar else _to_orientation(grid, extractor.orientation)
        alignment(self._format.grid(self._paths[0]), grid)  # refuses an image on another grid than its result's
        if self._options.masked and name not in self._files.masks:
            raise UserError(f"--mask has no mask for {name}. Add it, or name its folder too.")

    @cached_property
    def key(self) -> list[Any]:
        """JSON data that determine `channels`."""
        checksums = [image_checksums(path, self._format) for path in self._paths]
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
        dataset, images = self._files.dataset, [channel.voxels for channel in self.channels]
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
            "mask": image_checksums(self._files.masks[self._name], self._format) if options.masked else None,
            "z_scores": options.z_scores,
            "bin_width": options.bin_width,
            "library": [sha256(options.parameters), library_version()] if options.parameters else None,
            "surroundings": options.surroundings,
        }

    def appearance(self, numbers: np.ndarray) -> pd.DataFrame:
        """Describe the lesions in a (z, y, x) image of their numbers on the result's grid, with a row for each."""
        lesions = Components.of_numbers(self._frame.view(numbers))
        spacing, options = self._grid.spacing[list(self._frame.axes)], self._options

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


def _to_orientation(grid: Grid, orientation: Reorientation) -> Reorientation:
    """Go from a grid's axis order to the canonical one, and from there back along `orientation`."""
    canonical = to_canonical(grid)
    flips = tuple(there != back for there, back in zip(canonical.flips, orientation.flips, strict=True))
    return replace(canonical, flips=flips).compose(np.argsort(orientation.axes).tolist())
