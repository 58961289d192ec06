"""What `predict` and `combine` share: a case's `Prediction` becomes files in the result folder."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError
from nnunet_unc.inference.prediction import Prediction
from nnunet_unc.inference.storage import fits_memory
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.results import MAPS, SPREAD_MAPS, ResultFolder
from nnunet_unc.parallel import run_all

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    """Which maps are written, and for which labels."""

    maps: list[str]
    labels: list[str]

    @classmethod
    def choose(cls, scheme: LabelScheme, maps: Sequence[str] | None, labels: Sequence[str] | None) -> "Outputs":
        if unknown := set(maps or ()) - set(MAPS):
            raise UserError(f"There is no map {unknown.pop()!r}. Choose from: {', '.join(MAPS)}.")
        chosen = sorted({scheme.index(label) for label in (scheme.names if labels is None else labels)})
        return cls([kind for kind in MAPS if maps is None or kind in maps], [scheme.names[i] for i in chosen])


def warn_if_alone(members: int) -> None:
    if members == 1:
        logger.warning(
            "With one member there is no variance and no mutual information, so those maps are not written. "
            "Use several folds, snapshots or samples to get them."
        )


def is_large(grid: Grid, scheme: LabelScheme) -> bool:
    """Whether a case is best worked on alone. Moments, logits and preprocessing all grow with this product."""
    return not fits_memory(math.prod(grid.shape) * (4 * scheme.heads + 8))


def write_case(
    stage: ResultFolder, case: str, prediction: Prediction, grid: Grid, outputs: Outputs, workers: int
) -> dict[str, Any]:
    """Write a case's files, and return what its record should say."""
    kinds = [kind for kind in outputs.maps if prediction.members > 1 or kind not in SPREAD_MAPS]
    maps = {stage.map_path(kind, label, case): (kind, label) for kind in kinds for label in outputs.labels}

    def write(path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        stage.format.write(path, prediction.map(*maps[path]), grid)

    prediction.save_members(stage.members_path(case))
    stage.format.write(stage.mask_path(case), prediction.segmentation(), grid)
    run_all(write, maps, workers)
    shares = prediction.between_fold_share()
    return {"between_fold_share": {label: None if math.isnan(share) else share for label, share in shares.items()}}


@contextmanager
def timed(step: str, seconds: dict[str, float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[step] = round(time.perf_counter() - start, 3)
