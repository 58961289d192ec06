"""Explain lesion uncertainty by lesion features (Molchanova et al. 2024), from result folders to a page."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from nnunet_unc.errors import UserError, name_some
from nnunet_unc.interpret.analysis import Analyser, Explanation, case_notices, registrations_of
from nnunet_unc.interpret.appearance import CohortAxes
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.extraction import Extractor
from nnunet_unc.interpret.inputs import InputFiles
from nnunet_unc.interpret.location.locator import Locator
from nnunet_unc.interpret.options import AppearanceOptions, LocationOptions, RegressionConfig
from nnunet_unc.interpret.radiomics.library import check_parameters
from nnunet_unc.interpret.radiomics.table import HUGE_VOXELS
from nnunet_unc.interpret.train_test import TrainTestRuns
from nnunet_unc.io.cohort import Cohort
from nnunet_unc.io.covariates import covariates
from nnunet_unc.io.files import StrPath, as_list
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.io.page_folder import PageFolder
from nnunet_unc.report.explanation import PAGE, explanation_files
from nnunet_unc.results.identity import scan_codes
from nnunet_unc.runtime.parallel import (
    Processes,
    Progress,
    no_progress,
    shared,
    workers_for,
)
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
Folders = StrPath | Sequence[StrPath]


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
    """Regress uncertainty on size and on features, and write the page and its tables.

    Args:
        train: result folders or stock probability folders to fit on. Several runs are set side by side.
        images: one folder or several, which between them hold each case once.
        output: the folder to write to.
        test: results of other patients to score on, one for each run of `train`.
        reference: folders of reference masks, which add the adjusted IoU. Some cases may lack one.
        cases: a table with the columns `case` and `patient`; any others are covariates.
        target: a column of lesions.csv, by default `lsu`; at case scale one of cases.csv, by default `psu`.
        scale: whether a row is a lesion or a case.
        seeds: how often the cross-validation is repeated with other folds.
        paper: leave out the surroundings and the covariates.
        normalize: z-score each channel within `mask`, or within the image's foreground.
        bin_width: of the grey levels; by default 0.1 for z-scores and 25 otherwise.
        mask: folders of masks within which to z-score.
        radiomics_params: a parameter file with which PyRadiomics runs. It alone then says how intensities enter.
        atlas: "mni", "none", or a label image.
        atlas_names: the file of that image's names, if it does not lie beside it.
        template: a brain in that image's space, if that is not MNI.
        in_mni: the images are in the atlas' space already.
        transforms: a folder that holds each case's ITK affine, with the template as the fixed image.
        channel: the number of the channel that is registered and shown.
        cache: where features are kept for later analyses; by default within `output`.
        note: a line for the top of the page.
        workers: the number of threads or processes; by default one for each core, up to 8.
        scheduler: the address of a Dask scheduler, whose workers extract the features.
        progress: is told how much of the work is done.

    Returns:
        The path of report.html.

    Raises:
        UserError: if no regression is possible. The features and the page are written all the same.
        CasesFailedError: at the end, if a case could not be read. It is left out of every run. An earlier page stays
            as it is if it has such a case, or if the other cases allow no regression.
    """

    def path(given: StrPath | None) -> Path | None:
        return shared(given, scheduler) if given else None

    def folders(given: Folders | None) -> list[Path]:
        return [shared(folder, scheduler) for folder in as_list(given)]

    runner = CaseRunner(workers, scheduler, progress)
    output = shared(output, scheduler)
    config = RegressionConfig(target=target, scale=scale, seeds=seeds)
    appearance = AppearanceOptions(
        normalize=normalize,
        masked=bool(mask),
        chosen_bin_width=bin_width,
        parameters=path(radiomics_params),
        surroundings=not paper,
    )
    location = None
    if str(atlas).casefold() != "none":
        location = LocationOptions(
            atlas=None if str(atlas).casefold() == "mni" else path(atlas),
            names=path(atlas_names),
            template=path(template),
            in_mni=in_mni,
            transforms=path(transforms),
        )
    elif atlas_names or template or in_mni or transforms:
        raise UserError("--atlas none leaves location out, so the other location options have no use. Leave them out.")

    runs = TrainTestRuns.open(folders(train), folders(test))
    inputs = [*runs.input_folders, *folders(images), *folders(reference), *folders(mask), cases, radiomics_params]
    inputs += location.files if location else []
    folder = PageFolder(output, "explain", inputs)
    if not 0 <= channel < len(runs.dataset.channels):
        raise UserError(
            f"--channel counts the channels {list(runs.dataset.channels)} from 0, so it cannot be {channel}."
        )
    if appearance.parameters:
        check_parameters(appearance.parameters)
    cohort = Cohort.read(path(cases), list(runs.split_of))
    runs.require_apart(cohort.patients, "patient")
    patient_features = covariates({} if paper else cohort.columns, cases)

    grids = runner.run_here(runs.grid, list(runs.split_of))
    runner.require_any(grids, "used")
    if location and not all(grid.physical and min(grid.shape) > 1 for grid in grids.values()):
        raise UserError("An atlas needs 3D images with a position in millimetres. Pass --atlas none.")
    extractor = Extractor(
        files=InputFiles.find(runs, images=folders(images), references=folders(reference), masks=folders(mask)),
        labels=runs.labels,
        options=appearance,
        locator=Locator.open(location) if location else None,
        channel=channel,
        axes=CohortAxes.of(grids.values()),
        cache=_open_cache(folder, path(cache), inputs),
    )
    with runner:
        features = runner.run(
            lambda case: extractor(case, runs.results_of(case)),
            list(grids),
            local=_local_workers(grids, appearance, runner.count),
            progress=runner.half(0),
        )
    runner.require_any(features, "used")
    scans = scan_codes([result for run in runs.runs.values() for result in run.values()], runs.split_of)
    shown = {name: scan for name, scan in scans.items() if name in features}
    folder.keep_if_more_complete(PAGE, scans, runner.failures)
    runs.require_apart({name: case.image_id for name, case in features.items()}, "image")

    analyser = Analyser(
        config=config,
        runs=runs,
        patients=cohort.patients,
        covariates=patient_features,
        extractor=extractor,
        workers=runner.count,
    )
    analyses = analyser(features, progress=runner.half(1))
    notices = list(case_notices(features, runs, extractor))
    if not cohort.named:
        notices.append("Each case was taken for a different patient. If some share one, name them with --cases.")
    for notice in notices:
        logger.warning("%s", notice)
    for analysis in analyses:
        for message in analysis.messages:
            logger.warning("%s, %s: %s", analysis.run, analysis.label, message)
    if runner.failures:
        notices.append(f"Left out, since they failed: {name_some(sorted(runner.failures))}.")
    explanation = Explanation(
        analyses=analyses,
        runs=runs,
        registrations=registrations_of(features),
        note=note,
        notices=notices,
        appearance=appearance,
        location=location,
        config=config,
    )

    if runner.failures and not explanation.has_regression and (output / PAGE).is_file():
        logger.warning("The cases that could be read allow no regression, so %s stays as it was.", output / PAGE)
    else:
        with folder:
            folder.replace_page(explanation_files(explanation), shown, runner.failures)
    runner.raise_failures()
    if not explanation.has_regression:
        raise UserError(f"{analyses[0].messages[-1]} The features are in {output / 'features.csv'}.")
    return output / PAGE


def _local_workers(grids: Mapping[str, Grid], appearance: AppearanceOptions, count: int) -> int | Processes:
    """PyRadiomics needs processes. Images that may hold huge lesions need threads, which take turns on those."""
    if appearance.parameters:
        return Processes(count)
    return count if any(math.prod(grid.shape) > HUGE_VOXELS for grid in grids.values()) else workers_for(grids, count)


def _open_cache(output: OutputFolder, cache: Path | None, inputs: Sequence[StrPath | None]) -> Cache:
    """Mark the output folder first, since the cache may lie within it."""
    with output:
        return Cache.open(cache or output.path / "cache", inputs)
