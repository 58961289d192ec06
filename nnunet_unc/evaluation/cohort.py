"""A cohort's numbers for one run and one label, with intervals over patients, and paired differences of two runs."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pandas as pd

from nnunet_unc.evaluation import voxels
from nnunet_unc.evaluation.case import CaseScore
from nnunet_unc.evaluation.discrimination import Discrimination, discriminate
from nnunet_unc.evaluation.lesions import CohortLesions, Froc, join_tables
from nnunet_unc.evaluation.members import ensemble_sizes, failed_folds, fold_scores
from nnunet_unc.evaluation.retention import Ranking, area_estimates, rank_items, rank_voxels
from nnunet_unc.evaluation.study import ScoringOptions
from nnunet_unc.evaluation.voxels import ALL, CANDIDATES, REGIONS, UNION_OF, RegionCalibration
from nnunet_unc.metrics.agreement import scan_detection_scores, volume_icc
from nnunet_unc.metrics.detection import MISSED
from nnunet_unc.metrics.intervals import ConservativeEstimate, Estimate, Jackknife, MedianEstimate, quantile
from nnunet_unc.metrics.measure import Measure, Need, Scale, Summary
from nnunet_unc.metrics.retention import Retention
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.uncertainty.fold_agreement import OutlyingFold

_AGREEMENT_SDS = 1.96


class CohortScore:
    """The scores of one label in one run. Call it with the name of a measure to get that measure's `Estimate`.

    Args:
        run, label: their names.
        cases: each case's score, by its name.
        patients: each case's patient.
        options: how the probabilities are binned.

    Attributes:
        n_patients: the number of patients behind the cases.
        available: what any of the cases has, and so which measures the run gets.
        is_in_sample: whether the model was trained on any of the cases, or the calibration fitted on any.
        unit: that of its volumes: "ml", or "voxels" if any image has no units.
        calibration: the calibration in each region. Plain masks have none.
    """

    def __init__(
        self, run: str, label: str, cases: Mapping[str, CaseScore], patients: Mapping[str, str], options: ScoringOptions
    ) -> None:
        self.run = run
        self.label = label
        self.cases = cases
        self._options = options
        self._scores = list(cases.values())
        self.n_patients = len({patients[case] for case in cases})
        self.available = frozenset().union(*(case.available for case in self._scores))
        self.is_in_sample = any(case.is_in_sample for case in self._scores)
        self._jackknife = Jackknife([patients[case] for case in cases])
        self._columns = {
            name: np.array([case.scores.get(name, math.nan) for case in self._scores], float)
            for name in dict.fromkeys(name for case in self._scores for name in case.scores)
        }
        self.unit = "voxels" if np.isnan(self._columns["volume_ml"]).any() else "ml"
        self._lesions = CohortLesions(self._scores, self._jackknife)

        regions = voxels.pool_regions([case.voxels for case in self._scores], self._jackknife)
        self.calibration = {region: RegionCalibration(sums, options, region) for region, sums in regions.items()}
        self._candidates = UNION_OF[CANDIDATES] if UNION_OF[CANDIDATES] in regions else CANDIDATES
        if regions:
            outside = voxels.reference_outside(regions[self._candidates], regions[ALL])
            self.calibration[self._candidates].estimates["reference_outside"] = outside

    def __call__(self, metric: str, region: str = ALL) -> Estimate:
        """Return a measure's estimate, which is NaN if this run lacks it. A misspelt name raises `KeyError`."""
        return _look_up(self.metrics, metric, region)

    @cached_property
    def metrics(self) -> dict[tuple[str, str], Estimate]:
        """The rows of metrics.csv, by region and name. Measures that have no region are under "all"."""
        metrics = {
            (region, name): estimate
            for region, calibration in self.calibration.items()
            for name, estimate in calibration.estimates.items()
        }
        metrics |= {(ALL, name): estimate for name, estimate in (self._of_cases() | self._of_lesions()).items()}
        for scale, rankings in self._rankings.items():
            region = self._candidates if scale == Scale.VOXEL else ALL
            metrics |= {(region, name): area for name, area in area_estimates(scale, rankings).items()}
        for discrimination in self.discrimination.values():
            metrics |= {(ALL, name): estimate for name, estimate in discrimination.estimates.items()}
        metrics[ALL, "in_sample_cases"] = Estimate.exact(sum(case.is_in_sample for case in self._scores))
        return metrics

    def _of_cases(self) -> dict[str, Estimate]:
        other_units = ("voxels",) if self.unit == "ml" else ("ml", "mm")
        estimates: dict[str, Estimate] = {}
        for measure in MEASURES.values():
            is_reported = measure.needs in self.available and measure.unit not in other_units
            if measure.summary != Summary.NONE and is_reported and measure.name in self._columns:
                estimates |= _summarise(measure, self._columns[measure.name], self._jackknife)
        estimates |= _volume_agreement(self._columns, self.unit, self._jackknife)
        return estimates | _scan_detection(self._columns, self._jackknife)

    def _of_lesions(self) -> dict[str, Estimate]:
        estimates = self._lesions.detection() | self._lesions.one_to_one()
        if self.froc:
            estimates["froc_sensitivity"] = self.froc.mean_sensitivity
        if Need.P_REAL in self.available:
            estimates |= self._lesions.p_real_scores()
        return estimates

    @cached_property
    def _rankings(self) -> dict[Scale, dict[str, Ranking]]:
        lesions = self._lesions.predicted
        jackknife = self._jackknife
        case_errors = 1 - self._columns["dice"]
        positions = np.arange(len(self.cases))
        return {
            Scale.VOXEL: rank_voxels([case.voxels for case in self._scores], jackknife),
            Scale.LESION: rank_items(Scale.LESION, lesions, self._lesions.errors, lesions["case"], jackknife),
            Scale.CASE: rank_items(Scale.CASE, self._columns, case_errors, positions, jackknife),
        }

    @cached_property
    def discrimination(self) -> dict[Scale, Discrimination]:
        """The AUROCs for false lesions, and for poor cases among the masks that are not empty.

        An empty mask has a Dice only if it is wrong. Counting those would let size find them all, at no cost.
        """
        lesions = self._lesions.predicted
        jackknife = self._jackknife
        case_errors = np.where(self._columns["volume_voxels"] > 0, 1 - self._columns["dice"], np.nan)
        positions = np.arange(len(self.cases))
        return {
            Scale.LESION: discriminate(Scale.LESION, lesions, self._lesions.errors, lesions["case"], jackknife),
            Scale.CASE: discriminate(Scale.CASE, self._columns, case_errors, positions, jackknife),
        }

    @property
    def retention(self) -> dict[Scale, dict[str, Retention]]:
        """For each scale, the retention curve of each measure that all its items have, and then the "ideal" one."""
        return {
            scale: {name: ranking.curve for name, ranking in rankings.items()}
            for scale, rankings in self._rankings.items()
        }

    @cached_property
    def froc(self) -> Froc | None:
        """The FROC curve, unless there are no lesions or nothing ranks them."""
        return self._lesions.froc()

    @cached_property
    def sizes(self) -> dict[tuple[float, float], dict[str, Estimate]]:
        """For each range of lesion sizes in `unit`: precision, recall, F1, `lesions` and `reference_lesions`."""
        return self._lesions.detection_by_size(self.unit)

    @cached_property
    def members(self) -> dict[int, dict[str, Estimate]]:
        """By number of members: `dice`, and unless it is calibrated or has only masks, `ace`, `mce` and `brier`."""
        return ensemble_sizes(self._scores, self._jackknife)

    @cached_property
    def folds(self) -> dict[str, dict[str, Estimate]]:
        """For each fold: `dice`, `dice_cases` and `fold_agreement`. One fold gives nothing."""
        return fold_scores(self._scores, self._jackknife)

    @cached_property
    def failed_folds(self) -> list[OutlyingFold]:
        """The folds that disagree with the rest far beyond their spread."""
        return failed_folds(self._scores)

    @cached_property
    def case_table(self) -> pd.DataFrame:
        """The rows of the report's cases.csv, indexed by case."""
        calibration = [voxels.case_calibration(case.voxels, self._options) for case in self._scores]
        names = pd.Index(list(self.cases), name="case")
        return pd.DataFrame(self._columns, names).join(pd.DataFrame(calibration, names))

    def lesion_table(self) -> pd.DataFrame:
        """Return the rows of the report's lesions.csv: each case's predicted lesions, and then its missed ones."""
        predicted = pd.DataFrame(join_tables([case.lesions for case in self._scores])).astype({"matched": float})
        reference = pd.DataFrame(self._lesions.reference)
        missed = reference[reference["missed"]].drop(columns=["missed", "found"]).assign(outcome=MISSED)
        table = pd.concat([predicted, missed], ignore_index=True).sort_values("case", kind="stable")
        return table.assign(case=np.array(list(self.cases))[table["case"]])

    def volumes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the predicted volumes (cases,) and the reference volumes (cases,), in `unit`."""
        return self._columns[f"volume_{self.unit}"], self._columns[f"reference_{self.unit}"]


class Comparison:
    """One label of a run minus that of a baseline, on the cases that both could score. Call it as a `CohortScore`.

    Both are scored on the union of their candidates, so that neither can flatter itself by having more.

    Args:
        baseline, run, label: their names.
        pairs: for each case, the baseline's score and the run's.
        patients: each case's patient.

    Attributes:
        n_cases, n_patients: how many the two runs share.
        is_in_sample: whether the run's model or calibration has seen any of them.
        unit: that of the volumes.
        metrics: the rows of comparison.csv, by region and name.
    """

    def __init__(
        self,
        *,
        baseline: str,
        run: str,
        label: str,
        pairs: Mapping[str, tuple[CaseScore, CaseScore]],
        patients: Mapping[str, str],
        options: ScoringOptions,
    ) -> None:
        self.baseline = baseline
        self.run = run
        self.label = label
        before = CohortScore(baseline, label, {case: pair[0] for case, pair in pairs.items()}, patients, options)
        after = CohortScore(run, label, {case: pair[1] for case, pair in pairs.items()}, patients, options)
        self.n_cases = len(pairs)
        self.n_patients = after.n_patients
        self.is_in_sample = after.is_in_sample
        self.unit = after.unit
        unpaired = _on_other_cases(before, after)
        self.metrics = {
            key: estimate - before.metrics[key]
            for key, estimate in after.metrics.items()
            if key in before.metrics and key not in unpaired
            if isinstance(estimate, ConservativeEstimate)  # not counts and quantiles
        }

    def __call__(self, metric: str, region: str = ALL) -> Estimate:
        """Return a measure's difference, which is NaN if either run lacks it. A misspelt name raises `KeyError`."""
        return _look_up(self.metrics, metric, region)


