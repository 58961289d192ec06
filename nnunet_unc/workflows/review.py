"""Build the review page: cases and lesions, most doubtful first."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np

from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.io.files import StrPath, digest, publish
from nnunet_unc.io.tables import as_text
from nnunet_unc.parallel import Progress, default_workers, executor, no_progress, run_cases, shared
from nnunet_unc.report.colours import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS
from nnunet_unc.report.crops import ITEMS_PER_FILE, Cropper, focus_points
from nnunet_unc.report.pages import render_page
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.decisions import KINDS, check_code
from nnunet_unc.results.folder import open_predictions

_COLUMNS = ["voxels", "volume_ml", "x", "y", "z", "lsu", "votes", "mean_probability", "mean_entropy"]


def write_review(
    result: StrPath,
    images: StrPath,
    output: StrPath,
    *,
    channel: int = 0,
    note: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Write review.html and its pictures for a result folder or a stock probability folder, and return its path.

    A case that cannot be shown is named on the page; the others are written, and `CasesFailedError` is raised.
    `scheduler` is the address of a Dask scheduler, whose workers then draw the cases.
    """
    output, folder = shared(output, scheduler), open_predictions(shared(result, scheduler))
    files, _ = folder.dataset.images(shared(images, scheduler))
    cases = sorted({*folder.cases(), *folder.unfinished()})
    if not folder.labels():
        raise UserError(f"{result} has no probability maps. Predict again without --maps.")
    if not any(channel in files.get(case, {}) for case in cases):
        raise UserError(
            f"{images} has no image like {cases[0]}_{channel:04d}{folder.dataset.ending}. Check --images and --channel."
        )
    numbers, pictures = {case: number for number, case in enumerate(cases)}, output / "pictures"

    def draw(name: str) -> list[dict[str, Any]]:
        if channel not in files.get(name, {}):
            raise UserError(f"{images} has no image {name}_{channel:04d}{folder.dataset.ending}. Add it.")
        case = CaseResult.open(folder, name)
        image = folder.format.read_grey(files[name][channel], case.grid)
        return [_entry(case, image, label, f"{numbers[name]}-{n}", pictures) for n, label in enumerate(folder.labels())]

    failures: dict[str, str] = {}
    with executor(default_workers(workers), scheduler) as pool:
        publish(output, "review", {})  # an earlier page goes before its pictures do
        shutil.rmtree(pictures, ignore_errors=True)
        pictures.mkdir()
        entries = [entry for drawn in run_cases(draw, cases, failures, pool, progress).values() for entry in drawn]
    if not entries:
        raise UserError(f"None of the {len(cases)} case(s) can be shown. {cases[0]}: {failures[cases[0]]}")
    notices = [note] if note else []
    if failures:
        notices.append(f"Left out, since they could not be read: {', '.join(sorted(failures))}.")
    if any(entry["members"] == 1 for entry in entries):
        notices.append("With one member there is no LSU, variance or candidate. Those cases are ranked by entropy.")
    colours = {"probability": PROBABILITY_COLOURS, "variance": UNCERTAINTY_COLOURS, "entropy": UNCERTAINTY_COLOURS}
    data = {
        "id": digest([entry["checks"] for entry in entries]),
        "entries": entries,
        "columns": [*_COLUMNS, "i", "j", "k"],
        "itemsPerFile": ITEMS_PER_FILE,
        "colours": {
            kind: mpl.colormaps[name](np.arange(256), bytes=True)[:, :3].tolist() for kind, name in colours.items()
        },
    }
    page = render_page("review.html", title=Path(result).resolve().name, notices=notices, data=data)
    publish(output, "review", {"review.html": page})
    if failures:
        raise CasesFailedError(failures)
    return output / "review.html"


def _entry(case: CaseResult, image: np.ndarray, label: str, name: str, pictures: Path) -> dict[str, Any]:
    """One label of one case, for the page. Its pictures go to disk."""
    found, scheme = case.assessment(label), case.maps.labels
    tops = {kind: scheme.largest(kind) for kind in case.kinds_to_show(label)}
    layers = {kind: (case.map(kind, label), top) for kind, top in tops.items()}
    cropper = Cropper(case.grid, image, scheme.mask(case.mask, label), layers)
    rows, checks = {}, {}
    for kind, findings in zip(KINDS, (found.lesions, found.candidates), strict=True):
        for file, content in cropper.scripts(findings.components, f"{name}-{kind}"):
            (pictures / file).write_bytes(content)
        cursor = focus_points(findings.components, case.grid)[:, ::-1] + 1  # ITK-SNAP counts x, y, z from 1
        table = findings.table[_COLUMNS].assign(i=cursor[:, 0], j=cursor[:, 1], k=cursor[:, 2])
        rows[kind] = json.loads(table.to_json(orient="values", double_precision=5))
        checks[kind] = check_code(case.name, label, kind, findings.components)
    scores = found.case | {"doubt": 1 - found.case["pairwise_dice"] if case.maps.members > 1 else found.mean_entropy}
    return {
        "case": case.name,
        "label": label,
        "cells": [as_text(case.name), as_text(label)],
        "pictures": name,
        "members": case.maps.members,
        "voxels": len(found.lesions.components.indices),
        "layers": list(tops.items()),
        "rows": rows,
        "checks": checks,
        **{key: None if math.isnan(value) else float(value) for key, value in scores.items()},
    }
