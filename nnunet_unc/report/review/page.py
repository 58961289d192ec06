"""The review page itself: its cases in reading order, and what it says of the result as a whole."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np

from nnunet_unc.io.files import digest
from nnunet_unc.metrics.table import review_measures
from nnunet_unc.report.colours import PROBABILITY_COLOURS, UNCERTAINTY_COLOURS
from nnunet_unc.report.pages import render_page
from nnunet_unc.results.corrections.decisions import FORMAT
from nnunet_unc.results.result import Result
from nnunet_unc.triaging.table import Verdict, scan_verdict

PAGE = "review.html"
PICTURES = "pictures"
Verdicts = Mapping[tuple[str, str], Verdict]
Content = dict[str, Any]
"""The JSON data of one case."""
_COLOUR_MAPS = {"probability": PROBABILITY_COLOURS, "variance": UNCERTAINTY_COLOURS, "entropy": UNCERTAINTY_COLOURS}


def review_files(
    result: Result,
    cases: Mapping[str, Content],
    *,
    verdicts: Verdicts,
    channel: int,
    note: str | None,
    left_out: Sequence[str],
) -> dict[str, bytes]:
    """Return by name review.html, and the small script from which an open page learns that it was built again.

    Args:
        cases: what `prepare_case` gave for the cases of `result`, by name.
        verdicts: those of `triage` by case and label, if there are any.
        channel: the number of the channel that is shown first.
        note: a line for the top of the page.
        left_out: the cases that could not be read.
    """
    notices = [note] if note else []
    if left_out:
        notices.append(f"Left out, since they failed: {', '.join(sorted(left_out))}.")
    title = result.folder.resolve().name
    calibration = result.run.settings.calibration
    fits = calibration.labels if calibration else {}
    ordered = _in_triage_order(cases, result.probability_labels, verdicts) if verdicts else _worst_first(cases)
    data = {
        # The browser keeps decisions under this and the page's address. It stays the same when cases are added.
        "result": digest([title, result.run.ensemble_id])[:16],
        "format": FORMAT,
        "channel": channel,
        "cases": [case | {"confidence": round(case["confidence"], 4)} for case in ordered],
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


def _worst_first(cases: Mapping[str, Content]) -> list[Content]:
    """Order the cases: odd images and edited masks, those without an expected Dice, and the rest by rising estimate.

    Confidence decides among equals. It has another scale than the expected Dice, so the two are never compared.
    """

    def priority(name: str) -> tuple[bool, float, float, str]:
        case = cases[name]
        expected_dice = -math.inf if case["expectedDice"] is None else case["expectedDice"]
        return not case["reasons"], expected_dice, case["confidence"], name

    return [cases[name] for name in sorted(cases, key=priority)]


def _in_triage_order(cases: Mapping[str, Content], labels: Sequence[str], verdicts: Verdicts) -> list[Content]:
    """A case comes where its first label does, and has the verdict on its whole scan."""
    contents = []
    for name in sorted(cases, key=lambda name: min(verdicts[name, label].rank for label in labels)):
        verdict, reasons = scan_verdict({label: verdicts[name, label] for label in labels})
        contents.append(cases[name] | {"verdict": verdict, "reasons": reasons})
    return contents
