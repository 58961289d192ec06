"""The one table of measures, which feeds the CSV files, the intervals, the retention curves and the pages.

A new case score is a function in `case_scores.py` and a row here. A new lesion measure is a function in
`lesion_scores.py` and a row here.
"""

import difflib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from nnunet_unc.metrics import case_scores, lesion_scores
from nnunet_unc.metrics.case_scores import CaseComparison
from nnunet_unc.metrics.measure import NON_NEGATIVE, UNLIMITED, Direction, Interval, Measure, Need, Scale, Summary

SIZE_BASELINES = {Scale.LESION: "voxels", Scale.CASE: "volume_voxels"}
"""The measure of size that every other predictor of errors is compared with."""
AUROC_PREDICTORS = {
    Scale.LESION: ("p_real", "lsu", "mean_entropy", "voxels"),
    Scale.CASE: ("expected_dice", "pairwise_dice", "psu", "mean_entropy", "volume_voxels"),
}
"""The predictors of errors whose AUROCs are set side by side. A verdict rests on the first that a run has."""

_calibration = partial(
    Measure, scale=Scale.VOXEL, needs=Need.PROBABILITIES, direction=Direction.LOWER, interval=Interval.HEAVY_TAILED
)
_detection = partial(Measure, scale=Scale.LESION, direction=Direction.HIGHER)
_count = partial(Measure, limits=NON_NEGATIVE, style="count")
_coverage = partial(Measure, needs=Need.BOUNDS, style="percent", summary=Summary.SHARE)
_p_real = partial(Measure, scale=Scale.LESION, needs=Need.P_REAL)
_raters = partial(Measure, needs=Need.RATERS, summary=Summary.MEAN)


def _volumes(
    name: str, title: str, definition: str, voxels: Callable[[CaseComparison], float] | None = None, **fields: Any
) -> tuple[Measure, Measure]:
    """Make the rows NAME_ml and NAME_voxels. `voxels` computes a case's score in voxels, if it is a case score."""
    row = replace(Measure(name, title, definition, limits=NON_NEGATIVE, style="number"), **fields)
    in_ml = None if voxels is None else lambda case: voxels(case) * case.grid.voxel_ml
    return (
        replace(row, name=f"{name}_ml", unit="ml", from_reference=in_ml, uncertainty_sign={}),
        replace(row, name=f"{name}_voxels", unit="voxels", from_reference=voxels),
    )


def _by_kind_of_mask(
    name: str, title: str, definition: str, score: Callable[[CaseComparison], float], **fields: Any
) -> Iterator[Measure]:
    """Make the rows NAME, NAME_empty and NAME_nonempty of a bound, which is promised for each kind of mask."""
    yield _coverage(name, title, definition, from_reference=score, **fields)
    for suffix, masks, predicted in (("empty", "empty", "nothing"), ("nonempty", "other", "something")):
        yield _coverage(
            f"{name}_{suffix}",
            f"{title}, {masks} masks",
            f"{definition} Only scans in which {predicted} is predicted count.",
            from_reference=partial(case_scores.of_kind, score, is_empty=suffix == "empty"),
            **fields,
        )


_hd95 = partial(
    Measure,
    title="HD95",
    definition="The distance from the other mask's surface within which 95% of each surface lies.",
    direction=Direction.LOWER,
    limits=NON_NEGATIVE,
    style="number",
    summary=Summary.DISTRIBUTION,
    interval=Interval.HEAVY_TAILED,
)

