"""The verdicts in plain words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.cohort import CohortScore, Comparison
from nnunet_unc.evaluation.discrimination import Discrimination
from nnunet_unc.evaluation.evaluate import LabelEvaluation
from nnunet_unc.evaluation.verdicts.bounds import BoundsVerdict, Coverage
from nnunet_unc.evaluation.verdicts.calibration import LARGE_GAP, CalibrationVerdict, Evidence
from nnunet_unc.evaluation.verdicts.curve import Shape
from nnunet_unc.evaluation.verdicts.differences import Difference, Gain, Outcome, Reason
from nnunet_unc.evaluation.verdicts.ensemble import EnsembleBenefit
from nnunet_unc.evaluation.verdicts.ranking import RankingObstacle, RankingVerdict
from nnunet_unc.evaluation.verdicts.raters import RaterCorrelation, RaterVerdict
from nnunet_unc.metrics import sign_flips
from nnunet_unc.metrics.intervals import MIN_PATIENTS
from nnunet_unc.metrics.measure import Need, Scale
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.report.figures import short_names
from nnunet_unc.report.formats import counted, fine, percent, printed
from nnunet_unc.results.records import RunRecord

Tone = Literal["good", "bad", ""]
TONES: dict[Outcome, Tone] = {Outcome.BETTER: "good", Outcome.WORSE: "bad"}
CANNOT_TELL = "Cannot tell"
_SHAPES = {
    Shape.TOO_HIGH: ("too high", "Its curve lies below the diagonal: it promises more than the reference holds."),
    Shape.TOO_LOW: ("too low", "Its curve lies above the diagonal: the reference holds more than it promises."),
    Shape.OVERCONFIDENT: ("overconfident", "Its low probabilities are too low, and its high ones too high."),
    Shape.UNDERCONFIDENT: ("underconfident", "Its low probabilities are too high, and its high ones too low."),
    Shape.IRREGULAR: ("miscalibrated", "Its curve crosses the diagonal more than once."),
}
_RANKING_OBSTACLES = {
    RankingObstacle.NO_PREDICTION: "It predicts nothing, so there is nothing to rank.",
    RankingObstacle.NO_FALSE_LESION: "None of its lesions is false, so there is no error to find.",
    RankingObstacle.NO_TRUE_LESION: "All of its lesions are false, so no order is better than another.",
    RankingObstacle.FEWER_THAN_TWO_CASES: "There are no two cases to rank.",
    RankingObstacle.PERFECT_MASKS: "Every mask equals its reference, so there is no error to find.",
    RankingObstacle.NO_OVERLAP: "Every mask has a Dice of 0, so no order is better than another.",
}
_ENSEMBLE_HEADLINES: dict[EnsembleBenefit, tuple[str, Tone]] = {
    EnsembleBenefit.BETTER: ("Yes, it has {gain}", "good"),
    EnsembleBenefit.WORSE: ("No, it has {gain}", "bad"),
    EnsembleBenefit.MIXED: ("In part, it has {gain}", ""),
    EnsembleBenefit.NEGLIGIBLE: ("Only for its uncertainty, since one member does about as well", ""),
    EnsembleBenefit.NONE_FOR_MASKS: ("Not for its masks; for its probabilities, cannot tell", ""),
    EnsembleBenefit.CANNOT_TELL: (CANNOT_TELL, ""),
}
_RATER_HEADLINES: dict[RaterCorrelation, tuple[str, Tone]] = {
    RaterCorrelation.ABOVE_OUTLINE: ("Yes, better than its outline does", "good"),
    RaterCorrelation.BELOW_OUTLINE: ("Less than its outline does", "bad"),
    RaterCorrelation.POSITIVE: ("Yes, but its outline may do as well", ""),
    RaterCorrelation.NEGATIVE: ("No", "bad"),
    RaterCorrelation.CANNOT_TELL: (CANNOT_TELL, ""),
}
_COVERAGE_HEADLINES: dict[Coverage, tuple[str, Tone]] = {
    Coverage.BROKEN: ("No", "bad"),
    Coverage.INCONCLUSIVE: (CANNOT_TELL, ""),
    Coverage.NEARLY_HELD: ("Nearly, and within chance", ""),
    Coverage.HELD: ("Yes", "good"),
}


@dataclass(frozen=True)
class Answer:
    """One of a reader's questions about a run, answered in plain text.

    Attributes:
        question: what is asked.
        verdict: the answer in a few words, without a full stop.
        text: whole sentences with the numbers behind it, or with the reason why it cannot be told.
        tone: whether that is good or bad news, or neither.
        terms: the names of the measures that the text uses, which the page defines.
    """

    question: str
    verdict: str
    text: str
    tone: Tone = ""
    terms: Sequence[str] = ()


def answers(score: CohortScore, run: RunRecord, label: LabelEvaluation) -> Iterator[Answer]:
    """Answer the questions that apply to a run's `score`, which is one of those of `label`."""
    yield about_calibration(score, run)
    yield about_masks(score)
    names = short_names([other.run for other in label.scores])
    for comparison in label.comparisons:
        if comparison.run == score.run:
            yield about_comparison(comparison, names[comparison.baseline])
    if verdicts.finds_nothing(score):
        return
    if verdicts.has_uncertainty(score):
        yield about_ranking(score, run, Scale.LESION)
        yield about_ranking(score, run, Scale.CASE)
        yield about_ensemble(score, run)
    if raters := verdicts.judge_raters(score):
        yield about_raters(raters, score)
    if bounds := verdicts.judge_bounds(score, run.settings.calibration):
        yield _if_unseen(about_bounds(bounds), score)


