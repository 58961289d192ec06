"""Explain lesion uncertainty by lesion features (Molchanova et al. 2024), from result folders to a page."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.interpret.analyses import RegressionConfig
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.features import Extractor
from nnunet_unc.interpret.locating import Locator
from nnunet_unc.interpret.radiomics.library import open_extractor
from nnunet_unc.interpret.train_test import Folders, TrainTestRuns
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.covariates import covariates
from nnunet_unc.io.files import StrPath, as_list
from nnunet_unc.io.grid import Grid, to_canonical
from nnunet_unc.parallel import Processes, Progress, default_workers, executor, no_progress, run_cases, shared
from nnunet_unc.report.explanation import explanation_files
from nnunet_unc.results.output_folder import OutputFolder

logger = logging.getLogger(__name__)
Z_BIN_WIDTH, RAW_BIN_WIDTH = 0.1, 25


def explain(
    train: Folders,
    images: Folders,
    output: StrPath,
    *,
    test: Folders | None = None,
    reference: Folders | None = None,
    cases: StrPath | None = None,
    target: str | None = None,
    scale: Literal["lesion", "case"] = "lesion",
    seeds: int = 10,
    paper: bool = False,
    normalize: bool = True,
    bin_width: float | None = None,
    mask: Folders | None = None,
    radiomics_params: StrPath | None = None,
    atlas: StrPath = "mni",
    atlas_names: StrPath | None = None,
    template: StrPath | None = None,
    in_mni: bool = False,
    transforms: StrPath | None = None,
    channel: int = 0,
    cache: StrPath | None = None,
    note: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Regress uncertainty on features, write the page and its tables, and return the path of report.html.

    If no regression is possible, the features and the page are written and `UserError` says why. A case that cannot be
    read is left out of every run, and `CasesFailedError` is raised at the end.

    Args:
        train, test: result folders or stock probability folders. Several runs are paired in order.
        images, reference, mask: one folder or several, which between them hold each case once.
        cases: a table with the columns `case` and `patient`; any others are covariates.
        target: a column of lesions.csv, by default `lsu`; at case scale one of cases.csv, by default `psu`.
        paper: leave out the surroundings and the covariates.
        normalize: z-score each channel within `mask`, or within the image's foreground.
        bin_width: of the grey levels; by default 0.1 for z-scores and 25 otherwise.
        radiomics_params: a parameter file with which PyRadiomics runs. It alone then says how intensities enter.
        atlas: "mni", "none", or a label image. `atlas_names` is its table, and `template` the brain whose space it
            is in, unless that is MNI.
        in_mni, transforms: the images are in the atlas' space, or a folder holds each case's ITK affine.
        channel: the one that is registered and shown.
        cache: where features are kept for later analyses; by default within `output`.
        scheduler: the address of a Dask scheduler, whose workers extract the features.
    """
    threads = default_workers(workers)
    analyst = RegressionConfig(target, scale, seeds, threads)
    _check_intensities(bin_width, normalize=normalize, masked=bool(mask), library=bool(radiomics_params))
    if str(atlas).casefold() == "none" and (atlas_names or template or in_mni or transforms):
        raise UserError("--atlas none leaves location out, so the other location options have no use. Leave them out.")

    def path(given: StrPath | None) -> Path | None:
        return shared(given, scheduler) if given else None

    def folders(given: Folders | None) -> list[Path]:
        return [shared(folder, scheduler) for folder in as_list(given)]

    output = shared(output, scheduler)
    inputs = [
        *as_list(train),
        *as_list(test),
        *as_list(images),
        *as_list(reference),
        *as_list(mask),
        cases,
        atlas_names,
    ]
    folder = OutputFolder(output, "explain", inputs)
    splits = TrainTestRuns.open(folders(train), folders(test))
    dataset = next(iter(splits.runs.values()))["train"].dataset
    if not 0 <= channel < len(dataset.channels):
        raise UserError(f"--channel counts the channels {list(dataset.channels)} from 0, so it cannot be {channel}.")
    cohort = Cohort.read(path(cases), list(splits.split_of))
    splits.require_apart(cohort.patients, "patient")
    patient_features = covariates({} if paper else cohort.columns, cases)
    if parameters := path(radiomics_params):
        open_extractor(parameters)
    failures: dict[str, str] = {}
    grids = run_cases(lambda case: _grid(splits, case), list(splits.split_of), failures, threads)
    _require_any(grids, failures)
    locator = None
    if str(atlas).casefold() != "none":
        if not all(grid.physical and min(grid.shape) > 1 for grid in grids.values()):
            raise UserError("An atlas needs 3D images with a position in millimetres. Pass --atlas none.")
        own = None if str(atlas).casefold() == "mni" else path(atlas)
        locator = Locator.choose(own, path(atlas_names), path(template), path(transforms), in_mni=in_mni)
    normalize = normalize and not parameters
    extractor = Extractor(
        dataset,
        splits.labels,
        splits.find(folders(images), lambda folder: dataset.images(folder)[0]),
        splits.find(folders(reference), dataset.masks) if reference else None,
        splits.find(folders(mask), dataset.masks) if mask else None,
        normalize,
        bin_width or (Z_BIN_WIDTH if normalize else RAW_BIN_WIDTH),
        parameters,
        not paper,
        locator,
        channel,
        Counter(replace(to_canonical(grid), full_shape=()) for grid in grids.values()).most_common(1)[0][0],
        _open_cache(folder, path(cache)),
    )
    with executor(Processes(threads) if parameters else threads, scheduler) as pool:
        found = run_cases(
            lambda case: extractor(case, splits.folders(case)),
            list(grids),
            failures,
            pool,
            lambda n, of: progress(n, 2 * of),
        )
    _require_any(found, failures)
    splits.require_apart({case: own.checksums for case, own in found.items()}, "image")

    analyses = analyst.analyse_all(
        found, splits, cohort.patients, patient_features, extractor, lambda n, of: progress(of + n, 2 * of)
    )

    registrations = {case: own.registration for case, own in found.items() if own.registration}
    notices = [*splits.notices(list(found)), *(locator.notices(registrations) if locator else ())]
    if not cohort.named:
        notices.append("Each case was taken for a different patient. If some share one, name them with --cases.")
    for notice in [*notices, *(f"{a.run}, {a.label}: {message}" for a in analyses for message in a.messages)]:
        logger.warning("%s", notice)
    if failures:
        notices.append(f"Left out, since they could not be read: {', '.join(sorted(failures))}.")
    settings = {name: getattr(extractor, name) for name in ("normalize", "bin_width", "surroundings")}
    settings |= {"scale": scale, "seeds": seeds, "masked": bool(mask), "parameters": parameters and parameters.name}
    settings |= {"atlas": locator and Path(atlas).name, "registered": not (in_mni or transforms)}
    with folder:
        folder.publish(explanation_files(analyses, registrations, [note] * bool(note) + notices, settings))
    if failures:
        raise CasesFailedError(failures)
    if not any(analysis.regression for analysis in analyses):
        raise UserError(f"{analyses[0].messages[-1]} The features are in {output / 'features.csv'}.")
    return output / "report.html"


def _check_intensities(bin_width: float | None, *, normalize: bool, masked: bool, library: bool) -> None:
    if bin_width is not None and not 0 < bin_width < math.inf:
        raise UserError(f"--bin-width must be positive, not {bin_width}.")
    if library and (bin_width or masked):
        raise UserError(
            "With --radiomics-params, that file says how intensities enter. Leave out --bin-width and --mask."
        )
    if masked and not normalize:
        raise UserError("--mask is where intensities are normalised. Leave it out, or --no-normalize.")


def _grid(splits: TrainTestRuns, case: str) -> Grid:
    for folder in splits.folders(case).values():
        folder.record(case)
    return next(iter(splits.folders(case).values())).grid(case)


def _require_any(done: Mapping[str, object], failures: Mapping[str, str]) -> None:
    if not done:
        raise UserError(f"None of the {len(failures)} case(s) can be used. {min(failures)}: {failures[min(failures)]}")


def _open_cache(output: OutputFolder, cache: Path | None) -> Cache:
    """Mark the output folder first, since the cache may lie within it."""
    with output:
        return Cache.open(cache or output.path / "cache")