_ROWS = (
    # Calibration, pooled over the voxels of a region.
    _calibration(
        "ece",
        "ECE",
        "The gap between the probability and the share that is right, averaged over voxels.",
        style="percent",
    ),
    _calibration(
        "mce",
        "MCE",
        "The largest gap, in any bin, between the probability and the share that is right.",
        style="percent",
    ),
    _calibration(
        "ace",
        "ACE",
        "The gap between the probability and the share that is right, averaged over bins.",
        style="percent",
    ),
    _calibration(
        "brier",
        "Brier score",
        "The mean squared difference between the probability and the reference.",
    ),
    _calibration(
        "nll",
        "Log loss",
        "The mean of minus the logarithm of the probability given to the right answer.",
        limits=NON_NEGATIVE,
    ),
    _calibration(
        "slope",
        "Slope",
        "How steeply the true log-odds rise with the predicted ones; below 1 is overconfident.",
        direction=Direction.TARGET,
        target=1,
        limits=UNLIMITED,
        style="number",
    ),
    _calibration(
        "intercept",
        "Intercept",
        "The true log-odds at a probability of 50%; below 0 the model marks too much.",
        direction=Direction.TARGET,
        limits=UNLIMITED,
        style="number",
    ),
    _calibration(
        "reference_outside",
        "Reference outside",
        "The share of the reference's voxels that are no candidates.",
        style="percent",
    ),
    _calibration(
        "ece_p_value",
        "p-value of the ECE",
        "How often a perfectly calibrated model would have an ECE as large, by the sign-flip test over patients.",
        direction=Direction.NONE,
    ),
    _count(
        "mce_voxels",
        "Voxels behind the MCE",
        "The number of voxels in the bin with the largest gap.",
        Scale.VOXEL,
        needs=Need.PROBABILITIES,
    ),
    # A result's cases.csv.
    *_volumes(
        "volume",
        "Size",
        "The volume of the predicted mask.",
        lambda case: case.predicted_voxels,
        uncertainty_sign={Scale.CASE: -1},
    ),
    Measure(
        "volume_sd_ml",
        "Volume SD",
        "The standard deviation of the members' volumes.",
        limits=NON_NEGATIVE,
        needs=Need.MEMBERS,
        unit="ml",
        style="number",
        from_members=case_scores.volume_sd_ml,
    ),
    _count("lesions", "Predicted lesions", "The number of connected parts of the predicted masks.", Scale.LESION),
    Measure(
        "psu",
        "PSU",
        "Patient structural uncertainty: 1 minus the mean overlap (IoU) of the mask with each member's.",
        needs=Need.MEMBERS,
        summary=Summary.MEAN,
        uncertainty_sign={Scale.CASE: 1},
        from_members=case_scores.psu,
    ),
    Measure(
        "pairwise_dice",
        "Pairwise Dice",
        "The mean Dice between the masks of two members.",
        needs=Need.MEMBERS,
        summary=Summary.MEAN,
        uncertainty_sign={Scale.CASE: -1},
        from_members=case_scores.pairwise_dice,
    ),
    Measure(
        "between_fold_share",
        "Variance between folds",
        "The share of the members' variance that lies between folds, and not within them.",
        needs=Need.MEMBERS_PER_FOLD,
        style="percent",
        summary=Summary.MEAN,
    ),
    # Overlap, volume and surface.
    Measure(
        "dice",
        "Dice",
        "The overlap of the mask and the reference, from 0 for none to 1 for equal masks.",
        direction=Direction.HIGHER,
        summary=Summary.DISTRIBUTION,
        from_reference=case_scores.dice,
    ),
    Measure(
        "normalised_dice",
        "Normalised Dice",
        "The Dice that a case would get if its reference filled 0.1% of the image.",
        direction=Direction.HIGHER,
        summary=Summary.MEAN,
        from_reference=case_scores.normalised_dice,
    ),
    *_volumes("reference", "Reference volume", "The volume of the reference.", lambda case: case.reference_voxels),
    *_volumes(
        "avd",
        "AVD",
        "The absolute difference between the predicted volume and the reference's.",
        case_scores.absolute_volume_difference,
        direction=Direction.LOWER,
        summary=Summary.DISTRIBUTION,
        interval=Interval.HEAVY_TAILED,
    ),
    *_volumes(
        "volume_difference",
        "Volume bias",
        "The predicted volume minus the reference's.",
        case_scores.volume_difference,
        interval=Interval.HEAVY_TAILED,
        direction=Direction.TARGET,
        limits=UNLIMITED,
        summary=Summary.MEAN,
    ),
    *_volumes(
        "agreement_low", "Lower limit of agreement", "The volume bias minus 1.96 standard deviations.", limits=UNLIMITED
    ),
    *_volumes(
        "agreement_high", "Upper limit of agreement", "The volume bias plus 1.96 standard deviations.", limits=UNLIMITED
    ),
    Measure(
        "volume_icc",
        "Volume ICC",
        "The intraclass correlation of predicted and reference volumes, which a bias lowers too.",
        interval=Interval.NONE,
        direction=Direction.HIGHER,
        limits=(-1, 1),
    ),
    Measure(
        "nsd",
        "NSD",
        "The share of both masks' surfaces that lies within the tolerance of the other surface.",
        direction=Direction.HIGHER,
        summary=Summary.DISTRIBUTION,
        from_reference=lambda case: case.surfaces.nsd,
    ),
    _hd95("hd95_mm", unit="mm", from_reference=case_scores.hd95_mm),
    _hd95("hd95_voxels", unit="voxels", from_reference=case_scores.hd95_voxels),
    # Detection, pooled over lesions or scans.
    _count("reference_lesions", "Reference lesions", "The number of connected parts of the references.", Scale.LESION),
    _detection("lesion_precision", "Precision", "The share of predicted lesions that are true positives."),
    _detection("lesion_recall", "Recall", "The share of reference lesions that a true positive touches."),
    _detection(
        "lesion_f1", "Lesion F1", "The harmonic mean of precision and recall, in which one blob may find many lesions."
    ),
    _detection(
        "lesion_f1_matched",
        "Lesion F1, one to one",
        "The share of all lesions that have one partner in the other mask with an IoU of at least 0.5.",
    ),
    _detection(
        "false_lesions_per_scan",
        "False lesions a scan",
        "The mean number of predicted lesions without such a partner, including badly outlined ones.",
        direction=Direction.LOWER,
        limits=NON_NEGATIVE,
        style="number",
        interval=Interval.UNIMODAL,
    ),
    _detection(
        "froc_sensitivity",
        "FROC sensitivity",
        "The share of reference lesions with a partner, averaged over limits of 1/8 to 8 false lesions a scan.",
    ),
    Measure(
        "scan_sensitivity",
        "Scan sensitivity",
        "The share of scans with the label in which any of it is predicted.",
        direction=Direction.HIGHER,
        style="percent",
    ),
    Measure(
        "scan_specificity",
        "Scan specificity",
        "The share of scans without the label in which none of it is predicted.",
        direction=Direction.HIGHER,
        style="percent",
    ),
    # Predictors of errors among voxels, and a result's lesions.csv.
    Measure(
        "entropy",
        "Entropy",
        "How far the members' mean probability is from certain, in nats.",
        Scale.VOXEL,
        limits=NON_NEGATIVE,
        needs=Need.PROBABILITIES,
        uncertainty_sign={Scale.VOXEL: 1},
    ),
    Measure(
        "variance",
        "Variance",
        "The variance of the members' probabilities.",
        Scale.VOXEL,
        needs=Need.MEMBERS,
        uncertainty_sign={Scale.VOXEL: 1},
    ),
    Measure(
        "mutual_information",
        "Mutual information",
        "The part of the entropy that comes from the members' disagreement.",
        Scale.VOXEL,
        limits=NON_NEGATIVE,
        needs=Need.MEMBERS,
        uncertainty_sign={Scale.VOXEL: 1},
    ),
    Measure(
        "lsu",
        "LSU",
        "Lesion structural uncertainty: 1 minus the mean overlap (IoU) of a lesion with each member's version.",
        Scale.LESION,
        needs=Need.MEMBERS,
        uncertainty_sign={Scale.LESION: 1},
        from_matches=lesion_scores.lsu,
    ),
    _count(
        "votes",
        "Votes",
        "The number of members that overlap a lesion.",
        Scale.LESION,
        needs=Need.MEMBERS,
        from_matches=lesion_scores.votes,
        in_review=False,
    ),
    Measure(
        "volume_cv",
        "Volume CV",
        "The standard deviation of the volumes of the members' versions of a lesion, divided by their mean.",
        Scale.LESION,
        limits=NON_NEGATIVE,
        needs=Need.MEMBERS,
        from_matches=lesion_scores.volume_cv,
        in_review=False,
    ),
    Measure(
        "mean_entropy",
        "Mean entropy",
        "The mean entropy over the voxels of a lesion, or of a case's mask.",
        Scale.LESION,
        limits=NON_NEGATIVE,
        needs=Need.PROBABILITIES,
        uncertainty_sign={Scale.LESION: 1, Scale.CASE: 1},
        from_map=("entropy", lesion_scores.mean),
        in_review=False,
    ),
    Measure(
        "mean_variance",
        "Mean variance",
        "The mean variance over a lesion's voxels.",
        Scale.LESION,
        needs=Need.MEMBERS,
        uncertainty_sign={Scale.LESION: 1},
        from_map=("variance", lesion_scores.mean),
        in_review=False,
    ),
    Measure(
        "mean_mutual_information",
        "Mean mutual information",
        "The mean mutual information over a lesion's voxels.",
        Scale.LESION,
        limits=NON_NEGATIVE,
        needs=Need.MEMBERS,
        uncertainty_sign={Scale.LESION: 1},
        from_map=("mutual_information", lesion_scores.mean),
        in_review=False,
    ),
    Measure(
        "mean_probability",
        "Mean probability",
        "The mean probability over a lesion's voxels.",
        Scale.LESION,
        needs=Need.PROBABILITIES,
        uncertainty_sign={Scale.LESION: -1},
        from_map=("probability", lesion_scores.mean),
        in_review=False,
    ),
    _count(
        "voxels",
        "Size",
        "The number of voxels in a lesion.",
        Scale.LESION,
        uncertainty_sign={Scale.LESION: -1},
        from_geometry=lesion_scores.voxels,
        in_review=False,
    ),
    _p_real(
        "p_real",
        "p_real",
        "A calibration's probability that a lesion is a true positive.",
        uncertainty_sign={Scale.LESION: -1},
    ),
    Measure(
        "expected_dice",
        "Expected Dice",
        "A calibration's estimate of a mask's Dice, made without the reference.",
        needs=Need.EXPECTED_DICE,
        uncertainty_sign={Scale.CASE: -1},
        # The curve holds the wrong empty masks but not the right ones, and the estimate is the mean over both.
        has_retention_curve=False,
    ),
    _count(
        "in_sample_cases",
        "In-sample cases",
        "The number of cases that the model was trained on, or the calibration fitted on.",
    ),
    # What a calibration promises.
    *_by_kind_of_mask(
        "volume_coverage",
        "Volume coverage",
        "The share of scans whose reference volume lies within the volume interval.",
        case_scores.volume_coverage,
    ),
    Measure(
        "volume_interval_width",
        "Width of the volume interval",
        "The median width of the volume interval, as a multiple of the predicted volume.",
        direction=Direction.LOWER,
        limits=NON_NEGATIVE,
        needs=Need.BOUNDS,
        style="number",
        summary=Summary.MEDIAN,
        from_reference=case_scores.volume_interval_width,
    ),
    *_by_kind_of_mask(
        "lesion_count_coverage",
        "Lesion count coverage",
        "The share of scans whose number of reference lesions lies within its interval.",
        case_scores.lesion_count_coverage,
    ),
    _coverage(
        "dice_low_coverage",
        "Coverage of the Dice bound",
        "The share of scans whose Dice is at least its lower bound.",
        from_reference=case_scores.dice_low_coverage,
    ),
    *_by_kind_of_mask(
        "generous_recall",
        "Recall of the generous mask",
        "The mean share of a scan's reference that lies in the generous mask.",
        case_scores.generous_recall,
        direction=Direction.HIGHER,
    ),
    Measure(
        "generous_size",
        "Size of the generous mask",
        "The median volume of the generous mask, as a multiple of the reference's.",
        direction=Direction.LOWER,
        limits=NON_NEGATIVE,
        needs=Need.BOUNDS,
        style="number",
        summary=Summary.MEDIAN,
        from_reference=case_scores.generous_size,
    ),
    _p_real(
        "p_real_auroc",
        "AUROC of p_real",
        "The chance that a real lesion has a higher p_real than a false one.",
        direction=Direction.HIGHER,
    ),
    _p_real(
        "p_real_brier",
        "Brier score of p_real",
        "The mean squared difference between p_real and being real.",
        direction=Direction.LOWER,
    ),
    _p_real(
        "p_real_mean", "Mean p_real", "The share of predicted lesions that p_real expects to be real.", style="percent"
    ),
    _p_real(
        "p_real_bias",
        "Bias of p_real",
        "The mean p_real minus the share that is real, which is the precision.",
        direction=Direction.TARGET,
        limits=(-1, 1),
        interval=Interval.HEAVY_TAILED,
        style="percent",
    ),
    # Several raters. Here two empty masks have a Dice of 1.
    _raters(
        "ged",
        "GED",
        "The generalised energy distance: how unlike the raters' masks the members' masks are, as a set.",
        direction=Direction.LOWER,
        limits=(0, 2),
    ),
    _raters("rater_dice", "Dice between raters", "The mean Dice between two raters."),
    _raters(
        "model_rater_dice",
        "Dice with a rater",
        "The mean Dice between the model's mask and a rater's.",
        direction=Direction.HIGHER,
    ),
    _raters(
        "model_minus_rater_dice",
        "Model minus raters",
        "The model's Dice with a rater, minus the Dice between two raters.",
        direction=Direction.HIGHER,
        interval=Interval.UNIMODAL,
        limits=(-1, 1),
    ),
    _raters(
        "ncc",
        "NCC",
        "The correlation over voxels between the raters' disagreement and the model's uncertainty.",
        direction=Direction.HIGHER,
        limits=(-1, 1),
    ),
    _raters(
        "ncc_outline",
        "NCC of the outline",
        "The same correlation for a band along the outline of the model's mask, which knows nothing of its doubt.",
        direction=Direction.HIGHER,
        limits=(-1, 1),
    ),
    _raters(
        "ncc_minus_outline",
        "NCC minus the outline's",
        "The NCC of the model's uncertainty minus that of the outline, in the cases that have both.",
        direction=Direction.HIGHER,
        limits=(-2, 2),
        interval=Interval.UNIMODAL,
    ),
    # Rows of reliability.csv and folds.csv.
    Measure(
        "reference_share",
        "Share in the reference",
        "The share of a bin's voxels that have the label in the reference.",
        Scale.VOXEL,
        interval=Interval.HEAVY_TAILED,
        needs=Need.PROBABILITIES,
        style="percent",
    ),
    Measure(
        "fold_agreement",
        "Agreement with the other folds",
        "The mean Dice between a fold's masks and those of the other folds.",
        needs=Need.MEMBERS,
    ),
)


