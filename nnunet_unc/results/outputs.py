"""What `predict`, `combine` and `apply` share: a case's maps become files in the result folder."""

import logging
import math
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.calibration.fitted import Calibration, ensemble_id
from nnunet_unc.calibration.thresholds import Thresholds
from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.lesions.masks import LesionOptions, to_label_map
from nnunet_unc.parallel import run_all
from nnunet_unc.results.folder import GENEROUS, NUMBERED_MAPS, ResultFolder
from nnunet_unc.results.maps import CaseMaps, assess_label
from nnunet_unc.results.recalibrated import Recalibrated
from nnunet_unc.uncertainty.prediction import MAPS
from nnunet_unc.uncertainty.storage import fits_memory

logger = logging.getLogger(__name__)
_CHOICES = (*MAPS, "lesions")


@dataclass(frozen=True)
class Outputs:
    """Which maps are written, for which labels, and how they are calibrated and cut."""

    maps: list[str]
    labels: list[str]
    cut: Thresholds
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
        if unknown := set(maps or ()) - set(_CHOICES):
            raise UserError(f"There is no map {unknown.pop()!r}. Choose from: {', '.join(_CHOICES)}.")
        chosen = sorted({scheme.index(label) for label in labels or scheme.names})
        fitted = calibration if isinstance(calibration, Calibration | None) else Calibration.read(Path(calibration))
        options = lesions or (fitted.lesion_options if fitted else LesionOptions())
        kinds = [kind for kind in _CHOICES if maps is None or kind in maps]
        return cls(kinds, [scheme.names[index] for index in chosen], Thresholds.of(options, scheme, fitted), fitted)

    @property
    def settings(self) -> dict[str, Any]:
        """As run.json holds them."""
        calibration = self.calibration and self.calibration.model_dump(mode="json")
        return {"maps": self.maps, "labels": self.labels, **asdict(self.cut.options), "calibration": calibration}

    @property
    def cut_as_fitted(self) -> bool:
        return self.calibration is not None and self.cut.options == self.calibration.lesion_options

    def _same_ensemble(self, run: Mapping[str, Any]) -> bool:
        return self.calibration is not None and self.calibration.ensemble == ensemble_id(
            run["ensemble"], run["settings"]
        )

    def calibrated(self, raw: CaseMaps, grid: Grid, run: Mapping[str, Any]) -> CaseMaps:
        return Recalibrated(raw, self.calibration, grid, bounded=self._same_ensemble(run)) if self.calibration else raw

    def with_caveats(self, run: dict[str, Any]) -> dict[str, Any]:
        """Say, and record in `run`, where the calibration is used beyond what it was fitted for."""
        caveats = []
        if fitted := self.calibration:
            bounds = any(fit.bounds for fit in fitted.labels.values())
            if not self._same_ensemble(run):
                kind = "out-of-fold predictions" if fitted.out_of_fold else "another ensemble, or other settings,"
                caveats.append(
                    f"Its calibration was fitted on {kind} with {fitted.members} member(s) and may fit these less well."
                    + " The conformal bounds do not hold here and are left out." * bounds
                )
            elif bounds and not all("sha256" in member for member in run["members"]):
                caveats.append(
                    "Stock folders do not record their checkpoints. The conformal bounds hold only if these are the "
                    "ones that the calibration was fitted with."
                )
            if not self.cut_as_fitted and any(fit.lesion_model for fit in fitted.labels.values()):
                caveats.append("The lesion options are not those of its calibration, so p_real is left out.")
        for caveat in caveats:
            logger.warning("%s", caveat)
        return run | {"caveats": caveats}


def warn_if_alone(members: int) -> None:
    if members == 1:
        logger.warning(
            "With one member there is no variance, mutual information or LSU, so those are left out. "
            "Use several folds, snapshots or samples to get them."
        )


def is_large(grid: Grid, scheme: LabelScheme) -> bool:
    """Whether a case is best worked on alone. Moments, logits and preprocessing all grow with this product."""
    return not fits_memory(math.prod(grid.shape) * (4 * scheme.heads + 8))


def write_case(
    stage: ResultFolder,
    case: str,
    maps: CaseMaps,
    grid: Grid,
    outputs: Outputs,
    workers: int,
    mask: np.ndarray | None = None,
) -> dict[str, Any]:
    """Write a case's files, and return its tables. The mask is cut from the maps unless it is given."""

    def write(path: Path, array: np.ndarray) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        stage.format.write(path, array, grid)

    maps.save_members(stage.members_path(case))
    if mask is None:
        mask = to_label_map(maps.binarize(outputs.cut.mask), grid.shape, maps.labels, outputs.cut.options)
    write(stage.mask_path(case), mask)
    found = {label: assess_label(maps, mask, label, grid, outputs.cut) for label in outputs.labels}

    files: dict[Path, tuple[str, list[str]]] = {}  # exclusive labels share their entropy
    for kind in [*(kind for kind in MAPS if kind in outputs.maps), GENEROUS]:
        for label in (label for label in outputs.labels if maps.has(kind, label)):
            files.setdefault(stage.map_path(kind, label, case), (kind, []))[1].append(label)
    measuring = threading.Lock()

    def write_map(path: Path) -> None:
        kind, labels = files[path]
        values = maps.map(kind, labels[0])
        if source := maps.stored_at(kind, labels[0]):
            _copy_map(source, path, stage)
        else:
            write(path, values)
        with measuring:
            for label in labels if kind in MAPS else ():
                found[label].measure(kind, values)

    run_all(write_map, files, workers)
    tables, scores = {}, maps.case_scores()
    for label, assessment in found.items():
        for part in NUMBERED_MAPS if "lesions" in outputs.maps else ():
            write(stage.map_path(part, label, case), getattr(assessment, part).components.volume())
        lesions, row = assessment.lesions.table, assessment.case | scores[label]
        if outputs.calibration and outputs.cut_as_fitted and (model := outputs.calibration.labels[label].lesion_model):
            lesions["p_real"] = model(lesions)
        tables[label] = {
            "lesions": _columns(lesions),
            "candidates": _columns(assessment.candidates.table),
            "cases": _columns(pd.DataFrame([row])),
        }
    return {"tables": tables}


def _columns(table: pd.DataFrame) -> dict[str, list[Any]]:
    return {name: [None if math.isnan(value) else value for value in table[name].tolist()] for name in table}


def _copy_map(source: Path, target: Path, stage: ResultFolder) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    for pair in zip([source, *stage.format.sidecars(source)], [target, *stage.format.sidecars(target)], strict=True):
        shutil.copyfile(*pair)


@contextmanager
def timed(step: str, seconds: dict[str, float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[step] = round(time.perf_counter() - start, 3)
