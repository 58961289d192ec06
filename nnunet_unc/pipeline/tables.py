"""A case's rows of lesions.csv, candidates.csv and cases.csv, from its maps and what its calibration holds for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nnunet_unc.calibration.case_model import CaseSignals
from nnunet_unc.calibration.file import MemberCount
from nnunet_unc.calibration.lesion_model import LesionModel
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.results.applicability import Applicability
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import DICE_COLUMNS, INTERVAL_COLUMNS, StoredTable
from nnunet_unc.uncertainty.accessors import MAPS, RAW_PROBABILITY
from nnunet_unc.uncertainty.findings import Assessment, Columns
from nnunet_unc.uncertainty.moments import entropy


@dataclass(frozen=True)
class MapMeasures:
    """What one map says about the findings of one label, so that the map itself need not be held.

    Attributes:
        columns: those that it gives the lesions, and those that it gives the candidates.
        signals: what `triage` judges the mask by, if the map is the raw probability.
    """

    kind: str
    label: str
    columns: tuple[Columns, Columns]
    signals: CaseSignals | None

    @classmethod
    def of(cls, maps: CaseMaps, kind: str, label: str, boxed: BoxedMap, assessment: Assessment) -> "MapMeasures":
        """Measure `boxed`, which is the map of this kind and label in `maps`."""
        raw_kind = RAW_PROBABILITY if maps.has(RAW_PROBABILITY, label) else "probability"
        columns = assessment.map_measures(kind, boxed) if kind in MAPS else ({}, {})
        return cls(kind, label, columns, CaseSignals.of(boxed, assessment) if kind == raw_kind else None)


def tabulate(
    maps: CaseMaps,
    mask: LabelMap,
    assessments: Mapping[str, Assessment],
    measured: Iterable[MapMeasures],
    holds: Mapping[str, Applicability],
    members: MemberCount,
) -> dict[str, Any]:
    """Return the fields `tables` and `signals` of a case's record.

    Args:
        assessments: for each label that gets tables, what the members say about its part of `mask`.
        measured: what each of the result's maps says about it.
        holds: for each label, the parts of the calibration that hold for the case.
        members: those that predicted the case.
    """
    by_label: dict[str, list[MapMeasures]] = {label: [] for label in assessments}
    for measures in measured:
        by_label[measures.label].append(measures)
    tables = {}
    signals_by_label = {}
    for label, assessment in assessments.items():
        parts = holds[label]
        for measures in by_label[label]:
            assessment.add_columns(*measures.columns)
        if parts.lesion_model:
            has_entropy = any(measures.kind == "entropy" for measures in by_label[label])
            _add_p_real(maps, label, assessment, parts.lesion_model, members, has_entropy=has_entropy)
        signals = next((measures.signals for measures in by_label[label] if measures.signals), None)
        if signals is None and parts.keeps_dice and maps.has("probability", label):
            signals = CaseSignals.of(maps.boxed_map(RAW_PROBABILITY, label), assessment)
        if signals:
            signals_by_label[label] = signals
        row = assessment.case | _scores(maps.scores(label, mask), signals, parts)
        tables[label] = {
            "lesions": _as_stored(assessment.lesions.table),
            "candidates": _as_stored(assessment.candidates.table),
            "cases": {name: [None if math.isnan(value) else value] for name, value in row.items()},
        }
    return {"tables": tables, "signals": signals_by_label}


def _scores(given: dict[str, float], signals: CaseSignals | None, parts: Applicability) -> dict[str, float]:
    """Return those of the columns `given` with the maps that hold for this mask, and the estimate of its Dice."""
    left_out = DICE_COLUMNS if parts.keeps_intervals else (*DICE_COLUMNS, *INTERVAL_COLUMNS)
    scores = {name: value for name, value in given.items() if name not in left_out}
    if signals is None and parts.keeps_dice:  # without a probability, the mask is still the one that was estimated
        return scores | {name: given[name] for name in DICE_COLUMNS if name in given}
    return scores | parts.case_model.columns(signals) if parts.case_model and signals else scores


def _add_p_real(
    maps: CaseMaps, label: str, assessment: Assessment, model: LesionModel, members: MemberCount, *, has_entropy: bool
) -> None:
    """Add the column `p_real` to a label's lesions, unless the model reads an entropy that the maps cannot give."""
    lesions = assessment.lesions.table
    if model.doubt == "lsu":
        lesions["p_real"] = model(lesions)
    elif members.checkpoints < members.members:
        entropies = _entropy_of_probability(maps, label, assessment)
        if entropies is not None:
            lesions["p_real"] = model(lesions.assign(mean_entropy=entropies))
    elif maps.has("entropy", label):
        if not has_entropy:
            assessment.measure("entropy", maps.boxed_map("entropy", label))
        lesions["p_real"] = model(lesions)


def _entropy_of_probability(maps: CaseMaps, label: str, assessment: Assessment) -> np.ndarray | None:
    """Return each lesion's mean entropy as a checkpoint alone has it: that of the probability, not of its views."""
    lesions = assessment.lesions.components
    competing = maps.labels.names if maps.labels.several_classes else [label]
    if not all(maps.has("probability", name) for name in competing):
        return None
    foreground = np.array([maps.boxed_map(RAW_PROBABILITY, name).at(lesions.indices) for name in competing])
    return lesions.means(entropy(np, foreground, regions=maps.labels.regions)[0])


def _as_stored(table: pd.DataFrame) -> StoredTable:
    return {name: [None if math.isnan(value) else value for value in table[name].tolist()] for name in table}