def error_predictors(scale: Scale) -> list[Measure]:
    """List the measures that get a retention curve at a scale, as predictors of errors."""
    return [row for row in _ROWS if scale in row.uncertainty_sign and row.has_retention_curve]


def lesion_measures() -> list[Measure]:
    """List the measures that are computed for each lesion and candidate. An older result may lack some of them."""
    return [row for row in _ROWS if row.from_geometry or row.from_matches or row.from_map]


def review_measures() -> list[Measure]:
    """List those of the `lesion_measures` that a reader is shown with each finding."""
    return [row for row in lesion_measures() if row.in_review]


def _summary_rows(row: Measure) -> Iterator[Measure]:
    """Derive the rows that describe a case score beside its mean."""
    count = partial(_count, needs=row.needs)
    if row.summary in (Summary.DISTRIBUTION, Summary.SHARE):
        yield count(f"{row.name}_cases", "Cases", f"The number of cases in the mean of {row.title}.")
    if row.summary == Summary.DISTRIBUTION:
        if row.name.startswith("hd95"):
            yield count(
                f"{row.name}_infinite",
                "Infinite",
                f"The number of cases whose {row.title} is infinite, since one mask is empty.",
            )
        statistics = {"median": "median", "q1": "lower quartile", "q3": "upper quartile", "sd": "standard deviation"}
        for suffix, words in statistics.items():
            yield replace(
                row,
                name=f"{row.name}_{suffix}",
                title=f"{row.title}, {words}",
                definition=f"The {words} of {row.title} over the cases.",
                summary=Summary.NONE,
                uncertainty_sign={},
                from_members=None,
                from_reference=None,
            )


