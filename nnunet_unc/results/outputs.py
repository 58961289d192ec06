"""Which maps a result gets, and how one case's maps become its files and tables."""

import math
import shutil
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.calibration.fitted import Calibration
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions, to_label_map
from nnunet_unc.parallel import run_all
from nnunet_unc.results.case import describe_mask
from nnunet_unc.results.layout import GENEROUS, NUMBERED_MAPS, Layout
from nnunet_unc.results.maps import CaseMaps, assess_label
from nnunet_unc.results.recalibrated import Recalibrated
from nnunet_unc.results.records import Columns, MaskRecord, RunRecord, TableName
from nnunet_unc.uncertainty.lesion_measures import Assessment
from nnunet_unc.uncertainty.prediction import MAPS

_CHOICES = (*MAPS, "lesions")


@dataclass(frozen=True)
class Outputs:
    """Which kinds of map are written, for which labels, and how they are calibrated and turned into masks."""

    maps: list[str]
    labels: list[str]
    thresholds: Thresholds
    calibration: Calibration | None

    @classmethod
    def choose(
        cls,
        scheme: LabelScheme,
        maps: Sequence[str] | None,
        labels: Sequence[str] | None,
        lesions: LesionOptions | None,
        calibration: Calibration | StrPath | None,
    ) -> "Outputs":
        """Check a user's choices against the dataset's labels. None means all maps, all labels or the defaults."""
        if unknown := set(maps or ()) - set(_CHOICES):
            raise UserError(f"There is no map {unknown.pop()!r}. Choose from: {', '.join(_CHOICES)}.")
        indices = sorted({scheme.index(label) for label in labels or scheme.names})
        fitted = calibration if isinstance(calibration, Calibration | None) else Calibration.read(Path(calibration))
        options = lesions or (fitted.lesion_options if fitted else LesionOptions())
        kinds = [kind for kind in _CHOICES if maps is None or kind in maps]
        return cls(kinds, [scheme.names[index] for index in indices], Thresholds.of(options, scheme, fitted), fitted)

    @property
    def settings(self) -> dict[str, Any]:
        """These choices as fields of `RunSettings`."""
        options = asdict(self.thresholds.options)
        return {"maps": self.maps, "labels": self.labels, **options, "calibration": self.calibration}

    @property
    def has_fitted_options(self) -> bool:
        """Whether the lesion options are those that the calibration was fitted with."""
        return self.calibration is not None and self.thresholds.options == self.calibration.lesion_options

    def calibrated(self, raw: CaseMaps, grid: Grid, run: RunRecord) -> CaseMaps:
        """Return a case's maps as the calibration changes them, or as they are if there is none."""
        if self.calibration is None:
            return raw
        return Recalibrated(raw, self.calibration, grid, bounded=self.calibration.ensemble == run.ensemble_id)

    def caveats(self, run: RunRecord) -> list[str]:
        """Say in sentences where `run` uses the calibration beyond what it was fitted for."""
        if (fitted := self.calibration) is None:
            return []
        caveats = []
        has_bounds = any(fit.bounds for fit in fitted.labels.values())
        if fitted.ensemble != run.ensemble_id:
            kind = "out-of-fold predictions" if fitted.out_of_fold else "another ensemble, or other settings,"
            caveat = (
                f"Its calibration was fitted on {kind} with {fitted.members} member(s) and may fit these less well."
            )
            caveats.append(
                f"{caveat} The conformal bounds do not hold here and are left out." if has_bounds else caveat
            )
        elif has_bounds and not all(member.sha256 for member in run.members):
            caveats.append(
                "Stock folders do not record their checkpoints. The conformal bounds hold only if these are the "
                "ones that the calibration was fitted with."
            )
        if not self.has_fitted_options and any(fit.lesion_model for fit in fitted.labels.values()):
            caveats.append("The lesion options are not those of its calibration, so p_real is left out.")
        return caveats


def write_case(
    stage: Layout, case: str, maps: CaseMaps, grid: Grid, outputs: Outputs, *, mask: np.ndarray | None, threads: int
) -> tuple[MaskRecord, dict[str, dict[TableName, Columns]]]:
    """Write a case's mask, maps and members into a staging folder.

    Args:
        mask: the label map (z, y, x), or None to make it from the probabilities.
        threads: how many maps are written beside the one that is being prepared.

    Returns:
        The record of the mask, and each label's rows of the three tables.
    """
    thresholds = outputs.thresholds
    maps.save_members(stage.members_path(case))
    if mask is None:
        mask = to_label_map(maps.binarize(thresholds.mask), grid.shape, maps.labels, thresholds.options)
    _write_image(stage, stage.mask_path(case), mask, grid)
    assessments = {label: assess_label(maps, mask, label, grid, thresholds) for label in outputs.labels}

    files: dict[Path, tuple[str, list[str]]] = {}  # exclusive labels share their entropy
    for kind in [*(kind for kind in MAPS if kind in outputs.maps), GENEROUS]:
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
    scores = maps.case_scores()
    tables = {label: _tables(assessments[label], scores[label], label, outputs) for label in outputs.labels}
    return describe_mask(mask, grid), tables


def _tables(assessment: Assessment, scores: dict[str, float], label: str, outputs: Outputs) -> dict[TableName, Columns]:
    lesions = assessment.lesions.table
    if outputs.calibration and outputs.has_fitted_options and (model := outputs.calibration.labels[label].lesion_model):
        lesions["p_real"] = model(lesions)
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
