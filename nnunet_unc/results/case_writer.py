"""How one case's maps become its files and its rows of the tables."""

import math
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_model import CaseSignals
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.io.grid import Grid
from nnunet_unc.parallel import run_all
from nnunet_unc.results.case import describe_mask
from nnunet_unc.results.layout import NUMBERED_MAPS, Layout
from nnunet_unc.results.maps import DICE_COLUMNS, INTERVAL_COLUMNS, CaseMaps, assess_label, make_mask
from nnunet_unc.results.outputs import Outputs
from nnunet_unc.results.records import Columns, MaskRecord, TableName
from nnunet_unc.uncertainty.lesion_measures import Assessment
from nnunet_unc.uncertainty.prediction import MAPS


@dataclass(frozen=True)
class WrittenCase:
    """What `write_case` learnt about a case, for its record. Each dict is by label."""

    mask: MaskRecord
    tables: dict[str, dict[TableName, Columns]]
    signals: dict[str, CaseSignals]
    member_dice: dict[str, np.ndarray | None]


def write_case(
    stage: Layout,
    case: str,
    maps: CaseMaps,
    grid: Grid,
    outputs: Outputs,
    *,
    mask: np.ndarray | None,
    with_dice: bool,
    threads: int,
) -> WrittenCase:
    """Write a case's mask, maps and members into a staging folder.

    Args:
        mask: the label map (z, y, x), or None to make it from the probabilities.
        with_dice: whether the calibration's estimate of Dice holds for this ensemble, image and mask.
        threads: how many maps are written beside the one that is being prepared.
    """
    thresholds = outputs.thresholds
    maps.save_members(stage.members_path(case))
    if mask is None:
        mask = make_mask(maps, grid, thresholds)
    _write_image(stage, stage.mask_path(case), mask, grid)
    assessments = {label: assess_label(maps, mask, label, grid, thresholds) for label in outputs.labels}

    files: dict[Path, tuple[str, list[str]]] = {}  # exclusive labels share their entropy
    for kind in outputs.map_kinds:
        for label in outputs.labels:
            if maps.has(kind, label):
                files.setdefault(stage.map_path(kind, label, case), (kind, []))[1].append(label)
    measuring = threading.Lock()

    def write_map(path: Path) -> None:
        kind, labels = files[path]
        values = maps.map(kind, labels[0])
        if source := maps.stored_at(kind, labels[0]):
            _copy_image(stage, source, path)
        else:
            _write_image(stage, path, values, grid)
        if kind in MAPS:
            with measuring:
                for label in labels:
                    assessments[label].measure(kind, values)

    run_all(write_map, files, threads)
    if "lesions" in outputs.maps:
        for label, assessment in assessments.items():
            for kind in NUMBERED_MAPS:
                numbers = getattr(assessment, kind).components.volume()
                _write_image(stage, stage.map_path(kind, label, case), numbers, grid)
    tables, signals, scores = {}, {}, maps.case_scores(mask)
    for label, assessment in assessments.items():
        if not outputs.has_fitted_options:
            scores[label] = {name: value for name, value in scores[label].items() if name not in INTERVAL_COLUMNS}
        stored_dice = {name: scores[label].pop(name) for name in DICE_COLUMNS if name in scores[label]}
        if "probability" in outputs.maps or (with_dice and maps.has("probability", label)):
            signals[label] = CaseSignals.of(maps.raw_probability(label), assessment)
            if with_dice and (model := outputs.case_model(label, maps.labels)):
                scores[label] |= model.columns(signals[label])
        elif with_dice:  # without a probability map, the mask is still the one that was estimated
            scores[label] |= stored_dice
        lesion_model = outputs.lesion_model(label, maps.members)
        if lesion_model and lesion_model.doubt == "mean_entropy" and "entropy" not in outputs.maps:
            if maps.has("entropy", label):
                assessment.measure("entropy", maps.map("entropy", label))
            else:
                lesion_model = None
        tables[label] = _tables(assessment, scores[label], lesion_model)
    member_dice = {label: assessment.member_dice for label, assessment in assessments.items()}
    return WrittenCase(describe_mask(mask, grid), tables, signals, member_dice)


def _tables(
    assessment: Assessment, scores: dict[str, float], lesion_model: LesionModel | None
) -> dict[TableName, Columns]:
    lesions = assessment.lesions.table
    if lesion_model:
        lesions["p_real"] = lesion_model(lesions)
    return {
        "lesions": _columns(lesions),
        "candidates": _columns(assessment.candidates.table),
        "cases": _columns(pd.DataFrame([assessment.case | scores])),
    }


def _columns(table: pd.DataFrame) -> Columns:
    return {name: [None if math.isnan(value) else value for value in table[name].tolist()] for name in table}


def _write_image(stage: Layout, path: Path, voxels: np.ndarray, grid: Grid) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    stage.dataset.reader.format.write(path, voxels, grid)


def _copy_image(stage: Layout, source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    for source_file, target_file in zip(stage.with_sidecars(source), stage.with_sidecars(target), strict=True):
        shutil.copyfile(source_file, target_file)