def _on_other_cases(first: CohortScore, second: CohortScore) -> set[tuple[str, str]]:
    """Return the keys of the AUROCs for which either run left items out, so that the two cannot be paired."""
    discriminations = [*first.discrimination.values(), *second.discrimination.values()]
    return {(ALL, name) for each in discriminations if each.n_left_out for name in each.estimates}


def _look_up(metrics: Mapping[tuple[str, str], Estimate], metric: str, region: str) -> Estimate:
    """Find an estimate by name and region. One that is absent is NaN, but a name that does not exist raises."""
    if region not in REGIONS:
        raise KeyError(f"There is no region {region!r}. Choose from: {', '.join(REGIONS)}.")
    return metrics.get((region, MEASURES[metric].name), Estimate.exact(math.nan))


def _sd(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def _summarise(measure: Measure, values: np.ndarray, jackknife: Jackknife) -> dict[str, Estimate]:
    """Summarise a case score as its row of the table says.

    Args:
        values: (cases,) with NaN where it is undefined. An infinite value counts for the quantiles, but not the mean.
    """
    name = measure.name
    finite = np.isfinite(values)
    n_cases = Estimate.exact(np.count_nonzero(finite))
    if measure.summary == Summary.MEDIAN:
        return {name: MedianEstimate.of(values, jackknife)}
    if measure.summary == Summary.SHARE:
        return {name: measure.estimate(jackknife.means(values), jackknife.sums(finite)), f"{name}_cases": n_cases}
    estimates: dict[str, Estimate] = {name: measure.estimate(jackknife.means(values))}
    if measure.summary == Summary.DISTRIBUTION:
        defined = values[~np.isnan(values)]
        estimates |= {
            f"{name}_sd": Estimate.exact(_sd(values[finite])),
            f"{name}_median": MedianEstimate.of(values, jackknife),
            f"{name}_q1": Estimate.exact(quantile(defined, 0.25)),
            f"{name}_q3": Estimate.exact(quantile(defined, 0.75)),
            f"{name}_cases": n_cases,
        }
        if f"{name}_infinite" in MEASURES:
            estimates[f"{name}_infinite"] = Estimate.exact(np.count_nonzero(np.isinf(values)))
    return estimates


def _volume_agreement(cases: Mapping[str, np.ndarray], unit: str, jackknife: Jackknife) -> dict[str, Estimate]:
    """Estimate Bland and Altman's limits of agreement and the ICC, from the cases' volumes in `unit`."""
    predicted = cases[f"volume_{unit}"]
    reference = cases[f"reference_{unit}"]
    bias = (predicted - reference).mean()
    spread = _AGREEMENT_SDS * _sd(predicted - reference)
    icc = np.array([volume_icc(predicted[kept], reference[kept]) for kept in jackknife.kept])
    return {
        f"agreement_low_{unit}": Estimate.exact(bias - spread),
        f"agreement_high_{unit}": Estimate.exact(bias + spread),
        "volume_icc": MEASURES["volume_icc"].estimate(icc),
    }


def _scan_detection(cases: Mapping[str, np.ndarray], jackknife: Jackknife) -> dict[str, Estimate]:
    """Estimate the sensitivity and the specificity for scans that hold the label."""
    predicted = cases["volume_voxels"]
    reference = cases["reference_voxels"]
    samples = [scan_detection_scores(predicted[kept], reference[kept]) for kept in jackknife.kept]
    scans = {"scan_sensitivity": reference > 0, "scan_specificity": reference == 0}
    return {
        name: MEASURES[name].estimate(np.array([sample[name] for sample in samples]), jackknife.sums(counted))
        for name, counted in scans.items()
    }
