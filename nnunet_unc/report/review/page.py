"""The review page itself: its cases in reading order, and what it says of the result as a whole."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np

from nnunet_unc.io.files import digest
from nnunet_unc.metrics.table import review_measures
from nnunet_unc.report.colours import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS
from nnunet_unc.report.pages import render_page
from nnunet_unc.report.review.case import ReviewCase
from nnunet_unc.results.decisions import FORMAT
from nnunet_unc.results.result import Result
from nnunet_unc.triaging.table import VERDICTS, Verdict

PAGE = "review.html"
PICTURES = "pictures"
Verdicts = Mapping[tuple[str, str], Verdict]
_COLOUR_MAPS = {"probability": PROBABILITY_COLOURS, "variance": UNCERTAINTY_COLOURS, "entropy": UNCERTAINTY_COLOURS}


def review_files(
    result: Result,
    cases: Sequence[ReviewCase],
    *,
    verdicts: Verdicts,
    channel: int,
    note: str | None,
    left_out: Sequence[str],
) -> dict[str, bytes]:
    """Return by name review.html, and the small script from which an open page learns that it was built again.

    Args:
        cases: the cases of `result` whose pictures are written.
        verdicts: those of `triage` by case and label, if there are any.
        channel: the number of the channel that is shown first.
        note: a line for the top of the page.
        left_out: the cases that could not be read.
    """
    notices = [note] if note else []
    if left_out:
        notices.append(f"Left out, since they could not be read: {', '.join(sorted(left_out))}.")
    title = result.folder.resolve().name
    calibration = result.run.settings.calibration
    fits = calibration.labels if calibration else {}
    data = {
        # The browser keeps decisions under this and the page's address. It stays the same when cases are added.
        "result": digest([title, result.run.ensemble_id])[:16],
        "format": FORMAT,
        "channel": channel,
        "cases": _in_triage_order(cases, result.probability_labels, verdicts) if verdicts else _by_confidence(cases),
        "levels": {label: fit.bounds.level for label, fit in fits.items() if fit.bounds},
        "measures": [
            {"name": row.name, "title": row.title, "definition": row.definition, "style": row.style, "unit": row.unit}
            for row in review_measures()
        ],
        "colours": {
            kind: mpl.colormaps[name](np.arange(256), bytes=True)[:, :3].tolist() for kind, name in _COLOUR_MAPS.items()
        },
    }
    data["build"] = digest(data)[:16]
    # Compact JSON within a script element, where only "<" could end the element or open a comment.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return {
        f"{PICTURES}/build.js": f'document.currentScript.receive("{data["build"]}");\n'.encode(),
        PAGE: render_page("review/page.html", title=title, notices=notices, data=text),
    }


def _by_confidence(cases: Sequence[ReviewCase]) -> list[dict[str, Any]]:
    """Order the cases as `triage` orders those that need review: odd images first, then by rising confidence."""
    ordered = sorted(cases, key=lambda case: (not case.objections, case.confidence, case.name))
    return [_with_reasons(case, None, case.objections) for case in ordered]


def _in_triage_order(cases: Sequence[ReviewCase], labels: Sequence[str], verdicts: Verdicts) -> list[dict[str, Any]]:
    """A case comes where its first label does, and has the worst verdict of its labels and the reasons of all."""
    contents = []
    for case in sorted(cases, key=lambda case: min(verdicts[case.name, label].rank for label in labels)):
        labels_by_reason: dict[str, list[str]] = {}
        for label in labels:
            labels_by_reason.setdefault(verdicts[case.name, label].reasons, []).append(label)
        reasons = [
            reason if len(concerned) == len(labels) else f"{', '.join(concerned)}: {reason}"
            for reason, concerned in labels_by_reason.items()
            if reason
        ]
        worst = min((verdicts[case.name, label].verdict for label in labels), key=VERDICTS.index)
        contents.append(_with_reasons(case, worst, reasons))
    return contents


def _with_reasons(case: ReviewCase, verdict: str | None, reasons: list[str]) -> dict[str, Any]:
    return case.content | {"verdict": verdict, "reasons": reasons, "confidence": round(case.confidence, 4)}
