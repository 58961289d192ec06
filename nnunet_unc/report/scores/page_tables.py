"""The tables of the report's page, as text. They are filled from the table of measures, so a new measure shows up."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.cohort import CohortScore, Comparison
from nnunet_unc.evaluation.evaluate import LabelEvaluation
from nnunet_unc.evaluation.verdicts.differences import Outcome
from nnunet_unc.evaluation.voxels import ALL, CANDIDATES, REGIONS
from nnunet_unc.metrics.intervals import Estimate
from nnunet_unc.metrics.measure import Direction, Measure, Need, Scale
from nnunet_unc.metrics.table import AUROC_PREDICTORS, MEASURES, error_predictors
from nnunet_unc.report.figures import short_names
from nnunet_unc.report.formats import counted, number, printed
from nnunet_unc.report.scores.answers import TONES, Tone

_MAX_COLUMNS = 6
"""So many columns fit on A4 beside the first. A wider table is split."""
_IN_NOTES = ("_sd", "_q1", "_q3", "_cases", "_infinite", "_perfect", "_perfect_high", "_p_value", "mce_voxels")
"""Measures with these endings have no row. They are noted in the cell of the measure that they describe."""


class Topic(StrEnum):
    """The sections of a label, in the order of the page."""

    CALIBRATION = auto()
    SEGMENTATION = auto()
    DETECTION = auto()
    DIFFERENCES = auto()
    ERRORS = auto()
    ENSEMBLE = auto()
    RATERS = auto()
    BOUNDS = auto()
    SUBGROUPS = auto()
    EXAMPLES = auto()


@dataclass(frozen=True)
class Heading:
    """The title of a row or a column, with a smaller `note` below it and the `measure` that the page should define."""

    title: str
    note: str = ""
    measure: str | None = None


@dataclass(frozen=True)
class Cell:
    """A value, with its `interval` and its `note` below it. The `mark` says what is beyond chance."""

    value: str
    interval: str = ""
    note: str = ""
    mark: str = ""
    tone: Tone = ""


Row = tuple[Heading, Sequence[Cell | None]]


@dataclass(frozen=True)
class Table:
    """A table whose first column is titled `corner`. A cell is None where a measure does not apply."""

    corner: str
    columns: Sequence[Heading]
    rows: Sequence[Row]


def fitted_tables(corner: str, columns: Sequence[Heading], rows: Iterable[Row]) -> list[Table]:
    """Make tables that fit on paper, without the rows and columns that are empty. There may be none, or several."""
    filled_rows = [(heading, cells) for heading, cells in rows if any(cells)]
    filled = [index for index in range(len(columns)) if any(cells[index] for _, cells in filled_rows)]
    tables = []
    for start in range(0, len(filled), _MAX_COLUMNS):
        part = filled[start : start + _MAX_COLUMNS]
        rows_of_part = [(heading, [cells[index] for index in part]) for heading, cells in filled_rows]
        tables.append(Table(corner, [columns[index] for index in part], [row for row in rows_of_part if any(row[1])]))
    return tables


def topic_of(measure: Measure) -> Topic:
    """Return the section in which a measure is shown."""
    by_need = {
        Need.BOUNDS: Topic.BOUNDS,
        Need.P_REAL: Topic.BOUNDS,
        Need.RATERS: Topic.RATERS,
        Need.MEMBERS: Topic.ENSEMBLE,
        Need.MEMBERS_PER_FOLD: Topic.ENSEMBLE,
    }
    if measure.scores_a_ranking:
        return Topic.ERRORS
    if measure.needs in by_need:
        return by_need[measure.needs]
    if measure.scale == Scale.VOXEL:
        return Topic.CALIBRATION
    return Topic.DETECTION if measure.scale == Scale.LESION or measure.name.startswith("scan_") else Topic.SEGMENTATION


def _measures_of(*topics: Topic) -> Iterator[Measure]:
    """Yield the measures of these topics that have a row, each with its median after it."""
    for topic, measure in itertools.product(topics, MEASURES.values()):
        if topic_of(measure) == topic and not measure.name.endswith((*_IN_NOTES, "_median")):
            yield measure
            if f"{measure.name}_median" in MEASURES:
                yield MEASURES[f"{measure.name}_median"]


def measure_heading(measure: Measure) -> Heading:
    """Title a measure with its unit, and note which values are better."""
    title = f"{measure.title}, mean" if f"{measure.name}_median" in MEASURES else measure.title
    notes = {
        Direction.HIGHER: "higher is better",
        Direction.LOWER: "lower is better",
        Direction.TARGET: f"{measure.target:g} is best",
    }
    defined = measure.name.removesuffix("_median")
    return Heading(f"{title} ({measure.unit})" if measure.unit else title, notes.get(measure.direction, ""), defined)


def _cell(estimate: Estimate, name: str) -> Cell:
    text = printed(estimate, MEASURES[name])
    return Cell(text.value, text.interval)


def score_cell(score: CohortScore, name: str, region: str = ALL) -> Cell | None:
    """Return a run's value of a measure with its interval, or None if the run lacks it."""
    return _cell(score(name, region), name) if (region, name) in score.metrics else None