def _if_unseen(answer: Answer, source: CohortScore | Comparison) -> Answer:
    """Let good news stand only if neither the model nor the calibration has seen the cases."""
    if answer.tone == "good" and source.is_in_sample:
        return replace(answer, verdict=f"{answer.verdict}, but on cases that it was fitted on", tone="")
    return answer


def _sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _quote(score: CohortScore, name: str) -> str:
    return str(printed(score(name), MEASURES[name]))


def _quote_difference(difference: Difference) -> str:
    return str(printed(difference.estimate, MEASURES[difference.measure], difference=True))


def _caveat(difference: Difference) -> str:
    """Return the clause, with its comma, that says why a difference which has a value cannot be told from 0."""
    patients = counted(difference.n_patients, "patient")
    clauses: dict[Reason | None, str] = {
        Reason.WITHIN_CHANCE: ", which may be chance",
        Reason.FEW_PATIENTS: f", but a test takes {MIN_PATIENTS} patients, and this rests on {patients}",
        Reason.FEW_INFORMATIVE: f", but too few of the {patients} bear on it for a test",
    }
    return clauses.get(difference.reason, "")


def _change(subject: str, difference: Difference) -> str:
    """Say in one sentence how a measure changes, and whether that is beyond chance."""
    if difference.reason == Reason.UNDEFINED:
        return f"{subject} is not defined on these cases, which have neither a prediction nor a reference."
    if difference.reason == Reason.IDENTICAL:
        return f"{subject} is the same."
    judgement = _caveat(difference) or f", which is {difference.outcome} beyond chance"
    return f"{subject} changes by {_quote_difference(difference)}{judgement}."


def about_calibration(score: CohortScore, run: RunRecord) -> Answer:
    """Say whether a run's probabilities are calibrated, with one bin as an example."""
    question = "Can its probabilities be believed?"
    if verdicts.finds_nothing(score):
        masks = "None of its masks touches the reference" if score("lesions").value else "All its masks are empty"
        text = f"{masks}, though the references hold {counted(score('reference_lesions').value, 'lesion')}."
        return Answer(question, "No, it finds nothing", text, "bad")
    verdict = verdicts.judge_calibration(score)
    if verdict is None:
        return Answer(question, CANNOT_TELL, _why_no_probabilities(score, run))
    headline = _calibration_headline(verdict)
    curve = verdict.curve
    kind, meaning = _SHAPES[curve.shape]
    example = (
        f"For example, of {counted(curve.voxels, 'voxel')} that it gave {percent(curve.predicted)} on average, "
        f"{percent(curve.observed)} were {score.label}."
    )
    sentences = [_against_chance(verdict, run)]
    if verdict.is_miscalibrated:
        sentences = [meaning, example, *sentences]
    elif verdict.is_suspect:
        sentences += [f"On these cases it looks {kind}.", example]
    if verdict.omits_much_reference:
        outside = percent(verdict.reference_outside)
        sentences.append(f"This leaves out the {outside} of the reference's voxels that got less than 1%.")
    if verdict.has_failed_fold:
        headline = f"{headline}; but a fold seems to have failed"
        sentences.append(
            "A failed fold blurs the probabilities, which can hide overconfidence, so do not rely on this."
        )
    return _if_unseen(Answer(question, headline, " ".join(sentences), _calibration_tone(verdict), ["ece"]), score)


