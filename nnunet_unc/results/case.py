"""One finished case: its mask, its maps and its tables."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_signals import CaseSignals
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError
from nnunet_unc.io.images.grid import Grid, Reorientation, alignment
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.results.layout import Layout
from nnunet_unc.results.maps import CaseMaps, mean_logit_probabilities, once
from nnunet_unc.results.masks import assess_labels
from nnunet_unc.results.records import (
    DICE_COLUMNS,
    INTERVAL_COLUMNS,
    CaseRecord,
    MaskRecord,
    Provenance,
    RunRecord,
)
from nnunet_unc.uncertainty.accessors import MAPS, RAW_PROBABILITY, MapAccessors
from nnunet_unc.uncertainty.findings import Assessment, Findings


def describe_mask(mask: np.ndarray, grid: Grid) -> MaskRecord:
    """Record a label map (z, y, x) and its geometry, so that an edit can be recognised."""
    indices = np.flatnonzero(mask)
    voxels = hashlib.sha256(indices.astype("<i8").tobytes() + mask.ravel()[indices].astype("<u2").tobytes())
    geometry = {
        "shape": grid.shape,
        "affine": grid.affine.tolist(),
        "voxel_ml": grid.voxel_ml if grid.physical else None,
    }
    return MaskRecord.model_validate({"voxels": voxels.hexdigest(), **geometry})


def stored_grid(layout: Layout, case: str, record: CaseRecord) -> Grid:
    """Return the grid that a case was written on. An editor may have saved its mask in another axis order since."""
    image_format = layout.dataset.reader.format
    mask_path = layout.mask_path(case)
    grid = image_format.grid(mask_path)
    if record.mask:
        written = Grid(record.mask.shape, np.array(record.mask.affine), grid.physical, layout.record_path(case))
        if alignment(grid, written) == Reorientation(grid.shape):
            return grid
    ending = image_format.map_ending(layout.dataset.ending)
    if maps := [name for name in record.files if "/" in name and name.endswith(ending)]:
        return image_format.grid(layout.folder / maps[0])
    if record.mask:
        raise UserError(f"{mask_path} was saved in another axis order. Save it in that of its image.")
    return grid


class CaseResult(MapAccessors):
    """One case of a result. `Result.case` opens one.

    Maps are read when they are asked for. Each is a (z, y, x) array in the order that the image file stores its voxels.
    A `label` is a name from dataset.json, and may be left out where only one map of that kind exists.

    Attributes:
        name: the case's name.
        grid: its shape, and the affine from an array index (z, y, x) to RAS millimetres.
        labels: the dataset's labels.
        record: what was recorded when the case was written.
        thresholds: how its mask and its members' masks were made from the probabilities.
    """

    def __init__(
        self,
        name: str,
        layout: Layout,
        run: RunRecord,
        record: CaseRecord,
        grid: Grid,
        thresholds: Thresholds,
        open_maps: Callable[[], CaseMaps],
    ) -> None:
        """`open_maps` is called once a map is needed, since for stock nnU-Net's output it reads all probabilities."""
        self.name = name
        self.record = record
        self.grid = grid
        self.thresholds = thresholds
        self.labels = layout.dataset.labels
        self._layout = layout
        self._run = run
        self._open_maps = once(open_maps)

    @property
    def maps(self) -> CaseMaps:
        """All its maps and its members."""
        return self._open_maps()

    @property
    def mask_path(self) -> Path:
        """The file of its mask."""
        return self._layout.mask_path(self.name)

    @property
    def mask(self) -> np.ndarray:
        """The label map, as it is in the folder now: with any edits that were made to it."""
        return self.label_map.values.copy(order="K")

    @cached_property
    def label_map(self) -> LabelMap:
        """The same mask without a copy, from which each label can be taken within its box."""
        return LabelMap(self._layout.dataset.read_mask(self.mask_path, self.grid), self.labels)

    @property
    def provenance(self) -> Provenance:
        """Whether the members had seen this case in training."""
        return self.record.provenance

    @property
    def members(self) -> int:
        """The number of members that predicted this case."""
        return len(self.record.inputs.members)

    @property
    def checkpoints(self) -> int:
        """The number of checkpoints or dropout samples that those members are views of."""
        return self._run.count_members(self.record.inputs.members).checkpoints

    @property
    def edited(self) -> bool:
        """Whether someone edited the mask by hand, here or in the result that `apply` took it from."""
        return self.record.edited or self.mask_changed or self.maps.contradicts_mask

    @cached_property
    def mask_changed(self) -> bool:
        """Whether the mask's voxels differ from those that were written, and so from what the stored tables say."""
        if self.record.mask:
            return describe_mask(self.label_map.values, self.grid).voxels != self.record.mask.voxels
        for label in self.record.tables:  # format 1 recorded the mask only as its lesions
            voxels = self.labels.mask(self.label_map.values, label)
            if np.count_nonzero(voxels) != self.record.table(label, "lesions")["voxels"].sum():
                return True
            if self.has("lesions", label) and not np.array_equal(voxels, self.map("lesions", label) > 0):
                return True
        return False

    def lesions(self, label: str | None = None) -> pd.DataFrame:
        """Return the case's rows of lesions.csv, indexed by lesion number. They follow an edited mask."""
        return self.assessment(self._choose(label)).lesions.table

    def scores(self, label: str | None = None) -> dict[str, float]:
        """Return the case's row of cases.csv, by column. It follows an edited mask."""
        return self.assessment(self._choose(label)).case

    def has(self, kind: str, label: str) -> bool:
        """Say whether there is a map of a kind, such as "variance", for a label."""
        return self.maps.has(kind, label)

    def _load(self, kind: str, label: str) -> BoxedMap:
        if not self.has("probability" if kind == RAW_PROBABILITY else kind, label):
            raise UserError(f"{self._layout.folder} has no {kind} map of {label} for {self.name}.")
        return self.maps.boxed_map(kind, label)

    @property
    def _mapped_labels(self) -> Sequence[str]:
        return self._run.settings.labels

    def stored_scores(self, label: str, mask: LabelMap) -> dict[str, float]:
        """Return a label's columns of cases.csv that the members' masks cannot give.

        Those of a calibration belong to the mask that was written, so they are NaN if `mask` is another.
        """
        row = self.record.scores(label) if label in self.record.tables else {}
        calibrated = {name: row[name] for name in (*INTERVAL_COLUMNS, *DICE_COLUMNS) if name in row}
        if calibrated and not self._is_as_written(label, mask):
            calibrated = dict.fromkeys(calibrated, math.nan)
        has_scores = label in self._mapped_labels
        return self.maps.scores(label, mask) | calibrated if has_scores else {}

    def _is_as_written(self, label: str, mask: LabelMap) -> bool:
        return not self.mask_changed and np.array_equal(mask.runs(label).edges, self.label_map.runs(label).edges)

    def fold_ids(self) -> list[str]:
        """Name the trained fold that each of the case's members comes from."""
        return [self._run.members[number].fold_id for number in self.record.inputs.members]

    def kinds_to_show(self, label: str) -> list[str]:
        """List the maps that a page shows, as far as they exist: the probability, and the variance or the entropy."""
        uncertainty = "variance" if self.has("variance", label) else "entropy"
        return [kind for kind in ("probability", uncertainty) if self.has(kind, label)]

    def signals(self, label: str, assessment: Assessment) -> CaseSignals:
        """Return what a label's probability says about its mask, whose `assessment` this is."""
        stored = self.record.signals.get(label)
        if stored and stored.of_mean_logits and not self.mask_changed:
            return stored
        probability = self.boxed_map(RAW_PROBABILITY, label)
        return CaseSignals.of(probability, self._from_mean_logits(label), assessment, self.grid, self.maps.roi)

    @cached_property
    def _from_mean_logits(self) -> Callable[[str], BoxedMap]:
        return mean_logit_probabilities(self.maps)

    def assessment(self, label: str) -> Assessment:
        """Return a label's lesions, candidates and case scores: as stored, or computed if the mask has changed."""
        is_on_record = label in self.record.tables and not self.mask_changed
        if is_on_record and self.has("lesions", label):
            lesions, candidates = (
                Findings(self._load(name, label).components(), self.record.table(label, name))
                for name in ("lesions", "candidates")
            )
            return Assessment(lesions, candidates, self.record.scores(label))
        assessment = assess_labels(self.maps, self.label_map, [label], self.thresholds)[label]
        assessment.case.update(self.stored_scores(label, self.label_map))
        for kind in MAPS:
            if self.has(kind, label):
                assessment.measure(kind, self.boxed_map(kind, label))
        for name in ("lesions", "candidates") if is_on_record else ():
            if "p_real" in self.record.tables[label][name]:
                getattr(assessment, name).table["p_real"] = self.record.table(label, name)["p_real"]
        return assessment
