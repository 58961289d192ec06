"""The result folder from stock probability folders, one a member. No network, and no torch."""

import logging
from collections.abc import Sequence
from typing import Any

from nnunet_unc.errors import CasesFailedError
from nnunet_unc.io import npz
from nnunet_unc.io.files import StrPath, digest
from nnunet_unc.io.grid import Grid
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.parallel import Progress, default_workers, executor, no_progress, run_cases, shared
from nnunet_unc.results import stored
from nnunet_unc.results.outputs import Outputs, is_large, timed, warn_if_alone, write_case
from nnunet_unc.results.writer import ResultWriter, describe_run
from nnunet_unc.uncertainty.prediction import Average

logger = logging.getLogger(__name__)


def combine(
    folders: Sequence[StrPath],
    output: StrPath,
    *,
    average: Average = "probabilities",
    maps: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    lesions: LesionOptions | None = None,
    calibration: StrPath | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> list[str]:
    """Combine folders written by `nnUNetv2_predict --save_probabilities`, and return the cases that were done now.

    Members whose cases, labels or grids differ are refused before anything is written. Options and reruns are as for
    `predict`; `workers` is the number of cases worked on at once, by default one a core up to 8.
    `scheduler` is the address of a Dask scheduler, whose workers then do the cases.
    """
    members = stored.open_members([shared(folder, scheduler) for folder in folders])
    dataset, images = members[0].dataset, members[0].image_folder()
    outputs = Outputs.choose(dataset.labels, maps, labels, lesions, calibration)
    workers = default_workers(workers)
    failures: dict[str, str] = {}

    def inspect(case: str) -> tuple[list[Grid], dict[str, Any]]:
        grids = [member.grid(case) for member in members]
        checksums = [npz.checksum(member.npz_path(case)) for member in members]
        return grids, {"files": checksums, "members": list(range(len(members)))}

    inspected = run_cases(inspect, members[0].cases(), failures, workers)
    if not inspected:
        raise CasesFailedError(failures)
    grids = {case: stored.common_grid(own) for case, (own, _) in inspected.items()}
    sources = {case: inputs for case, (_, inputs) in inspected.items()}
    run = describe_run(
        "combine",
        dataset,
        {"average": average, **outputs.settings},
        [{"name": str(member.folder.absolute())} for member in members],
        digest([member.dataset.plans for member in members]),
        members[0].cases(),
        images=images and str(images),
    )
    result = ResultWriter(shared(output, scheduler), dataset, outputs.with_caveats(run))
    todo = result.claim(sources, overwrite=overwrite)
    logger.info(
        "%d member(s); %d case(s) to combine, %d done before.", len(members), len(todo), len(sources) - len(todo)
    )
    warn_if_alone(len(members))
    alone = len(todo) == 1 or any(is_large(grids[case], dataset.labels) for case in todo)

    def combine_case(case: str) -> None:
        seconds: dict[str, float] = {}
        with timed("members", seconds):
            prediction = stored.combine_case(members, case, grids[case], average, result.folder)
        record = {"inputs": sources[case], "seconds": seconds}
        with result.staging(case, record) as stage, timed("write", seconds):
            maps = outputs.calibrated(prediction, grids[case], run)
            record |= write_case(stage, case, maps, grids[case], outputs, min(workers - 1, 2) if alone else 0)

    with executor(0 if alone else workers, scheduler) as pool:
        run_cases(combine_case, todo, failures, pool, progress)
    result.finish()
    if failures:
        raise CasesFailedError(failures)
    return todo