def _why_no_probabilities(score: CohortScore, run: RunRecord) -> str:
    if score.calibration:
        return "It gives no voxel a probability of 1% or more."
    cause = "The run has only masks" if run.settings.from_masks else "The run did not save this probability map"
    return f"{cause}, so there are no probabilities to judge."


def _calibration_headline(verdict: CalibrationVerdict) -> str:
    kind = _SHAPES[verdict.curve.shape][0]
    if verdict.is_slight:
        kind = f"slightly {kind}"
    return {
        Evidence.BEYOND_CHANCE: f"{kind.capitalize()}, beyond chance",
        Evidence.INCONCLUSIVE: CANNOT_TELL,
        Evidence.NONE_FOUND: "No miscalibration found",
    }[verdict.evidence]


def _calibration_tone(verdict: CalibrationVerdict) -> Tone:
    if verdict.is_serious:
        return "bad"
    return "good" if verdict.evidence == Evidence.NONE_FOUND else ""


def _against_chance(verdict: CalibrationVerdict, run: RunRecord) -> str:
    """Give the average gap and its test, or say why there is no test."""
    when = " before calibration" if run.settings.calibration else ""
    ece = printed(verdict.ece, MEASURES["ece"])
    gap = f"Over the voxels that it gave 1% or more{when}, the average gap (ECE) is {ece}"
    patients = counted(verdict.n_patients, "patient")
    needed = f"telling that from chance takes {sign_flips.MIN_PATIENTS} patients"
    if verdict.reason == Reason.FEW_PATIENTS:
        return f"{gap}, but {needed}, and this rests on {patients}."
    if verdict.reason == Reason.FEW_INFORMATIVE:
        return f"{gap}, but {needed} with such voxels, and fewer of the {patients} have any."
    judgement = "That is beyond chance" if verdict.is_miscalibrated else "That may be chance"
    test = f"{gap}. {judgement} (p = {fine(verdict.p_value)} by the sign-flip test over {patients})"
    large_gap = f"an ECE or ACE of {LARGE_GAP:.0%}"
    endings = {
        Evidence.BEYOND_CHANCE: "",
        Evidence.INCONCLUSIVE: f", but {large_gap} is not ruled out",
        Evidence.NONE_FOUND: f", and {large_gap} is ruled out",
    }
    return f"{test}{endings[verdict.evidence]}."


def about_masks(score: CohortScore) -> Answer:
    """Give a run's Dice, and the lesions that it finds."""
    question = "How good are its masks?"
    dice = printed(score("dice"), MEASURES["dice"])
    if math.isnan(score("dice").value):
        return Answer(question, CANNOT_TELL, f"No case has any {score.label}, either predicted or in its reference.")
    predicted = score("lesions").value
    reference = score("reference_lesions").value
    recall = f"It finds {percent(score('lesion_recall').value)} of the {counted(reference, 'reference lesion')}."
    precision = f"Of its {counted(predicted, 'lesion')}, {percent(score('lesion_precision').value)} are true."
    text = _sentences(
        f"The 95% interval is {dice.interval}." if dice.interval else "",
        recall if reference else "The references have no lesion.",
        precision if predicted else "It predicts no lesion.",
    )
    return Answer(question, f"Mean Dice {dice.value}", text, terms=["dice"])


def about_comparison(comparison: Comparison, baseline: str) -> Answer:
    """Say whether a run's masks and probabilities are better than those of its baseline, called `baseline`."""
    gain = verdicts.judge_comparison(comparison)
    text = f"The two are compared on {counted(comparison.n_cases, 'case')}. {_change('Dice', gain.masks)}"
    terms = ["dice"]
    if gain.probabilities:
        text += " " + _change("The log loss of the probabilities", gain.probabilities)
        terms.append("nll")
    verdict = _gain_in_words(gain).capitalize() or CANNOT_TELL
    answer = Answer(f"Is it better than {baseline}?", verdict, text, TONES.get(gain.outcome, ""), terms)
    return _if_unseen(answer, comparison)


