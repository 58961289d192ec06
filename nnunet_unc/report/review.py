"""The review page: its entries, their pictures, and the HTML."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np

from nnunet_unc.io.files import digest
from nnunet_unc.io.tables import as_text
from nnunet_unc.report.colours import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS
from nnunet_unc.report.crops import ITEMS_PER_FILE, Cropper, focus_points
from nnunet_unc.report.pages import render_page
from nnunet_unc.results.case import CaseResult
from nnunet_unc.results.decisions import KINDS, check_code
from nnunet_unc.results.verdicts import Verdict

_COLUMNS = ["voxels", "volume_ml", "x", "y", "z", "lsu", "votes", "mean_probability", "mean_entropy"]


def review_page(
    title: str,
    entries: list[dict[str, Any]],
    verdicts: Mapping[tuple[str, str], Verdict],
    note: str | None,
    failures: dict[str, str],
) -> bytes:
    """Render review.html from the entries of all cases.

    `verdicts` holds those of `triage` by case and label, if there are any, and `failures` the cases that are left out.
    """
    if verdicts:
        entries = [entry | {"triage": asdict(verdicts[entry["case"], entry["label"]])} for entry in entries]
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
    return render_page("review.html", title=title, notices=notices, data=data)


def review_entry(case: CaseResult, image: np.ndarray, label: str, name: str, pictures: Path) -> dict[str, Any]:
    """Describe one label of one case for the page, and write its pictures into the folder `pictures`."""
    assessment, scheme = case.assessment(label), case.labels
    tops = {kind: scheme.largest(kind) for kind in case.kinds_to_show(label)}
    layers = {kind: (case.map(kind, label), top) for kind, top in tops.items()}
    cropper = Cropper(case.grid, image, scheme.mask(case.mask, label), layers)
    rows, checks = {}, {}
    for kind, findings in zip(KINDS, (assessment.lesions, assessment.candidates), strict=True):
        for file, content in cropper.scripts(findings.components, f"{name}-{kind}"):
            (pictures / file).write_bytes(content)
        cursor = focus_points(findings.components, case.grid)[:, ::-1] + 1  # ITK-SNAP counts x, y, z from 1
        table = findings.table[_COLUMNS].assign(i=cursor[:, 0], j=cursor[:, 1], k=cursor[:, 2])
        rows[kind] = json.loads(table.to_json(orient="values", double_precision=5))
        checks[kind] = check_code(case.name, label, kind, findings.components)
    scores = assessment.case | {
        "doubt": 1 - assessment.case["pairwise_dice"] if case.members > 1 else assessment.mean_entropy
    }
    return {
        "case": case.name,
        "label": label,
        "cells": [as_text(case.name), as_text(label)],
        "pictures": name,
        "members": case.members,
        "voxels": len(assessment.lesions.components.indices),
        "layers": list(tops.items()),
        "rows": rows,
        "checks": checks,
        **{key: None if math.isnan(value) else float(value) for key, value in scores.items()},
    }