def _annotated_cell(score: CohortScore, name: str, region: str) -> Cell | None:
    """Do `score_cell`, and note the measure's spread, its number of cases, or what a perfect model would get."""
    base = name.removesuffix("_median")

    def related(ending: str) -> str:
        return printed(score(base + ending, region), MEASURES[base + ending]).value

    def has(ending: str) -> bool:
        return (region, base + ending) in score.metrics and not math.isnan(score(base + ending, region).value)

    cell = score_cell(score, name, region)
    notes = []
    if cell is None:
        return None
    if name != base and has("_q1"):
        notes.append(f"quartiles {related('_q1')} and {related('_q3')}")
    if name == base and has("_sd"):
        notes.append(f"SD {related('_sd')}")
    if name == base and has("_cases") and score(f"{base}_cases", region).value < len(score.cases):
        notes.append(f"on {related('_cases')} of {counted(len(score.cases), 'case')}")
    if has("_infinite") and score(f"{base}_infinite", region).value:
        notes.append(f"{'leaves out' if name == base else 'includes'} {related('_infinite')} infinite")
    if has("_perfect"):
        notes.append(f"perfect model: {related('_perfect')}; critical value: {related('_perfect_high')}")
    if has("_p_value"):
        notes.append(f"p = {related('_p_value')}")
    if name == "mce" and verdicts.has_sparse_mce_bin(score, region):
        notes.append(f"from a nearly empty bin, of {counted(score('mce_voxels', region).value, 'voxel')}")
    return replace(cell, note="; ".join(notes))


def _difference_cell(source: CohortScore | Comparison, name: str, region: str = ALL) -> Cell | None:
    """Return a paired difference with its sign, marked if it is beyond chance. None if the source lacks it."""
    if (region, name) not in source.metrics:
        return None
    text = printed(source(name, region), MEASURES[name], difference=True)
    outcome = verdicts.judge_difference(source, name, region).outcome
    mark = "" if outcome == Outcome.CANNOT_TELL else str(outcome)
    is_flattered = outcome == Outcome.BETTER and source.is_in_sample
    return Cell(text.value, text.interval, mark=mark, tone="" if is_flattered else TONES.get(outcome, ""))


def _compared_cell(score: CohortScore, scale: Scale) -> Cell:
    """Return the number of items behind a run's AUROCs, and note those that are left out."""
    discrimination = score.discrimination[scale]
    note = f"{number(discrimination.n_left_out, 0)} left out" if discrimination.n_left_out else ""
    return Cell(number(discrimination.n_compared, 0), note=note)