def _perfect_model_rows(row: Measure) -> Iterator[Measure]:
    """Derive the rows that say how large a calibration error is by chance alone."""
    chance = partial(replace, row, direction=Direction.NONE)
    yield chance(
        name=f"{row.name}_perfect",
        title=f"{row.title} of a perfect model",
        definition=f"The {row.title} that a perfectly calibrated model would get on so many patients, on average.",
    )
    yield chance(
        name=f"{row.name}_perfect_high",
        title=f"Critical value of the {row.title}",
        definition=f"The {row.title} above which the sign-flip test over patients has a p-value of at most 0.05.",
    )


def _retention_rows(scale: Scale) -> Iterator[Measure]:
    """Derive the area under each retention curve, and its paired difference from that of size."""
    area = partial(Measure, scale=scale, direction=Direction.LOWER, scores_a_ranking=True)
    yield area(f"retention_{scale}_ideal", "Ideal", "The area under the retention curve if the errors were known.")
    for row in error_predictors(scale):
        name = f"retention_{scale}_{row.name}"
        yield area(
            name,
            row.title,
            f"The area under the retention curve of {scale}s ranked by {row.title}; 0.5 is chance.",
            needs=row.needs,
        )
        if scale in SIZE_BASELINES and row.name != SIZE_BASELINES[scale]:
            yield area(
                f"{name}_minus_size",
                f"{row.title} minus size",
                f"The retention area of {row.title} minus that of size; below 0 it finds errors better than size does.",
                needs=row.needs,
                limits=(-1, 1),
                interval=Interval.HEAVY_TAILED if scale == Scale.CASE else Interval.UNIMODAL,
            )


