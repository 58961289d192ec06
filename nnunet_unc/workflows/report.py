"""Score runs against reference masks, and write the page, its figures and its tables."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.calibration.scores import REGIONS, CaseScore, CohortScore, score_runs
from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.evaluation.summaries import MIN_PATIENTS
from nnunet_unc.inference.moments import entropy
from nnunet_unc.io.files import StrPath, check_owner, publish
from nnunet_unc.io.grid import Grid
from nnunet_unc.io.results import Predictions, ResultFolder, file_name, open_predictions
from nnunet_unc.parallel import Progress, default_workers, no_progress, run_all, run_cases
from nnunet_unc.report import figures
from nnunet_unc.report.pages import render_page
from nnunet_unc.report.planes import Plane
from nnunet_unc.report.tables import report_tables

logger = logging.getLogger(__name__)
_EXAMPLE_CASES, _EXAMPLE_RUNS, _EXAMPLE_LABELS = 4, 3, 5


@dataclass(frozen=True)
class _Study:
    runs: Mapping[str, Predictions]
    labels: Sequence[str]
    reference_folder: Path
    references: Mapping[str, Path]

    @property
    def first(self) -> Predictions:
        return next(iter(self.runs.values()))

    def reference(self, case: str) -> tuple[Grid, np.ndarray]:
        """The first run's grid, and the reference on it."""
        if case not in self.references:
            raise UserError(f"{self.reference_folder} has no mask {case}{self.first.dataset.ending}. Add it.")
        grid, path = self.first.grid(case), self.references[case]
        return grid, self.first.dataset.labels.validated(self.first.format.read(path, grid), path)

    def score(self, case: str) -> dict[str, list[CaseScore]]:
        """For each label, each run's score. Every file is read once, and one label's maps are held at a time."""
        for run in self.runs.values():
            run.require(case)
        scheme = self.first.dataset.labels
        grid, reference = self.reference(case)
        annotated = None if scheme.ignore is None else reference != scheme.ignore
        masks = [run.segmentation(case, grid) for run in self.runs.values()]
        maps = [run.probabilities(case, grid, self.labels) for run in self.runs.values()]
        return {
            label: score_runs(
                [scheme.mask(mask, label) for mask in masks],
                probabilities,
                scheme.mask(reference, label),
                annotated,
                grid.voxel_ml,
            )
            for label, *probabilities in zip(self.labels, *maps, strict=True)
        }

    def example(self, label: str, images: Mapping[str, Path], case: str) -> figures.ExampleRow:
        scheme = self.first.dataset.labels
        grid, reference = self.reference(case)
        plane = Plane.sharpest(grid)
        truth, predicted = (
            plane.stack(scheme.mask(mask, label)) for mask in (reference, self.first.segmentation(case, grid))
        )
        voxels = (truth | predicted).sum(axis=(1, 2))
        index = int(voxels.argmax()) if voxels.any() else len(voxels) // 2
        maps = {}
        for name, run in list(self.runs.items())[:_EXAMPLE_RUNS]:
            (probability,) = run.probabilities(case, grid, [label])
            maps[name, "probability"] = plane.stack(probability)[index].copy()
            if (variance := run.read_map("variance", label, case, grid)) is not None:
                maps[name, "variance"] = plane.stack(variance)[index].copy()
            else:
                maps[name, "entropy"] = entropy(np, maps[name, "probability"], regions=True)
        image = None
        try:
            if case in images:
                image = plane.stack(self.first.format.read_grey(images[case], grid))[index].copy()
        except UserError as error:
            logger.warning("The example of %s has no image: %s", case, error)
        return figures.ExampleRow(case, plane, image, truth[index].copy(), maps)