class LabelTables:
    """Makes the tables of one label. Measures are rows and runs are columns, wherever that is possible."""

    def __init__(self, label: LabelEvaluation) -> None:
        self._label = label
        self._scores = label.scores
        self._names = short_names([score.run for score in label.scores])

    def by_topic(self) -> dict[Topic, list[Table]]:
        """Return the tables of each topic that has any."""
        tables = {
            Topic.CALIBRATION: self._measures(Topic.CALIBRATION),
            Topic.SEGMENTATION: self._measures(Topic.SEGMENTATION),
            Topic.DETECTION: self._measures(Topic.DETECTION) + self._of_each_run(_lesion_sizes),
            Topic.DIFFERENCES: self._differences(),
            Topic.ERRORS: self._aurocs() + self._retention_areas(),
            Topic.ENSEMBLE: self._measures(Topic.ENSEMBLE) + self._of_each_run(_members) + self._of_each_run(_folds),
            Topic.RATERS: self._measures(Topic.RATERS),
            Topic.BOUNDS: self._measures(Topic.BOUNDS),
            Topic.SUBGROUPS: self._subgroups(),
        }
        return {topic: of_topic for topic, of_topic in tables.items() if of_topic}

    def _of_each_run(self, make: Callable[[CohortScore], list[Table]]) -> list[Table]:
        """Make each run's own tables. Equal ones, such as those of a run and its calibrated copy, are shown once."""
        by_run = {self._names[score.run]: make(score) for score in self._scores}
        distinct: list[Table] = []
        for table in itertools.chain(*by_run.values()):
            if table not in distinct:
                distinct.append(table)
        if len(by_run) == 1:
            return distinct
        runs = [", ".join(run for run, tables in by_run.items() if table in tables) for table in distinct]
        return [replace(table, corner=f"{names}: {table.corner}") for names, table in zip(runs, distinct, strict=True)]

    def _measures(self, topic: Topic) -> list[Table]:
        sources = [(score, region) for region in REGIONS for score in self._scores]
        columns = [
            Heading(self._names[score.run], REGIONS[region] if topic == Topic.CALIBRATION else "")
            for score, region in sources
        ]

        def cell(score: CohortScore, name: str, region: str) -> Cell | None:
            make = _difference_cell if "_minus_" in name else _annotated_cell
            return make(score, name, region)

        rows = [
            (measure_heading(measure), [cell(score, measure.name, region) for score, region in sources])
            for measure in _measures_of(topic)
        ]
        return fitted_tables("Measure", columns, rows)

    def _differences(self) -> list[Table]:
        sources = [(comparison, region) for region in REGIONS for comparison in self._label.comparisons]
        of_masks = [topic for topic in Topic if topic not in (Topic.CALIBRATION, Topic.ERRORS)]
        tables = []
        for topics in (of_masks, [Topic.CALIBRATION]):
            columns = [
                Heading(
                    f"{self._names[comparison.run]} minus {self._names[comparison.baseline]}",
                    REGIONS[region] if Topic.CALIBRATION in topics else "",
                )
                for comparison, region in sources
            ]
            rows = []
            for measure in _measures_of(*topics):
                heading = measure_heading(measure)
                if measure.direction == Direction.TARGET:  # whether a change is a gain depends on where it starts
                    heading = replace(heading, note="")
                rows.append((heading, [_difference_cell(source, measure.name, region) for source, region in sources]))
            tables += fitted_tables("Difference in", columns, rows)
        return tables

    def _aurocs(self) -> list[Table]:
        """Tabulate each predictor's AUROC, its difference from that of size, and the number of items behind them."""
        scores = [score for score in self._scores if verdicts.has_uncertainty(score)]
        columns = [
            Heading(self._names[score.run], f"{note}, in sample" if score.is_in_sample else note)
            for score in scores
            for note in ("AUROC", "minus that of size")
        ]
        rows: list[Row] = []
        for scale, predictors in AUROC_PREDICTORS.items():
            items = f"{scale.capitalize()}s"
            for predictor in predictors:
                name = f"auroc_{scale}_{predictor}"
                cells = []
                for score in scores:
                    cells += [score_cell(score, name), _difference_cell(score, f"{name}_minus_size")]
                rows.append((Heading(f"{items}: {MEASURES[predictor].title}", measure=predictor), cells))
            cells = [cell for score in scores for cell in (_compared_cell(score, scale), None)]
            rows.append((Heading(f"{items}: {MEASURES[f'auroc_{scale}_compared'].title}"), cells))
        return fitted_tables("AUROC, ranked by", columns, rows)

    def _retention_areas(self) -> list[Table]:
        """Tabulate the area under each retention curve, and its difference from that of size."""
        scores = [score for score in self._scores if verdicts.has_uncertainty(score)]
        columns = [Heading(self._names[score.run], note) for score in scores for note in ("area", "minus that of size")]
        rows: list[Row] = []
        for scale in Scale:
            region = CANDIDATES if scale == Scale.VOXEL else ALL
            predictors = {f"retention_{scale}_{predictor.name}": predictor for predictor in error_predictors(scale)}
            predictors[f"retention_{scale}_ideal"] = MEASURES[f"retention_{scale}_ideal"]
            for name, predictor in predictors.items():
                cells = []
                for score in scores:
                    cells += [score_cell(score, name, region), _difference_cell(score, f"{name}_minus_size")]
                rows.append((Heading(f"{scale.capitalize()}s: {predictor.title}", measure=predictor.name), cells))
        paired = MEASURES["retention_lesion_lsu_minus_mean_entropy"]
        cells = [cell for score in scores for cell in (_difference_cell(score, paired.name), None)]
        rows.append((Heading(f"Lesions: {paired.title}", measure=paired.name), cells))
        return fitted_tables("Retention, ranked by", columns, rows)

    def _subgroups(self) -> list[Table]:
        unit = self._scores[0].unit
        shown = [(name, ALL) for name in ("dice", f"avd_{unit}_median", "lesion_f1")]
        shown += [(name, CANDIDATES) for name in ("ece", "ace", "nll")]
        rows = []
        for (column, value), scores in self._label.subgroups.items():
            for score in scores:
                size = f"{counted(len(score.cases), 'case')}, {counted(score.n_patients, 'patient')}"
                note = f"{self._names[score.run]}; {size}" if len(self._scores) > 1 else size
                cells = [score_cell(score, name, region) for name, region in shown]
                rows.append((Heading(f"{column}: {value}", note), cells))
        return fitted_tables("Subgroup", [measure_heading(MEASURES[name]) for name, _ in shown], rows)


def _estimate_tables(corner: str, rows: dict[str, dict[str, Estimate]]) -> list[Table]:
    """Tabulate estimates, given by the title of their row and then by the name of their measure."""
    names = list(dict.fromkeys(name for estimates in rows.values() for name in estimates))
    cells = {
        title: [None if math.isnan(estimates[name].value) else _cell(estimates[name], name) for name in names]
        for title, estimates in rows.items()
    }
    columns = [measure_heading(MEASURES[name]) for name in names]
    return fitted_tables(corner, columns, [(Heading(title), row) for title, row in cells.items()])


def _lesion_sizes(score: CohortScore) -> list[Table]:
    rows = {
        f"{low:,g} and more" if math.isinf(high) else f"{low:,g} to {high:,g}": estimates
        for (low, high), estimates in score.sizes.items()
        if estimates["lesions"].value or estimates["reference_lesions"].value
    }
    return _estimate_tables(f"Lesion size ({score.unit})", rows)


def _members(score: CohortScore) -> list[Table]:
    return _estimate_tables("Members", {number(count, 0): estimates for count, estimates in score.members.items()})


def _folds(score: CohortScore) -> list[Table]:
    return _estimate_tables("Fold", score.folds)