def _auroc_rows(scale: Scale) -> Iterator[Measure]:
    """Derive each predictor's AUROC, its paired difference from that of size, and the numbers of items behind them."""
    worse, better = {
        Scale.LESION: ("a false lesion", "a true one"),
        Scale.CASE: ("a mask", "one with a higher Dice"),
    }[scale]
    rows = {row.name: row for row in _ROWS}
    auroc = partial(Measure, scale=scale, direction=Direction.HIGHER, scores_a_ranking=True)
    for row in (rows[name] for name in AUROC_PREDICTORS[scale]):
        name = f"auroc_{scale}_{row.name}"
        yield auroc(
            name,
            row.title,
            f"The chance that {row.title} ranks {worse} as more uncertain than {better}; 0.5 is chance.",
            needs=row.needs,
        )
        if row.name != SIZE_BASELINES[scale]:
            yield auroc(
                f"{name}_minus_size",
                f"{row.title} minus size",
                f"The AUROC of {row.title} minus that of size; above 0 it finds errors better than size does.",
                needs=row.needs,
                limits=(-1, 1),
                interval=Interval.UNIMODAL,
            )
    count = partial(_count, scale=scale, scores_a_ranking=True)
    yield count(f"auroc_{scale}_compared", "Compared", f"The number of {scale}s that all AUROCs are computed on.")
    yield count(f"auroc_{scale}_left_out", "Left out", f"The number of {scale}s that lack a measure which others have.")


class _Table(dict[str, Measure]):
    def __missing__(self, name: str) -> Measure:
        similar = difflib.get_close_matches(name, self, n=1)
        raise KeyError(f"There is no measure {name!r}." + "".join(f" Did you mean {other!r}?" for other in similar))


def _table() -> _Table:
    rows = list(_ROWS)
    for row in _ROWS:
        rows += _summary_rows(row)
        if row.name in ("ece", "mce", "ace"):
            rows += _perfect_model_rows(row)
    for scale in Scale:
        rows += _retention_rows(scale)
    for scale in AUROC_PREDICTORS:
        rows += _auroc_rows(scale)
    rows.append(
        Measure(
            "retention_lesion_lsu_minus_mean_entropy",
            "LSU minus mean entropy",
            "The retention area of LSU minus that of mean entropy; below 0 LSU finds false lesions better.",
            Scale.LESION,
            Direction.LOWER,
            interval=Interval.UNIMODAL,
            limits=(-1, 1),
            needs=Need.MEMBERS,
            scores_a_ranking=True,
        )
    )
    return _Table({row.name: row for row in rows})


MEASURES = _table()
"""Every measure by its name, including the derived ones such as `dice_median`. A misspelt name raises `KeyError`."""
