"""How one case's maps become its files and its rows of the tables."""

import math
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_model import CaseSignals
from nnunet_unc.calibration.file import MemberCount
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.results.case import describe_mask
from nnunet_unc.results.layout import NUMBERED_MAPS, RAW_PROBABILITY, Layout, share_file, write_map
from nnunet_unc.results.maps import DICE_COLUMNS, INTERVAL_COLUMNS, CaseMaps, assess_labels, make_mask
from nnunet_unc.results.records import BoxRecord, MaskRecord, StoredTable, TableName
from nnunet_unc.runtime.parallel import run_all
from nnunet_unc.uncertainty.moments import entropy
from nnunet_unc.uncertainty.prediction import MAPS


@dataclass(frozen=True)
class WrittenCase:
    """What `CaseWriter` learnt about a case, for its record. `boxes` is by file, and each other dict is by label."""

    mask: MaskRecord
    boxes: dict[str, BoxRecord]
    tables: dict[str, dict[TableName, StoredTable]]
    signals: dict[str, CaseSignals]
    member_dice: dict[str, np.ndarray | None]


class CaseWriter:
    """Writes one case's mask, maps and members into a staging folder.

    Args:
        mask: the label map (z, y, x), or None to make it from the probabilities.
    """

    def __init__(
        self, stage: Layout, case: str, maps: CaseMaps, grid: Grid, outputs: Outputs, mask: np.ndarray | None
    ) -> None:
        self._stage = stage
        self._case = case
        self._maps = maps
        self._grid = grid
        self._outputs = outputs
        self._mask = make_mask(maps, grid, outputs.thresholds) if mask is None else LabelMap(mask, maps.labels)
        self._assessments = assess_labels(maps, self._mask, outputs.labels, grid, outputs.thresholds)
        self._boxes: dict[str, BoxRecord] = {}
        self._signals: dict[str, CaseSignals] = {}
        self._measuring = threading.Lock()

    def write(self, members: MemberCount, *, with_dice: bool, threads: int) -> WrittenCase:
        """Write the files, and work out the tables.

        Args:
            members: those that predicted the case.
            with_dice: whether the calibration's estimate of Dice holds for this ensemble, image and mask.
            threads: how many maps are written beside the one that is being prepared.
        """
        stage = self._stage
        mask = self._mask.values
        self._maps.save_members(stage.members_path(self._case))
        write_map(stage, stage.mask_path(self._case), BoxedMap.whole(mask), self._grid)
        run_all(lambda file: self._write_map(*file), self._map_files(), threads)
        if "lesions" in self._outputs.maps:
            numbered = [(kind, label) for label in self._assessments for kind in NUMBERED_MAPS]
            run_all(lambda file: self._write_numbers(*file), numbered, threads)

        scores = self._maps.case_scores(mask)
        tables = {}
        for label, assessment in self._assessments.items():
            lesions = assessment.lesions.table
            if (p_real := self._p_real(label, members)) is not None:
                lesions["p_real"] = p_real
            case_row = assessment.case | self._case_scores(label, scores[label], with_dice=with_dice)
            tables[label] = {
                "lesions": _columns(lesions),
                "candidates": _columns(assessment.candidates.table),
                "cases": {name: [None if math.isnan(value) else value] for name, value in case_row.items()},
            }
        return WrittenCase(
            mask=describe_mask(mask, self._grid),
            boxes=dict(sorted(self._boxes.items())),
            tables=tables,  # type: ignore[arg-type]
            signals={label: self._signals[label] for label in self._assessments if label in self._signals},
            member_dice={label: assessment.member_dice for label, assessment in self._assessments.items()},
        )

    def _map_files(self) -> list[tuple[str, list[str]]]:
        """List the kind of each map, with the labels that it belongs to. Exclusive labels share their entropy."""
        files: dict[Path, tuple[str, list[str]]] = {}
        for label in self._outputs.labels:  # so that threads begin with different kinds, each of which is rounded once
            for kind in self._outputs.map_kinds:
                if self._maps.has(kind, label):
                    files.setdefault(self._stage.map_path(kind, label, self._case), (kind, []))[1].append(label)
        return list(files.values())

    def _write_map(self, kind: str, labels: list[str]) -> None:
        """Write a map, and take from it what the tables and the record need while it is at hand."""
        label = labels[0]
        boxed = self._maps.boxed_map(kind, label)
        self._store(kind, label, boxed, self._maps.stored_at(kind, label))
        with self._measuring:
            if kind in MAPS:
                for name in labels:
                    self._assessments[name].measure(kind, boxed)
        if kind == (RAW_PROBABILITY if self._maps.has(RAW_PROBABILITY, label) else "probability"):
            self._signals[label] = CaseSignals.of(boxed, self._assessments[label])

    def _write_numbers(self, kind: str, label: str) -> None:
        components = getattr(self._assessments[label], kind).components
        self._store(kind, label, BoxedMap.of_components(components), None)

    def _store(self, kind: str, label: str, boxed: BoxedMap, source: Path | None) -> None:
        """Put a map into the staging folder. `source` is the file that holds it already, if there is one."""
        stage = self._stage
        path = self._stage.map_path(kind, label, self._case)
        if source:
            for source_file, target in zip(stage.with_sidecars(source), stage.with_sidecars(path), strict=True):
                share_file(source_file, target)
        else:
            write_map(stage, path, boxed, self._grid)
        if boxed.values.shape != boxed.shape:
            self._boxes[stage.name_of(path)] = BoxRecord.of(boxed)

    def _case_scores(self, label: str, given: dict[str, float], *, with_dice: bool) -> dict[str, float]:
        """Return those of the columns `given` by the maps that hold for this mask, and the estimate of its Dice."""
        left_out = DICE_COLUMNS if self._outputs.has_fitted_options else (*DICE_COLUMNS, *INTERVAL_COLUMNS)
        scores = {name: value for name, value in given.items() if name not in left_out}
        if not with_dice:
            return scores
        if not self._maps.has("probability", label):  # the mask is still the one that was estimated
            return scores | {name: given[name] for name in DICE_COLUMNS if name in given}
        if label not in self._signals:
            probability = self._maps.boxed_map(RAW_PROBABILITY, label)
            self._signals[label] = CaseSignals.of(probability, self._assessments[label])
        model = self._outputs.case_model(label, self._maps.labels)
        return scores | model.columns(self._signals[label]) if model else scores

    def _p_real(self, label: str, members: MemberCount) -> np.ndarray | None:
        """Return the column `p_real` of a label's lesions, or None if the calibration has no model for them."""
        model = self._outputs.lesion_model(label, members)
        assessment = self._assessments[label]
        if model is None:
            return None
        lesions = assessment.lesions.table
        if model.doubt == "lsu":
            return model(lesions)
        if members.checkpoints < members.members:
            entropies = self._entropy_of_probability(label)
            return None if entropies is None else model(lesions.assign(mean_entropy=entropies))
        if "entropy" not in self._outputs.maps:
            if not self._maps.has("entropy", label):
                return None
            assessment.measure("entropy", self._maps.boxed_map("entropy", label))
        return model(lesions)

    def _entropy_of_probability(self, label: str) -> np.ndarray | None:
        """Return each lesion's mean entropy as a checkpoint alone has it: that of the probability, not of its views."""
        labels = self._maps.labels
        lesions = self._assessments[label].lesions.components
        competing = labels.names if labels.several_classes else [label]
        if not all(self._maps.has("probability", name) for name in competing):
            return None
        foreground = np.array([self._maps.boxed_map(RAW_PROBABILITY, name).at(lesions.indices) for name in competing])
        return lesions.means(entropy(np, foreground, regions=labels.regions)[0])


def _columns(table: pd.DataFrame) -> StoredTable:
    return {name: [None if math.isnan(value) else value for value in table[name].tolist()] for name in table}
