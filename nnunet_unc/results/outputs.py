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
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.parallel import run_all
from nnunet_unc.results.case import describe_mask
from nnunet_unc.results.layout import GENEROUS, NUMBERED_MAPS, RAW_PROBABILITY, Layout
from nnunet_unc.results.maps import INTERVAL_COLUMNS, CaseMaps, assess_label, make_mask
from nnunet_unc.results.recalibrated import Recalibrated
from nnunet_unc.results.records import Columns, MaskRecord, RunRecord, TableName
from nnunet_unc.uncertainty.lesion_measures import Assessment
from nnunet_unc.uncertainty.prediction import MAPS, MEAN_LOGIT

_CHOICES = (*MAPS, "lesions")


@dataclass(frozen=True)
class Outputs:
    """Which kinds of map are written, for which labels, and how they are calibrated and turned into masks.

    Attributes:
        maps: the kinds that the user chose, of `MAPS` and "lesions".
        labels: the labels that get maps and tables.
    """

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
    def map_kinds(self) -> list[str]:
        """The kinds of map that are written where a case has them. Two that `apply` needs go with the probability."""
        kinds = [kind for kind in MAPS if kind in self.maps]
        if "probability" in kinds:
            kinds += [RAW_PROBABILITY, MEAN_LOGIT]
        return [*kinds, GENEROUS]

    @property
    def has_fitted_options(self) -> bool:
        """Whether the lesion options are those that the calibration was fitted with."""
        return self.calibration is not None and self.thresholds.options == self.calibration.lesion_options

    def lesion_model(self, label: str, members: int) -> LesionModel | None:
        """Return the model of `p_real`, unless the lesion options or the number of members change what LSU means."""
        if self.calibration is None or not self.has_fitted_options or members != self.calibration.members:
            return None
        return self.calibration.labels[label].lesion_model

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
        bounds = [fit.bounds for fit in fitted.labels.values() if fit.bounds]
        bounds_hold = bool(bounds) and fitted.ensemble == run.ensemble_id
        if fitted.needs_mean_logits:
            caveats.append(
                "Its calibration was fitted on out-of-fold predictions, so it is applied to the mean of the members' "
                "logits. One that is fitted on held-out patients suits an ensemble better."
            )
        elif fitted.out_of_fold:
            caveats.append(
                "Its calibration was fitted on out-of-fold predictions, and leaves the probabilities as they are."
            )
        elif fitted.ensemble != run.ensemble_id:
            caveat = (
                f"Its calibration was fitted on another ensemble, or other settings, with {fitted.members} member(s) "
                "and may fit these less well."
            )
            caveats.append(f"{caveat} The conformal bounds do not hold here and are left out." if bounds else caveat)
        elif bounds_hold and not run.knows_checkpoints:
            caveats.append(
                "Stock folders do not record their checkpoints. The conformal bounds hold only if these are the "
                "ones that the calibration was fitted with."
            )
        if bounds_hold and not self.has_fitted_options and any(each.has_intervals for each in bounds):
            caveats.append(
                "The lesion options are not those of its calibration, so the intervals for the volume and the number "
                "of lesions are left out."
            )
        if any(fit.lesion_model for fit in fitted.labels.values()):
            if not self.has_fitted_options:
                caveats.append("The lesion options are not those of its calibration, so p_real is left out.")
            elif run.settings.out_of_fold or len(run.members) != fitted.members:
                caveats.append(f"p_real was fitted for {fitted.members} member(s), and is left out for other numbers.")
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
    tables, scores = {}, maps.case_scores(mask)
    for label, assessment in assessments.items():
        if not outputs.has_fitted_options:
            scores[label] = {name: value for name, value in scores[label].items() if name not in INTERVAL_COLUMNS}
        tables[label] = _tables(assessment, scores[label], outputs.lesion_model(label, maps.members))
    return describe_mask(mask, grid), tables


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