def write_report(
    runs: StrPath | Sequence[StrPath],
    reference: StrPath,
    output: StrPath,
    *,
    images: StrPath | None = None,
    note: str | None = None,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Report on result folders or stock probability folders, and return the path of report.html.

    All runs are scored on the same cases. A case that cannot be scored in every run is named on the page and left out
    of all; the report is written for the others, and `CasesFailedError` is raised.

    Args:
        images: the images for the example rows; by default, the folder that the runs were predicted from.
        note: a line for the top of the page.
    """
    check_owner(Path(output), "report")
    study = _open_study([runs] if isinstance(runs, str | os.PathLike) else runs, Path(reference))
    image_files = _image_files(study, images)
    cases = sorted({case for run in study.runs.values() for case in [*run.cases(), *run.unfinished()]})
    if not set(cases) & set(study.references):
        raise UserError(
            f"No mask in {reference} (such as {next(iter(study.references))}) is named like a case of "
            f"{study.first.folder} (such as {cases[0]}). Check --reference."
        )
    failures: dict[str, str] = {}
    workers = default_workers(workers)
    scored = run_cases(study.score, cases, failures, workers, progress)
    if not scored:
        raise UserError(f"None of the {len(cases)} case(s) could be scored. {cases[0]}: {failures[cases[0]]}")

    files: dict[str, bytes] = {}
    sections: list[dict[str, Any]] = []
    for number, label in enumerate(study.labels):
        scores = [
            CohortScore(name, label, {case: result[label][position] for case, result in scored.items()})
            for position, name in enumerate(study.runs)
        ]
        drawings = {"calibration": figures.render(partial(figures.calibration_curves, scores))}
        if number < _EXAMPLE_LABELS:
            rows = run_all(partial(study.example, label, image_files), _example_cases(scores[0]), workers)
            drawings["examples"] = figures.render(partial(figures.example_rows, rows))
        for name, drawing in drawings.items():
            files |= {f"{name}_{file_name(label)}.{ending}": content for ending, content in drawing.items()}
        pictures = {"curves": drawings["calibration"]["png"], "examples": drawings.get("examples", {}).get("png")}
        sections.append({"label": label, "scores": scores, **pictures})
    files |= report_tables([score for section in sections for score in section["scores"]])
    files["report.html"] = render_page(
        "report.html",
        cases=len(scored),
        notices=[*([note] if note else []), *_notices(study, list(scored), failures)],
        runs={name: _describe(run) for name, run in study.runs.items()},
        sections=sections,
        regions=REGIONS,
        min_patients=MIN_PATIENTS,
    )
    publish(Path(output), "report", files)
    if failures:
        logger.warning("%s leaves out the failed cases.", Path(output, "report.html"))
        raise CasesFailedError(failures)
    return Path(output, "report.html")


def _open_study(folders: Sequence[StrPath], reference: Path) -> _Study:
    paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (a link keeps its own name)
    if not paths or len(set(paths)) < len(paths):
        raise UserError("Give at least one run, and each only once.")
    depth = next(n for n in range(1, 999) if len({path.parts[-n:] for path in paths}) == len(paths))
    runs = {"/".join(path.parts[-depth:]): open_predictions(path) for path in paths}
    first = next(iter(runs.values()))
    for run in runs.values():
        first.dataset.require_same_labels(run.dataset, first.folder, run.folder)
    labels = [label for label in first.labels() if all(label in run.labels() for run in runs.values())]
    if not labels:
        raise UserError("No label has a probability map in every run. Predict again without --maps and --labels.")
    return _Study(runs, labels, reference, first.dataset.masks(reference))


def _image_files(study: _Study, images: StrPath | None) -> dict[str, Path]:
    """Each case's first channel. A folder that the user names must be there; a recorded one may have moved."""
    for folder in [Path(images)] if images else [run.image_folder() for run in study.runs.values()]:
        try:
            if folder:
                return {case: files[min(files)] for case, files in study.first.dataset.images(folder)[0].items()}
        except (UserError, OSError):
            if images:
                raise
    logger.warning("The example rows have no images. Name their folder with --images.")
    return {}


def _example_cases(score: CohortScore) -> list[str]:
    """Evenly spaced in rank from the best Dice to the worst, so that they are not picked to please."""
    dice = {name: case.overlap.dice for name, case in score.cases.items() if not math.isnan(case.overlap.dice)}
    ranked = sorted(dice, key=lambda name: -dice[name]) or list(score.cases)
    return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(_EXAMPLE_CASES, len(ranked)))]


def _describe(run: Predictions) -> str:
    if not isinstance(run, ResultFolder):
        return "stock nnU-Net output. It keeps one probability and no members, so there is no variance."
    settings, members = run.run["settings"], len(run.run["members"])
    if settings.get("out_of_fold"):
        return f"out of fold: each case has only those of the {members} members that never saw it."
    return (
        "one member, so there is no variance."
        if members == 1
        else f"the mean of {members} members' {settings['average']}."
    )


def _notices(study: _Study, scored: Sequence[str], failures: Mapping[str, str]) -> list[str]:
    notices = []
    if failures:
        notices.append(f"Left out, since they could not be scored: {', '.join(sorted(failures))}.")
    if unpredicted := set(study.references) - {*scored, *failures}:
        notices.append(f"{len(unpredicted)} reference mask(s) have no prediction and are not counted.")
    for name, run in study.runs.items():
        records = [run.record(case) or {} for case in scored] if isinstance(run, ResultFolder) else []
        if seen := sum(bool(record.get("trained_on")) for record in records):
            notices.append(
                f"{name}: {seen} case(s) have the name of a training case of its members. If they are the same scans, "
                "these scores are too good; predict them with --out-of-fold."
            )
    return notices
