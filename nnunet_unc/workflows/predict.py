"""Predict a folder of images. Reading and writing overlap with the network."""

import logging
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.inference.network.ensemble import Ensemble, PreparedCase
from nnunet_unc.inference.network.members import Member, Splits
from nnunet_unc.inference.prediction import Prediction
from nnunet_unc.io import npz
from nnunet_unc.io.files import StrPath, sha256
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.readers import Scan
from nnunet_unc.io.result_writer import ResultWriter, describe_run
from nnunet_unc.io.results import ResultFolder
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.parallel import Progress, ahead, default_workers, isolating, no_progress, run_cases
from nnunet_unc.workflows.outputs import Outputs, is_large, timed, warn_if_alone, write_case

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Case:
    name: str
    files: list[Path]
    previous_stage: Path | None
    grid: Grid
    members: Sequence[Member]
    checksums: list[Any]
    seconds: dict[str, float] = field(default_factory=dict)


def predict(
    ensemble: Ensemble,
    images: StrPath,
    output: StrPath,
    *,
    maps: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    lesions: LesionOptions | None = None,
    calibration: StrPath | None = None,
    previous_stage: StrPath | None = None,
    out_of_fold: bool = False,
    splits: StrPath | None = None,
    save_probabilities: bool = False,
    overwrite: bool = False,
    num_parts: int = 1,
    part_id: int = 0,
    read_workers: int = 3,
    write_workers: int = 3,
    progress: Progress = no_progress,
) -> list[str]:
    """Write the result folder for the images in a folder, and return the cases that were predicted now.

    A rerun finishes what is missing. If some cases fail, the others are finished and `CasesFailedError` is raised.

    Args:
        maps, labels: which maps to write and for which labels; by default all.
        lesions: the threshold, connectivity and smallest size of lesions.
        calibration: a file that `calibrate` wrote.
        previous_stage: the folder of a cascade's earlier masks.
        out_of_fold: predict each training case with the members that never saw it. Stock models need `splits`.
        save_probabilities: also write CASE.npz and CASE.pkl as stock nnU-Net does.
        overwrite: replace results that `output` holds already.
        num_parts, part_id: do only every `num_parts`-th case, starting with case `part_id`.
        read_workers, write_workers: how many cases are read ahead of the network, and written behind it.
    """
    if not 0 <= part_id < num_parts:
        raise UserError(f"-part_id must be from 0 to {num_parts - 1} with -num_parts {num_parts}, not {part_id}.")
    if splits and not out_of_fold:
        raise UserError("--splits is only used with --out-of-fold. Pass both or neither.")
    ensemble.check_previous_stage(given=previous_stage is not None)
    dataset = ensemble.dataset
    outputs = Outputs.choose(dataset.labels, maps, labels, lesions, calibration)
    held_out = Splits(ensemble.members, Path(splits) if splits else None) if out_of_fold else None
    found, strays = dataset.images(Path(images))
    if strays:
        logger.warning(
            "Left out, since their names have no channel number: %s.", ", ".join(p.name for p in strays[:10])
        )
    earlier_masks = dataset.masks(Path(previous_stage)) if previous_stage else None

    def inspect(name: str) -> _Case:
        files = dataset.channel_files(name, found[name])
        grid = dataset.reader.format.grid(files[0])
        if earlier_masks is not None and name not in earlier_masks:
            raise UserError(f"{previous_stage} has no mask {name}{dataset.ending}. Predict it with the previous stage.")
        mask = earlier_masks[name] if earlier_masks else None
        checksums = [sha256(path) for path in [*files, *([mask] if mask else [])]]
        members = held_out.unseen_by(name) if held_out else ensemble.members
        return _Case(name, files, mask, grid, members, [*checksums, *dataset.reader.format.outside_file(grid)])

    failures: dict[str, str] = {}
    cases = run_cases(inspect, list(found)[part_id::num_parts], failures, default_workers())
    if failures and not cases:
        raise CasesFailedError(failures)
    run = describe_run(
        "predict",
        dataset,
        {**ensemble.settings, **outputs.settings, "out_of_fold": out_of_fold, "save_probabilities": save_probabilities},
        [member.describe() for member in ensemble.members],
        ensemble.fingerprint,
        found,
        images=str(Path(images).absolute()),
        device=str(ensemble.device),
        precision=ensemble.precision,
    )
    result = ResultWriter(Path(output), dataset, outputs.with_caveats(run))
    numbers = {member: number for number, member in enumerate(ensemble.members)}
    sources = {name: {"files": c.checksums, "members": [numbers[m] for m in c.members]} for name, c in cases.items()}
    todo = [cases[name] for name in result.claim(sources, overwrite=overwrite)]
    _announce(ensemble, todo, len(cases))
    overlap = not any(is_large(case.grid, dataset.labels) for case in todo)

    def write(item: tuple[_Case, Scan, Prediction]) -> None:
        case, scan, prediction = item
        record = {"inputs": sources[case.name], "device": run["device"], "precision": run["precision"]}
        record["trained_on"] = any(member.was_trained_on(case.name) for member in case.members)
        with result.staging(case.name, record) as stage:
            with timed("write", case.seconds):
                maps = outputs.calibrated(prediction, case.grid, run)
                record |= write_case(stage, case.name, maps, case.grid, outputs, min(write_workers, 2))
                if save_probabilities:
                    _write_as_stock(stage, case.name, prediction, scan)
            record["seconds"] = case.seconds
        logger.info("%s is done.", case.name)

    predictions = _predictions(ensemble, todo, result.folder, read_workers * overlap, failures, progress)
    for item, written in ahead(write, predictions, write_workers * overlap):
        with isolating(item[0].name, failures):
            written()
        del item, written  # or this case's moments would live through the next case
    result.finish()
    if failures:
        raise CasesFailedError(failures)
    return [case.name for case in todo]