def _gain_in_words(gain: Gain) -> str:
    """Name what is better or worse beyond chance, such as "better masks". If nothing is, the text is empty."""
    parts = {"masks": gain.masks, "probabilities": gain.probabilities}
    return " and ".join(f"{part.outcome} {name}" for name, part in parts.items() if part and not part.reason)


def about_ranking(score: CohortScore, run: RunRecord, scale: Scale) -> Answer:
    """Say whether uncertainty picks out false lesions, or poor cases, better than their small size does."""
    errors = "false lesions" if scale == Scale.LESION else "poor cases"
    question = f"Does uncertainty find {errors} better than size does?"
    if obstacle := verdicts.ranking_obstacle(score, scale):
        return Answer(question, CANNOT_TELL, _RANKING_OBSTACLES[obstacle])
    verdict = verdicts.judge_ranking(score, scale)
    if verdict is None:
        return Answer(question, CANNOT_TELL, f"Its {scale}s have no measure of uncertainty.")
    difference = verdict.against_size
    text = _sentences(
        _aurocs_in_words(score, scale, verdict),
        _left_out(score.discrimination[scale], scale),
        _about_error_model(score, run, scale, verdict),
    )
    verdicts_in_words = {Outcome.BETTER: "Yes, better than size", Outcome.WORSE: "No, size is better"}
    undecided = "No, size does about as well" if verdict.is_no_better else CANNOT_TELL
    headline = verdicts_in_words.get(difference.outcome, undecided)
    terms = ["entropy", verdict.predictor] if verdict.predictor == "mean_entropy" else [verdict.predictor]
    return _if_unseen(Answer(question, headline, text, TONES.get(difference.outcome, ""), terms), score)


def _aurocs_in_words(score: CohortScore, scale: Scale, verdict: RankingVerdict) -> str:
    """Give the AUROCs of a predictor and of size, and their difference."""
    n_compared = score.discrimination[scale].n_compared
    items = counted(n_compared, "lesion" if scale == Scale.LESION else "non-empty mask")
    difference = verdict.against_size
    if difference.reason == Reason.UNDEFINED:
        return f"Among the {items} that can be compared, no two differ in their error."
    pair = "the false one of a true and a false lesion" if scale == Scale.LESION else "the lower Dice of two"
    auroc = fine(score(f"auroc_{scale}_{verdict.predictor}").value)
    auroc_of_size = fine(score(f"auroc_{scale}_{verdict.baseline}").value)
    text = (
        f"On {items}, {_in_sentence(MEASURES[verdict.predictor].title)} has an AUROC of {auroc}, which is the chance "
        f"that it picks {pair}. Size has {auroc_of_size}."
    )
    if difference.reason == Reason.IDENTICAL:
        return f"{text} The two do equally well here."
    return f"{text} The difference is {_quote_difference(difference)}{_caveat(difference)}."


def _left_out(discrimination: Discrimination, scale: Scale) -> str:
    """Say which items no AUROC counts. If there are none, the text is empty."""
    if not discrimination.n_left_out:
        return ""
    lacking = " or ".join(_in_sentence(MEASURES[name].title) for name in discrimination.n_lacking)
    return f"Every AUROC leaves out {counted(discrimination.n_left_out, scale)} with no {lacking}."


def _about_error_model(score: CohortScore, run: RunRecord, scale: Scale, verdict: RankingVerdict) -> str:
    """Say that a calibration's estimate is scored in sample, or that the run lacks it. Otherwise the text is empty."""
    estimate = "p_real" if scale == Scale.LESION else "an expected Dice"
    if not verdict.is_fitted:
        return f"Its calibration gives none of them {estimate}." if run.settings.calibration else ""
    if score.is_in_sample:
        cases = counted(score("in_sample_cases").value, "case")
        return f"This is no held-out score: the model or its calibration was fitted on {cases} of this report."
    return ""


def _in_sentence(title: str) -> str:
    """Write a measure's title as within a sentence, where only an abbreviation keeps its first capital."""
    return title if title.isupper() else title[0].lower() + title[1:]


