"""The one pass of `explain` over a case: from its files to its lesions' features."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.evaluation.study import read_reference
from nnunet_unc.interpret.atlas import Volume
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.foreground import z_scored
from nnunet_unc.interpret.locating import Locator, Registration
from nnunet_unc.interpret.location import location_table
from nnunet_unc.interpret.radiomics.library import library_table
from nnunet_unc.interpret.radiomics.table import radiomics_table
from nnunet_unc.interpret.surroundings import surroundings_table
from nnunet_unc.io.files import sha256
from nnunet_unc.io.grid import Grid, Reorientation, alignment, to_canonical
from nnunet_unc.io.nnunet import Dataset
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.detection import match_lesions
from nnunet_unc.results.result import Result


@dataclass(frozen=True)
class LesionFeatures:
    """One label of one case in one run. Both tables are indexed by lesion number."""

    features: pd.DataFrame
    measures: pd.DataFrame
    """The columns of lesions.csv and the structure, from which the target comes."""
    case: dict[str, float]


@dataclass(frozen=True)
class CaseFeatures:
    described: dict[tuple[str, str], LesionFeatures]
    """By run and label."""
    registration: Registration | None
    checksums: tuple[str, ...]


@dataclass(frozen=True)
class Extractor:
    dataset: Dataset
    labels: Sequence[str]
    images: Mapping[str, Mapping[int, Path]]
    references: Mapping[str, Path] | None
    masks: Mapping[str, Path] | None
    normalize: bool
    bin_width: float
    parameters: Path | None
    surroundings: bool
    locator: Locator | None
    channel: int
    usual: Reorientation
    """`to_canonical` of the cohort's commonest axis order. Shape features depend on it, so all cases get it."""
    cache: Cache

    def files(self, case: str) -> list[Path]:
        if case not in self.images:
            raise UserError(f"--images has no {case}_0000{self.dataset.ending}. Add it, or name its folder too.")
        return self.dataset.channel_files(case, self.images[case])

    def channels(self, case: str, grid: Grid) -> list[np.ndarray]:
        scan = self.dataset.reader.read(self.files(case))
        if len(scan.channels) != len(self.dataset.channels):
            raise UserError(f"{scan.grid.path} does not give the channels {list(self.dataset.channels)}. Check it.")
        return [alignment(scan.grid, grid).view(scan.frame.restore(channel)) for channel in scan.channels]

    def __call__(self, name: str, runs: Mapping[str, Result]) -> CaseFeatures:
        grid, checksums = next(iter(runs.values())).grid(name), tuple(map(sha256, self.files(name)))
        alignment(self.dataset.reader.format.grid(self.files(name)[0]), grid)  # even if all else is cached
        channels, frame = cache(lambda: self.channels(name, grid)), self._usual_frame(grid)
        mask = _file_of(name, self.masks, "--mask")
        images = cache(lambda: {p: frame.view(i) for p, i in self._prepared(channels(), mask, name, grid).items()})
        spacing = grid.spacing[list(frame.axes)]
        key = [checksums, mask and sha256(mask), self.dataset.channels, spacing.tolist(), repr(frame)]
        key += [self.normalize, self.bin_width, self.parameters and sha256(self.parameters), self.surroundings]
        registration = (
            None
            if self.locator is None
            else self.locator.locate(
                name, f"{checksums} {self.channel}", lambda: Volume(channels()[self.channel], grid), self.cache
            )
        )
        reference, described = _file_of(name, self.references, "--reference"), {}
        truth = reference and read_reference(self.dataset, reference, grid)
        for run, folder in runs.items():
            case = folder.case(name)
            for label in self.labels:
                found = case.assessment(label)
                lesions, measures = found.lesions.components, found.lesions.table
                numbers = alignment(case.grid, grid).view(lesions.volume())
                features = self._appearance(Components.of_numbers(frame.view(numbers)), images, spacing, key)
                if self.locator and registration:
                    transform = None if registration.problem else registration.transform
                    features = features.join(location_table(lesions, case.grid, self.locator.atlas, transform))
                    measures = measures.assign(structure=features.pop("structure"))
                if truth:
                    actual = Components.of_mask(
                        self.dataset.labels.mask(truth[0], label), case.thresholds.options.connectivity
                    )
                    measures = measures.join(match_lesions(Components.of_numbers(numbers), actual, truth[1]).predicted)
                described[run, label] = LesionFeatures(
                    features, measures, found.case | {"mean_entropy": found.mean_entropy}
                )
        return CaseFeatures(described, registration, checksums)

    def _usual_frame(self, grid: Grid) -> Reorientation:
        if grid.shape[0] == 1:
            return Reorientation(grid.shape)
        own, back = to_canonical(grid), np.argsort(self.usual.axes).tolist()
        flips = tuple(mine != usual for mine, usual in zip(own.flips, self.usual.flips, strict=True))
        return replace(own, flips=flips).compose(back)

    def _prepared(self, channels: list[np.ndarray], mask: Path | None, case: str, grid: Grid) -> dict[str, np.ndarray]:
        """Each channel under the prefix of its columns."""
        names = self.dataset.channels
        prefixes = [f"{name}_" if names.count(name) == 1 else f"{name}{n}_" for n, name in enumerate(names)]
        if self.normalize:
            within = self.dataset.reader.format.read(mask, grid) != 0 if mask else None
            channels = [z_scored(channel, within, self.files(case)[0]) for channel in channels]
        return dict(zip(prefixes, channels, strict=True))

    def _appearance(
        self, lesions: Components, images: Callable[[], Mapping[str, np.ndarray]], spacing: np.ndarray, key: list[Any]
    ) -> pd.DataFrame:
        def compute() -> dict[str, list[float]]:
            if self.parameters:
                table = library_table(lesions, images(), spacing, self.parameters)
            else:
                table = radiomics_table(lesions, images(), spacing, self.bin_width)
            if self.surroundings:
                table = table.join(surroundings_table(lesions, images(), spacing))
            return table.to_dict("list")

        voxels = hashlib.sha256(lesions.indices.tobytes() + lesions.numbers.tobytes()).hexdigest()
        columns = self.cache.get(["appearance", key, voxels], compute)
        table = pd.DataFrame(columns, pd.RangeIndex(1, len(lesions) + 1), dtype=float)
        return table.where(np.isfinite(table))


def _file_of(case: str, files: Mapping[str, Path] | None, option: str) -> Path | None:
    if files is not None and case not in files:
        raise UserError(f"{option} has no mask for {case}. Add it, or name its folder too.")
    return None if files is None else files[case]
