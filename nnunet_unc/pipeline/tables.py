"""A case's rows of lesions.csv, candidates.csv and cases.csv, from its maps and what its calibration holds for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from nnunet_unc.calibration.case_signals import CaseSignals
from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.pipeline.p_real import LesionJudge
from nnunet_unc.results.applicability import Applicability
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import DICE_COLUMNS, INTERVAL_COLUMNS, StoredTable
from nnunet_unc.uncertainty.accessors import MAPS, MEAN_LOGIT, RAW_PROBABILITY
from nnunet_unc.uncertainty.findings import Assessment, Columns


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
    def of(cls, judge: LesionJudge, kind: str, label: str, boxed: BoxedMap, assessment: Assessment) -> "MapMeasures":
        """Measure `boxed`, which is the map of this kind and label in the case of `judge`."""
        raw_kind = RAW_PROBABILITY if judge.maps.has(RAW_PROBABILITY, label) else "probability"
        columns = assessment.map_measures(kind, boxed) if kind in MAPS else ({}, {})
        return cls(kind, label, columns, _signals(judge, label, boxed, assessment) if kind == raw_kind else None)


def _signals(judge: LesionJudge, label: str, probability: BoxedMap, assessment: Assessment) -> CaseSignals:
    of_mean_logits = judge.from_mean_logits(label) if judge.maps.has(MEAN_LOGIT, label) else probability
    return CaseSignals.of(probability, of_mean_logits, assessment, judge.maps.grid, judge.maps.roi)


def tabulate(
    maps: CaseMaps,
    judge: LesionJudge,
    mask: LabelMap,
    assessments: Mapping[str, Assessment],
    measured: Iterable[MapMeasures],
    known: Mapping[str, CaseSignals],
) -> dict[str, Any]:
    """Return the fields `tables` and `signals` of a case's record.

    Args:
        judge: gives `p_real`, and knows the parts of the calibration that hold for the case.
        assessments: for each label that gets tables, what the members say about its part of `mask`.
        measured: what each of the result's maps says about it.
        known: the signals that an earlier result has of this very mask. It may have had more labels' maps.
    """
    by_label: dict[str, list[MapMeasures]] = {label: [] for label in assessments}
    for measures in measured:
        by_label[measures.label].append(measures)
    tables = {}
    signals_by_label = {}
    for label, assessment in assessments.items():
        parts = judge.holds[label]
        for measures in by_label[label]:
            assessment.add_columns(*measures.columns)
        judge.add_p_real(label, assessment)
        signals = next((measures.signals for measures in by_label[label] if measures.signals), None)
        if signals and label in known:
            signals = known[label]
        if signals is None and parts.keeps_dice and maps.has("probability", label):
            signals = _signals(judge, label, maps.boxed_map(RAW_PROBABILITY, label), assessment)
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


def _as_stored(table: pd.DataFrame) -> StoredTable:
    return {name: [None if math.isnan(value) else value for value in table[name].tolist()] for name in table}