def about_ensemble(score: CohortScore, run: RunRecord) -> Answer:
    """Say whether all members together are better than one of them."""
    question = "Is the ensemble worth its cost?"
    verdict = verdicts.judge_ensemble(score)
    if verdict is None:
        return Answer(question, CANNOT_TELL, _why_no_subsets(run))
    text = f"From one member to all {verdict.n_members}, {_change('Dice', verdict.masks)}"
    terms = ["dice"]
    if verdict.probabilities:
        terms.append("brier")
        text += " " + _change("The Brier score of their mean probability", verdict.probabilities)
        if verdict.lowers_brier:
            text += f" That is {percent(verdict.brier_gain)} of one member's error."
    if run.settings.calibration:
        text += (
            " Those masks are cut at its own threshold. Its calibration holds only for all members together, so report "
            "on the raw result to judge their probabilities."
        )
    if run.settings.reviewed:
        text += " This is before the reader's corrections."
    headline, tone = _ENSEMBLE_HEADLINES[verdict.benefit]
    return _if_unseen(Answer(question, headline.format(gain=_gain_in_words(verdict)), text, tone, terms), score)


def _why_no_subsets(run: RunRecord) -> str:
    if run.settings.out_of_fold:
        return "Out of fold, a case has only the members that never saw it, and here that is one."
    if run.command == "stock":
        return "Stock nnU-Net saves only the mean of its folds, so there are no members to compare it with."
    return "It has one member, and so no variance, mutual information, LSU or PSU either."


def about_raters(verdict: RaterVerdict, score: CohortScore) -> Answer:
    """Say whether a run is unsure where the raters disagree, and how its masks compare with theirs."""
    ncc = verdict.ncc
    beyond = verdict.beyond_outline
    dice = verdict.dice
    correlation = f"Their correlation (NCC) is {_quote(score, 'ncc')}{_caveat(ncc)}."
    if beyond.reason not in (Reason.UNDEFINED, Reason.IDENTICAL):
        correlation += (
            f" Both gather at outlines: a mere band along that of its mask has {fine(score('ncc_outline').value)}. "
            f"Where there is a mask, the difference is {_quote_difference(beyond)}{_caveat(beyond)}."
        )
    if ncc.reason == Reason.UNDEFINED:
        correlation = "In no case do both the raters and the model's uncertainty vary from voxel to voxel."
        if Need.PROBABILITIES not in score.available:
            correlation = "The run has no map of uncertainty."
    judgement = _caveat(dice) or f", so it agrees with them {dice.outcome} than they do with each other"
    agreement = (
        f"Its Dice with a rater is {fine(score('model_rater_dice').value)}, and that between two raters "
        f"{fine(score('rater_dice').value)}."
    )
    if dice.reason != Reason.IDENTICAL:
        agreement += f" The difference is {_quote_difference(dice)}{judgement}."
    text = correlation if dice.reason == Reason.UNDEFINED else f"{correlation} {agreement}"
    question = "Does its doubt follow the raters' disagreement?"
    headline, tone = _RATER_HEADLINES[verdict.correlation]
    return _if_unseen(Answer(question, headline, text, tone, ["ncc"]), score)


def about_bounds(verdict: BoundsVerdict) -> Answer:
    """Say whether the conformal bounds held as often as they promise, and how many scans had none."""
    sentences = [f"They promise {100 * verdict.level:g}%."]
    for name, share in verdict.shares.items():
        sentence = f"{MEASURES[name].title}: {printed(share, MEASURES[name])}"
        if name in verdict.broken:
            sentence += ", too low beyond chance"
        elif name in verdict.unconfirmed:
            sentence += ", which these patients are too few to confirm"
        sentences.append(f"{sentence}.")
    if verdict.broken:
        sentences.append("Bounds hold only for patients like those of the calibration.")
    headline, tone = _COVERAGE_HEADLINES[verdict.coverage]
    n_bounded = verdict.n_scans - verdict.n_unbounded
    if verdict.n_unbounded:
        sentences.append(
            f"Of {counted(verdict.n_scans, 'scan')}, {verdict.n_unbounded:,} had no bound to judge: the calibration "
            "has none for such a mask or run, or an alarm or an edit voided it."
        )
        if verdict.shares:
            headline += f", for the {n_bounded:,} of {counted(verdict.n_scans, 'scan')} that had any"
    if lacking := [f"{count:,} had no {bound}" for bound, count in verdict.n_lacking.items() if count]:
        sentences.append(f"Of the {counted(n_bounded, 'scan')} with bounds, {'; '.join(lacking)}.")
    if n_bounded and not verdict.shares:
        sentences.append("No scan with a bound has a reference that can test it.")
    return Answer("Did its bounds hold?", headline, " ".join(sentences), tone, list(verdict.shares))
