"""The page and the tables of `explain`, as files."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from nnunet_unc.interpret.analyses import Analysis
from nnunet_unc.interpret.glossary import describe
from nnunet_unc.interpret.location import by_structure
from nnunet_unc.interpret.regression import MIN_PER_PATIENT
from nnunet_unc.interpret.significance import MIN_PATIENTS_FOR_P_VALUES, NEAR_COPY
from nnunet_unc.io.tables import to_csv
from nnunet_unc.metrics.intervals import MIN_PATIENTS
from nnunet_unc.report import explanation_figures as drawn
from nnunet_unc.report.figures import figure_files, picture
from nnunet_unc.report.pages import render_page

_BARS = 15


def _stacked(analyses: Sequence[Analysis], tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    named = {(a.run, a.label, a.target): table for a, table in zip(analyses, tables, strict=True)}
    return pd.concat(named, names=["run", "label", "target", None]).droplevel(-1).reset_index()


def explanation_files(
    analyses: Sequence[Analysis], registrations: Mapping[str, Any], notices: Sequence[Any], settings: Mapping[str, Any]
) -> dict[str, bytes]:
    """Tables that would have no rows are left out, but for features.csv."""
    tables, fitted = {}, [analysis for analysis in analyses if analysis.regression]
    for name in ("scores", "coefficients", "significance") if fitted else ():
        tables[name] = _stacked(fitted, [getattr(analysis.regression, name) for analysis in fitted])
    if fitted:
        families, meanings = zip(*map(describe, tables["coefficients"]["feature"]), strict=True)
        tables["coefficients"] = tables["coefficients"].assign(family=families, meaning=meanings)
    if located := [analysis for analysis in analyses if "structure" in analysis.measures]:
        tables["structures"] = _stacked(located, [by_structure(a.measures, a.target) for a in located])
    tables["registration"] = pd.DataFrame(
        {"case": case, "problem": own.problem or "", **vars(own.fit)} for case, own in registrations.items()
    )
    tables = {name: table for name, table in tables.items() if len(table)}
    tables["features"] = pd.concat([analysis.table() for analysis in analyses], ignore_index=True)
    files = {f"{name}.csv": to_csv(table) for name, table in tables.items()}

    sections = {a.label: [other for other in analyses if other.label == a.label] for a in analyses}
    for label, own in sections.items():
        drawings, target = {}, " or ".join(dict.fromkeys(a.target_name for a in own))  # one member has no LSU
        if panels := {a.run: top for a in own if a.regression and len(top := a.regression.leading(_BARS))}:
            drawings["coefficients"] = partial(drawn.coefficient_bars, panels, target)
        if "structures" in tables and len(rows := tables["structures"].query("label == @label")):
            drawings["structures"] = partial(drawn.structure_means, rows, target)
        for number, analysis in enumerate(own, 1):
            if analysis.galleries:
                drawings[f"gallery{number}"] = partial(drawn.gallery, analysis.galleries, analysis.target_name)
        files |= figure_files(drawings, label)
    files["report.html"] = render_page(
        "explanation.html",
        sections=sections,
        picture=partial(picture, files),
        registrations=registrations,
        notices=notices,
        describe=describe,
        short_name=drawn.short_name,
        limits={
            "interval": MIN_PATIENTS,
            "p": MIN_PATIENTS_FOR_P_VALUES,
            "per_patient": MIN_PER_PATIENT,
            "copy": NEAR_COPY,
        },
        **settings,
    )
    return files
