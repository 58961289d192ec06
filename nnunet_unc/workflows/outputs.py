"""What `predict`, `combine` and `apply` share: a case's maps become files in the result folder."""

import logging
import math
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.inference.cases import CaseMaps, StoredCase, assess_label
from nnunet_unc.inference.storage import fits_memory
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.results import MAPS, NUMBERED_MAPS, ResultFolder
from nnunet_unc.lesions.masks import LesionOptions, paint
from nnunet_unc.parallel import run_all

logger = logging.getLogger(__name__)
_CHOICES = (*MAPS, "lesions")


@dataclass(frozen=True)
class Outputs:
    """Which maps are written, for which labels, and how their lesions are cut."""

    maps: list[str]
    labels: list[str]
    lesions: LesionOptions

    @classmethod
    def choose(
        cls,
        scheme: LabelScheme,
        maps: Sequence[str] | None,
        labels: Sequence[str] | None,
        lesions: LesionOptions | None,
    ) -> "Outputs":
        if unknown := set(maps or ()) - set(_CHOICES):
            raise UserError(f"There is no map {unknown.pop()!r}. Choose from: {', '.join(_CHOICES)}.")
        chosen = sorted({scheme.index(label) for label in labels or scheme.names})
        return cls(
            [kind for kind in _CHOICES if maps is None or kind in maps],
            [scheme.names[index] for index in chosen],
            (lesions or LesionOptions()).for_results(scheme),
        )

    @property
    def settings(self) -> dict[str, Any]:
        """As run.json holds them."""
        return {"maps": self.maps, "labels": self.labels, **asdict(self.lesions)}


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
    """Write a case's files, and return what its record should say. The mask is cut from the maps unless it is given."""

    def write(path: Path, array: np.ndarray) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        stage.format.write(path, array, grid)

    maps.save_members(stage.members_path(case))
    if mask is None:
        mask = paint(maps.claims(outputs.lesions.cut), grid.shape, maps.labels, outputs.lesions)
    write(stage.mask_path(case), mask)
    found = {label: assess_label(maps, mask, label, grid, outputs.lesions) for label in outputs.labels}

    files: dict[Path, tuple[str, list[str]]] = {}  # exclusive labels share their entropy
    for kind in (kind for kind in MAPS if kind in outputs.maps):
        for label in (label for label in outputs.labels if maps.has(kind, label)):
            files.setdefault(stage.map_path(kind, label, case), (kind, []))[1].append(label)

    measuring = threading.Lock()

    def write_map(path: Path) -> None:
        kind, labels = files[path]
        values = maps.map(kind, labels[0])
        if isinstance(maps, StoredCase):
            _copy_map(maps.folder.map_path(kind, labels[0], case), path, stage)
        else:
            write(path, values)
        with measuring:
            for label in labels:
                found[label].measure(kind, values)

    run_all(write_map, files, workers)
    if "lesions" in outputs.maps:
        for label, assessment in found.items():
            for part in NUMBERED_MAPS:
                write(stage.map_path(part, label, case), getattr(assessment, part).components.volume())

    shares = maps.between_fold_share()
    tables = {
        label: {
            **{part: _columns(getattr(assessment, part).table) for part in NUMBERED_MAPS},
            "cases": _columns(pd.DataFrame([assessment.case | {"between_fold_share": shares[label]}])),
        }
        for label, assessment in found.items()
    }
    return {
        "between_fold_share": {label: None if math.isnan(share) else share for label, share in shares.items()},
        "tables": tables,
    }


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
