"""Predict a folder of images."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.inference.device import choose_device
from nnunet_unc.inference.ensemble import Ensemble
from nnunet_unc.inference.members import Splits
from nnunet_unc.inference.pipeline import Case, CaseJob, run_overlapped
from nnunet_unc.io.files import StrPath, sha256
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.parallel import Progress, default_workers, executor, no_progress, run_all, run_cases, shared
from nnunet_unc.results.outputs import Outputs, is_large, warn_if_alone
from nnunet_unc.results.writer import ResultWriter, describe_run

logger = logging.getLogger(__name__)
_CHECKED_CASES = 3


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
    more_devices: Sequence[str] = (),
    scheduler: str | None = None,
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
        more_devices: devices besides the ensemble's own. Each loads the members, and takes a case when it is free.
        scheduler: the address of a Dask scheduler. Each worker loads the members once, on the device that the ensemble
            was asked for or else on its best one.
    """
    if not 0 <= part_id < num_parts:
        raise UserError(f"-part_id must be from 0 to {num_parts - 1} with -num_parts {num_parts}, not {part_id}.")
    if splits and not out_of_fold:
        raise UserError("--splits is only used with --out-of-fold. Pass both or neither.")
    if scheduler and more_devices:
        raise UserError("A Dask worker uses one device. Start a worker for each, and name at most one -device.")
    for device in more_devices:
        choose_device(device)
    images, previous_stage = shared(images, scheduler), previous_stage and shared(previous_stage, scheduler)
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
    numbers = {member: number for number, member in enumerate(ensemble.members)}

    def inspect(name: str) -> Case:
        files = dataset.channel_files(name, found[name])
        grid = dataset.reader.format.grid(files[0])
        if earlier_masks is not None and name not in earlier_masks:
            raise UserError(f"{previous_stage} has no mask {name}{dataset.ending}. Predict it with the previous stage.")
        mask = earlier_masks[name] if earlier_masks else None
        checksums = [sha256(path) for path in [*files, *([mask] if mask else [])]]
        members = [numbers[member] for member in (held_out.unseen_by(name) if held_out else ensemble.members)]
        return Case(name, files, mask, grid, members, [*checksums, *dataset.reader.format.outside_file(grid)])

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
    )
    result = ResultWriter(shared(output, scheduler), dataset, outputs.with_caveats(run))
    sources = {name: case.inputs for name, case in cases.items()}
    earlier = result.earlier_run()
    with executor(0, scheduler) as pool:
        todo = [cases[name] for name in result.claim(sources, overwrite=overwrite)]
        _announce(ensemble, todo, len(cases), scheduler)
        job = CaseJob(ensemble, result, outputs, save_probabilities, write_workers)
        if ensemble.fast:
            # On the folder's first cases, whichever are left to do, so that parts and reruns decide alike.
            def first_cases(members: list[int]) -> list[Case]:
                inspected = (cases.get(name) or run_cases(inspect, [name], {}, 0).get(name) for name in found)
                return list(itertools.islice((c for c in inspected if c and c.members == members), _CHECKED_CASES))

            checks = {} if overwrite else {tuple(own["members"]): own for own in earlier.get("shortcut", [])}
            due = [list(members) for members in dict.fromkeys(tuple(c.members) for c in todo) if members not in checks]
            if due:
                logger.info("Checking --fast against the full computation, on a few tiles.")
            samples = [first_cases(members) for members in due]
            made = run_all(job.check, samples, pool) if scheduler else list(map(job.check, samples))
            result.note(shortcut=[*checks.values(), *made])
            _announce_shortcut(result.run["shortcut"] if todo else [])
        if scheduler:
            by_name = {case.name: case for case in todo}
            run_cases(lambda name: job.whole(by_name[name]), list(by_name), failures, pool, progress)
        else:
            overlap = not any(is_large(case.grid, dataset.labels) for case in todo)
            jobs = [
                job,
                *(replace(job, ensemble=ensemble.on(device)) for device in more_devices[: max(len(todo) - 1, 0)]),
            ]
            run_overlapped(jobs, todo, read_workers * overlap, write_workers * overlap, failures, progress)
    result.finish()
    if failures:
        raise CasesFailedError(failures)
    return [case.name for case in todo]


def _announce(ensemble: Ensemble, todo: Sequence[Case], cases: int, scheduler: str | None) -> None:
    where = f"the workers of {scheduler}" if scheduler else f"{ensemble.device} in {ensemble.precision}"
    logger.info("%d member(s) on %s:", len(ensemble.members), where)
    for fold, count in Counter(member.fold_folder for member in ensemble.members).items():
        names = list(dict.fromkeys(m.checkpoint.path.name for m in ensemble.members if m.fold_folder == fold))
        span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        logger.info("  %s/%s: %d (%s)", fold.parent.name, fold.name, count, span)
    logger.info("%d case(s) to predict, %d done before.", len(todo), cases - len(todo))
    warn_if_alone(min((len(case.members) for case in todo), default=0))


def _announce_shortcut(records: Sequence[Mapping[str, Any]]) -> None:
    for record in records:
        if not record["checks"]:
            logger.warning("--fast has nothing to save here: it needs mirrors, and several snapshots of a fold.")
        for check in record["checks"]:
            groups, found = len(check["anchored"]) + len(check["in_full"]), check["as_used"] or check["one_mirror"]
            figures = f"too little of {', '.join(record['cases'])} is uncertain to check it"
            if found["dice"] is not None:
                figures = (
                    f"on {check['tiles']} tiles, Dice {found['dice']:.4f}, variance correlation "
                    f"{found['variance_correlation']:.4f} and ratio {found['variance_ratio']:.3f}"
                )
            mirrors = f", with {', '.join(map(str, check['mirrors']))} mirror(s) a member" * bool(check["mirrors"])
            logger.log(
                logging.WARNING if check["in_full"] else logging.INFO,
                "--fast holds for %d of %d group(s) of members%s (%s).%s",
                *(len(check["anchored"]), groups, mirrors, figures),
                " The others are computed in full." * bool(check["in_full"]),
            )