def _predictions(
    ensemble: Ensemble,
    cases: Sequence[_Case],
    scratch: Path,
    workers: int,
    failures: dict[str, str],
    progress: Progress,
) -> Iterator[tuple[_Case, Scan, Prediction]]:
    def prepare(case: _Case) -> PreparedCase:
        with timed("read", case.seconds):
            return ensemble.prepare(case.files, case.previous_stage)

    def run(case: _Case, prepared: PreparedCase, before: int) -> tuple[_Case, Scan, Prediction]:
        with timed("members", case.seconds):
            prediction = ensemble.run(
                prepared, case.members, scratch=scratch, progress=lambda done, _: progress(before + done, total)
            )
        return case, prepared.scan, prediction

    total, finished = sum(len(case.members) for case in cases), 0
    for case, prepared in ahead(prepare, cases, workers):
        with isolating(case.name, failures):
            yield run(case, prepared(), finished)
        del prepared
        finished += len(case.members)
        progress(finished, total)


def _announce(ensemble: Ensemble, todo: Sequence[_Case], cases: int) -> None:
    logger.info("%d member(s) on %s in %s:", len(ensemble.members), ensemble.device, ensemble.precision)
    for fold, count in Counter(member.fold_folder for member in ensemble.members).items():
        names = list(dict.fromkeys(m.checkpoint.path.name for m in ensemble.members if m.fold_folder == fold))
        span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        logger.info("  %s/%s: %d (%s)", fold.parent.name, fold.name, count, span)
    logger.info("%d case(s) to predict, %d done before.", len(todo), cases - len(todo))
    warn_if_alone(min((len(case.members) for case in todo), default=0))


def _write_as_stock(stage: ResultFolder, case: str, prediction: Prediction, scan: Scan) -> None:
    heads = (scan.frame.view(head) for head in prediction.heads())
    npz.write_heads(stage.folder / f"{case}.npz", heads, (prediction.labels.heads, *scan.frame.shape))
    (stage.folder / f"{case}.pkl").write_bytes(pickle.dumps(scan.properties))
