"""One finished case: its mask, its maps and its tables."""

import hashlib
import math
import zipfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_model import CaseSignals
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.images.grid import Grid, Reorientation, alignment
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.results.layout import RAW_PROBABILITY, Layout, read_map, require_as_written, share_file
from nnunet_unc.results.maps import DICE_COLUMNS, INTERVAL_COLUMNS, assess_labels, most_probable_class
from nnunet_unc.results.records import REPAIR, CaseRecord, MaskRecord, Provenance, RunRecord
from nnunet_unc.uncertainty.findings import Assessment, Findings
from nnunet_unc.uncertainty.prediction import MAPS, Prediction
from nnunet_unc.uncertainty.sparse_members import MemberReader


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


class CaseResult:
    """One case of a result. `Result.case` opens one.

    Maps are read when they are asked for. Each is a (z, y, x) array in the order that the image file stores its voxels.
    A `label` is a name from dataset.json, and may be left out if the result has only one.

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
        prediction: Prediction | None = None,
    ) -> None:
        """Stock nnU-Net stores no maps, so for its output they come from `prediction`, an ensemble of one."""
        self.name = name
        self.record = record
        self.grid = grid
        self.thresholds = thresholds
        self.labels = layout.dataset.labels
        self._layout = layout
        self._run = run
        self._prediction = prediction
        self._files = set(record.files)
        self._latest_maps: dict[str, tuple[str | None, BoxedMap]] = {}

    @cached_property
    def mask(self) -> np.ndarray:
        """The label map, as it is in the folder now: with any edits that were made to it."""
        return self._layout.dataset.read_mask(self._layout.mask_path(self.name), self.grid)

    @cached_property
    def label_map(self) -> LabelMap:
        """The same mask, from which each label can be taken within its box."""
        return LabelMap(self.mask, self.labels)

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
        return self.record.edited or self.mask_changed

    @cached_property
    def mask_changed(self) -> bool:
        """Whether the mask's voxels differ from those that were written, and so from what the stored tables say."""
        if self.record.mask:
            return describe_mask(self.mask, self.grid).voxels != self.record.mask.voxels
        for label in self.record.tables:  # format 1 recorded the mask only as its lesions
            voxels = self.labels.mask(self.mask, label)
            if np.count_nonzero(voxels) != self.record.table(label, "lesions")["voxels"].sum():
                return True
            if self.has("lesions", label) and not np.array_equal(voxels, self.map("lesions", label) > 0):
                return True
        return False

    def probability(self, label: str | None = None) -> np.ndarray:
        """Return a label's probability map, recalibrated if the result has a calibration."""
        return self.map("probability", label)

    def raw_probability(self, label: str | None = None) -> np.ndarray:
        """Return a label's probability map as it was before any calibration."""
        return self.boxed_map(RAW_PROBABILITY, self._choose(label)).dense()

    def lesions(self, label: str | None = None) -> pd.DataFrame:
        """Return the case's rows of lesions.csv, indexed by lesion number. They follow an edited mask."""
        return self.assessment(self._choose(label)).lesions.table

    def scores(self, label: str | None = None) -> dict[str, float]:
        """Return the case's row of cases.csv, by column. It follows an edited mask."""
        return self.assessment(self._choose(label)).case

    def has(self, kind: str, label: str) -> bool:
        """Say whether there is a map of a kind, such as "variance", for a label."""
        if self._prediction:
            return kind in self._run.settings.maps and self._prediction.has(kind, label)
        return self._layout.name_of(self._layout.map_path(kind, label, self.name)) in self._files

    def map(self, kind: str, label: str | None = None) -> np.ndarray:
        """Return a map. `kind` is the name of its subfolder, such as "variance", "entropy" or "lesions"."""
        return self.boxed_map(kind, self._choose(label)).dense()

    def boxed_map(self, kind: str, label: str) -> BoxedMap:
        """Return a map within the box outside of which it is constant, which for a small organ costs far less.

        The latest map of each kind is kept, so that working through the labels reads each file once.
        """
        if kind == RAW_PROBABILITY and not self.has(kind, label):
            return self._undo_calibration(label)
        if not self.has(kind, label):
            raise UserError(f"{self._layout.folder} has no {kind} map of {label} for {self.name}.")
        owner = self.labels.owner(kind, label)
        latest = self._latest_maps.get(kind)
        if latest is None or latest[0] != owner:
            latest = self._latest_maps[kind] = owner, self._load(kind, label)
        return latest[1]

    def _undo_calibration(self, label: str) -> BoxedMap:
        """Either no calibration changed this map, or the result has format 1, which did not keep the raw one."""
        probability = self.boxed_map("probability", label)
        calibration = self._run.settings.calibration
        if calibration is None:
            return probability
        return replace(probability, values=calibration.labels[label].recalibration.inverse()(probability.values))

    def _load(self, kind: str, label: str) -> BoxedMap:
        if self._prediction:
            return self._prediction.boxed_map(kind, label)
        return read_map(self._layout, self._layout.map_path(kind, label, self.name), self.record, self.grid)

    def _choose(self, label: str | None) -> str:
        if label is not None:
            return self.labels.names[self.labels.index(label)]
        if len(self._run.settings.labels) > 1:
            raise UserError(f"Name the label: one of {', '.join(self._run.settings.labels)}.")
        return self._run.settings.labels[0]

    @property
    def prediction(self) -> Prediction | None:
        """What the maps of stock nnU-Net's output come from, or None if they are stored."""
        return self._prediction

    @property
    def is_stored(self) -> bool:
        """Whether its maps are files, as they are in every result but the output of stock nnU-Net."""
        return self._prediction is None

    def stored_at(self, kind: str, label: str) -> Path | None:
        """Return the file of a map, or None for stock nnU-Net's output."""
        return self._layout.map_path(kind, label, self.name) if self.is_stored else None

    def most_probable_class(self) -> np.ndarray:
        """Return the label map (z, y, x) of several exclusive classes, from their raw probabilities."""
        probabilities = (self.boxed_map(RAW_PROBABILITY, label) for label in self.labels.names)
        return most_probable_class(probabilities, self.labels, self.grid.shape)

    @cached_property
    def _members_archive(self) -> zipfile.ZipFile:
        """It stays open as long as the case, since listing its content takes longer than reading a label."""
        with wrap_read_errors(self._members_path, REPAIR):
            return zipfile.ZipFile(self._members_path)

    @cached_property
    def _members_path(self) -> Path:
        path = self._layout.members_path(self.name)
        require_as_written(self._layout, path, self.record)
        return path

    def sparse_members(self) -> MemberReader:
        """Open the members' sparse probabilities."""
        if self._prediction:
            return self._prediction.sparse_members()
        return MemberReader(self._members_archive, self.grid.shape, self._members_path)

    def save_members(self, path: Path) -> None:
        """Write the members' sparse probabilities to a file."""
        if self._prediction:
            self._prediction.save_members(path)
        else:
            share_file(self._members_path, path)

    def case_scores(self, mask: np.ndarray) -> dict[str, dict[str, float]]:
        """Return, for each label, the columns of cases.csv that the members' masks cannot give.

        Intervals belong to the mask that was written, so they are NaN where the label map `mask` is another.
        """
        if self._prediction:
            return self._prediction.case_scores(mask)
        label_map = LabelMap(mask, self.labels)
        return {label: self._stored_scores(label, label_map) for label in self.record.tables}

    def _stored_scores(self, label: str, mask: LabelMap) -> dict[str, float]:
        row = self.record.scores(label)
        intervals = {name: row[name] for name in (*INTERVAL_COLUMNS, *DICE_COLUMNS) if name in row}
        if intervals and (
            self.mask_changed or not np.array_equal(mask.runs(label).edges, self.label_map.runs(label).edges)
        ):
            intervals = dict.fromkeys(intervals, math.nan)
        return {"between_fold_share": row["between_fold_share"]} | intervals

    @cached_property
    def _scores_of_mask(self) -> dict[str, dict[str, float]]:
        return self.case_scores(self.mask)

    def fold_ids(self) -> list[str]:
        """Name the trained fold that each of the case's members comes from."""
        return [self._run.members[number].fold_id for number in self.record.inputs.members]

    def kinds_to_show(self, label: str) -> list[str]:
        """List the maps that a page shows, as far as they exist: the probability, and the variance or the entropy."""
        uncertainty = "variance" if self.has("variance", label) else "entropy"
        return [kind for kind in ("probability", uncertainty) if self.has(kind, label)]

    def signals(self, label: str, assessment: Assessment) -> CaseSignals:
        """Return what a label's probability says about its mask, whose `assessment` this is."""
        if label in self.record.signals and not self.mask_changed:
            return self.record.signals[label]
        return CaseSignals.of(self.boxed_map(RAW_PROBABILITY, label), assessment)

    def assessment(self, label: str) -> Assessment:
        """Return a label's lesions, candidates and case scores: as stored, or computed if the mask has changed."""
        is_on_record = label in self.record.tables and not self.mask_changed
        if is_on_record and self.has("lesions", label):
            lesions, candidates = (
                Findings(self._load(name, label).components(), self.record.table(label, name))
                for name in ("lesions", "candidates")
            )
            return Assessment(lesions, candidates, self.record.scores(label))
        assessment = assess_labels(self, self.label_map, [label], self.grid, self.thresholds)[label]
        assessment.case.update(self._scores_of_mask.get(label, {}))
        for kind in MAPS:
            if self.has(kind, label):
                assessment.measure(kind, self.boxed_map(kind, label))
        if is_on_record and "p_real" in self.record.tables[label]["lesions"]:
            assessment.lesions.table["p_real"] = self.record.table(label, "lesions")["p_real"]
        return assessment
