"""The verdicts in plain words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nnunet_unc.calibration import reliability
from nnunet_unc.evaluation import verdicts
from nnunet_unc.evaluation.calibration_verdict import CalibrationVerdict, Evidence, Miscalibration, judge_calibration
from nnunet_unc.evaluation.cohort import CohortScore, Comparison
from nnunet_unc.evaluation.evaluate import LabelEvaluation
from nnunet_unc.evaluation.verdicts import Difference, Outcome, Reason
from nnunet_unc.evaluation.voxels import CANDIDATES
from nnunet_unc.metrics.measure import Need, Scale
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.report.figures import short_names
from nnunet_unc.report.formats import counted, fine, number, percent, printed
from nnunet_unc.results.records import RunRecord

Tone = Literal["good", "bad", ""]
TONES: dict[Outcome, Tone] = {Outcome.BETTER: "good", Outcome.WORSE: "bad"}
CANNOT_TELL = "Cannot tell"
_MISCALIBRATIONS = {
    Miscalibration.OVERCONFIDENT: ("overconfident", "Its probabilities lie too near 0% and 100%."),
    Miscalibration.UNDERCONFIDENT: ("underconfident", "It is right more often than its probabilities say."),
    Miscalibration.TOO_HIGH: ("too high", "Its probabilities promise more than the reference holds."),
    Miscalibration.TOO_LOW: ("too low", "The reference holds more than its probabilities promise."),
}
_NOTABLE_SHARE_OUTSIDE = 0.05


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
    if verdicts.has_uncertainty(score):
        yield about_guide(score, Scale.LESION)
        yield about_guide(score, Scale.CASE)
        yield about_ensemble(score, run)
    if raters := verdicts.judge_raters(score):
        yield about_raters(raters, score)
    if bounds := verdicts.judge_bounds(score, run.settings.calibration):
        yield about_bounds(bounds)


def _sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _quote(score: CohortScore, name: str) -> str:
    return str(printed(score(name), MEASURES[name]))


def _quote_difference(difference: Difference) -> str:
    return str(printed(difference.estimate, MEASURES[difference.measure], difference=True))


def _caveat(difference: Difference) -> str:
    """Return the clause, with its comma, that says why a difference which has a value cannot be told from 0."""
    patients = counted(difference.n_patients, "patient")
    needed = number(difference.min_patients, 0)
    clauses: dict[Reason | None, str] = {
        Reason.WITHIN_CHANCE: ", which may be chance",
        Reason.FEW_PATIENTS: f", but a test takes {needed} patients, and this rests on {patients}",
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
    verdict = judge_calibration(score)
    if verdict is None:
        return Answer(question, CANNOT_TELL, _why_no_probabilities(score, run))
    headline, tone = _calibration_headline(verdict)
    kind, meaning = _MISCALIBRATIONS[verdict.tendency]
    example = (
        f"For example, of {counted(verdict.example.voxels, 'voxel')} that it gave {percent(verdict.example.predicted)} "
        f"on average, {percent(verdict.example.observed)} were {score.label}."
    )
    sentences = [_against_chance(verdict, run)]
    if verdict.is_miscalibrated:
        sentences = [meaning, example, *sentences]
    elif verdict.evidence == Evidence.INCONCLUSIVE and not verdict.is_slight:
        sentences += [f"On these cases it looks {kind}.", example]
    outside = score("reference_outside", CANDIDATES).value
    if outside >= _NOTABLE_SHARE_OUTSIDE:
        sentences.append(f"This leaves out the {percent(outside)} of the reference's voxels that got less than 1%.")
    if score.failed_folds:
        headline = f"{headline}; but a fold seems to have failed"
        tone = "bad"
        sentences.append(
            "A failed fold blurs the probabilities, which can hide overconfidence, so do not rely on this."
        )
    return Answer(question, headline, " ".join(sentences), tone, ["ece"])


def _why_no_probabilities(score: CohortScore, run: RunRecord) -> str:
    if score.calibration:
        return "It gives no voxel a probability of 1% or more."
    cause = "The run has only masks" if run.settings.from_masks else "The run did not save this probability map"
    return f"{cause}, so there are no probabilities to judge."


def _calibration_headline(verdict: CalibrationVerdict) -> tuple[str, Tone]:
    if verdict.evidence == Evidence.INCONCLUSIVE:
        return CANNOT_TELL, ""
    if verdict.evidence == Evidence.NONE_FOUND:
        return "No miscalibration found", "good"
    kind = _MISCALIBRATIONS[verdict.tendency][0]
    if verdict.is_slight:
        kind = f"slightly {kind}"
    if verdict.evidence == Evidence.PROBABLE:
        return f"Probably {kind}", ""
    return f"{kind.capitalize()}, beyond chance", "" if verdict.is_slight else "bad"


def _against_chance(verdict: CalibrationVerdict, run: RunRecord) -> str:
    """Set the average gap beside that of a perfect model, or say why that is not possible."""
    when = " before calibration" if run.settings.calibration else ""
    gap = f"Over the voxels that it gave 1% or more{when}, the average gap (ECE) is {percent(verdict.ece)}"
    patients = counted(verdict.n_patients, "patient")
    chance = percent(verdict.chance_ece)
    needed = f"telling that from chance takes {reliability.MIN_PATIENTS} patients"
    if verdict.reason == Reason.FEW_PATIENTS:
        return f"{gap}, but {needed}, and this rests on {patients}."
    if verdict.reason == Reason.FEW_INFORMATIVE:
        return f"{gap}, but {needed} with such voxels, and fewer of the {patients} have any."
    if verdict.evidence == Evidence.BEYOND_CHANCE:
        return f"{gap}; on {patients}, a perfect model would seldom exceed {chance}."
    by_chance = f"{gap}, and on {patients} even a perfect model may reach {chance} by chance."
    if verdict.ace > verdict.chance_ace and verdict.is_miscalibrated:
        return (
            f"{by_chance} But if every bin of probability counts alike, the gap is {percent(verdict.ace)}, where a "
            f"perfect model's would seldom exceed {percent(verdict.chance_ace)}."
        )
    if verdict.is_miscalibrated:
        return f"{by_chance} The gap is near that limit, so chance is unlikely but not ruled out."
    return by_chance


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
    return Answer(f"Is it better than {baseline}?", verdict, text, TONES.get(gain.outcome, ""), terms)


def _gain_in_words(gain: verdicts.Gain) -> str:
    """Name what is better or worse beyond chance, such as "better masks". If nothing is, the text is empty."""
    parts = {"masks": gain.masks, "probabilities": gain.probabilities}
    return " and ".join(f"{part.outcome} {name}" for name, part in parts.items() if part and not part.reason)


def about_guide(score: CohortScore, scale: Scale) -> Answer:
    """Say whether uncertainty picks out false lesions, or poor cases, better than their small size does."""
    errors = "false lesions" if scale == Scale.LESION else "poor cases"
    question = f"Does uncertainty find {errors} better than size does?"
    verdict = verdicts.judge_guide(score, scale)
    if obstacle := _obstacle_to_ranking(score, scale):
        return Answer(question, CANNOT_TELL, obstacle)
    if verdict is None:
        text = "With one member, a case's uncertainty is the entropy within its mask, and some masks are empty."
        if scale == Scale.LESION or Need.MEMBERS in score.available:
            text = f"Some {scale}s have no measure of uncertainty."
        return Answer(question, CANNOT_TELL, text)
    guide = MEASURES[verdict.guide]
    difference = verdict.against_size
    with_guide, with_size = (score(f"retention_{scale}_{name}").value for name in (guide.name, verdict.baseline))
    text = (
        f"A reader who checks {scale}s in the order of their {_in_sentence(guide.title)}, and stops at any point, "
        f"leaves {percent(with_guide)} of the errors on average. Smallest first leaves {percent(with_size)}, and a "
        "random order 50%."
    )
    if difference.reason == Reason.IDENTICAL:
        text += " The two do equally well here."
    else:
        points = printed(difference.estimate, replace(MEASURES[difference.measure], style="percent"))
        text += f" The difference from size is {points}{_caveat(difference)}."
    verdicts_in_words = {Outcome.BETTER: "Yes, better than size", Outcome.WORSE: "No, size is better"}
    undecided = "No, size does about as well" if verdict.is_no_better else CANNOT_TELL
    headline = verdicts_in_words.get(difference.outcome, undecided)
    terms = ["entropy", guide.name] if guide.name == "mean_entropy" else [guide.name]
    return Answer(question, headline, text, TONES.get(difference.outcome, ""), terms)


def _in_sentence(title: str) -> str:
    """Write a measure's title as within a sentence, where only an abbreviation keeps its first capital."""
    return title if title.isupper() else title[0].lower() + title[1:]


def _obstacle_to_ranking(score: CohortScore, scale: Scale) -> str:
    """Say why no order of the lesions or cases could be better than another. If one could, the text is empty."""
    if not score("lesions").value:
        return "It predicts nothing, so there is nothing to rank."
    if scale == Scale.LESION and score("lesion_precision").value == 1:
        return "None of its lesions is false, so there is no error to find."
    if scale == Scale.LESION and score("lesion_precision").value == 0:
        return "All of its lesions are false, so no order is better than another."
    if scale == Scale.CASE and score("dice_cases").value < 2:
        return "There are no two cases to rank."
    if scale == Scale.CASE and score("dice").value == 1:
        return "Every mask equals its reference, so there is no error to find."
    if scale == Scale.CASE and score("dice").value == 0:
        return "Every mask has a Dice of 0, so no order is better than another."
    return ""


def about_ensemble(score: CohortScore, run: RunRecord) -> Answer:
    """Say whether all members together are better than one of them."""
    question = "Is the ensemble worth its cost?"
    verdict = verdicts.judge_ensemble(score)
    if verdict is None:
        return Answer(question, CANNOT_TELL, _why_one_member(run))
    text = f"From one member to all {verdict.n_members}, {_change('Dice', verdict.masks)}"
    terms = ["dice"]
    if verdict.probabilities:
        terms.append("brier")
        subject = f"The Brier score of their mean {'raw ' if run.settings.calibration else ''}probability"
        text += " " + _change(subject, verdict.probabilities)
        if verdict.brier_gain > 0 and verdict.probabilities.reason != Reason.IDENTICAL:
            text += f" That is {percent(verdict.brier_gain)} of one member's error."
    headline, tone = _ensemble_headline(verdict)
    return Answer(question, headline, text, tone, terms)


def _ensemble_headline(verdict: verdicts.EnsembleVerdict) -> tuple[str, Tone]:
    if verdict.is_negligible and verdict.outcome != Outcome.WORSE:
        return "Only for its uncertainty, since one member does about as well", ""
    if verdict.outcome != Outcome.CANNOT_TELL:
        opening = {Outcome.BETTER: "Yes", Outcome.WORSE: "No", Outcome.DIFFERENT: "In part"}[verdict.outcome]
        return f"{opening}, it has {_gain_in_words(verdict)}", TONES.get(verdict.outcome, "")
    return "Not for its masks; for its probabilities, cannot tell" if verdict.has_same_masks else CANNOT_TELL, ""


def _why_one_member(run: RunRecord) -> str:
    if run.settings.out_of_fold:
        return "Out of fold, a case has only the members that never saw it, and here that is one."
    if run.command == "stock":
        return "Stock nnU-Net saves only the mean of its folds, so there are no members to compare it with."
    return "It has one member, and so no variance, mutual information, LSU or PSU either."


def about_raters(verdict: verdicts.RaterVerdict, score: CohortScore) -> Answer:
    """Say whether a run is unsure where the raters disagree, and how its masks compare with theirs."""
    ncc = verdict.ncc
    beyond = verdict.beyond_outline
    dice = verdict.dice
    headline = CANNOT_TELL
    outcome = Outcome.CANNOT_TELL
    if ncc.outcome == Outcome.WORSE:
        headline = "No"
        outcome = Outcome.WORSE
    elif ncc.outcome == Outcome.BETTER and beyond.outcome == Outcome.BETTER:
        headline = "Yes, better than its outline does"
        outcome = Outcome.BETTER
    elif ncc.outcome == Outcome.BETTER and beyond.outcome == Outcome.WORSE:
        headline = "Less than its outline does"
        outcome = Outcome.WORSE
    elif ncc.outcome == Outcome.BETTER:
        headline = "Yes, but its outline may do as well"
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
    return Answer(question, headline, text, TONES.get(outcome, ""), ["ncc"])


def about_bounds(verdict: verdicts.BoundsVerdict) -> Answer:
    """Say whether the conformal bounds held as often as they promise."""
    sentences = []
    for name, share in verdict.shares.items():
        sentence = f"{MEASURES[name].title}: {printed(share, MEASURES[name])}"
        if name in verdict.broken:
            sentence += ", too low beyond chance"
        elif name in verdict.untested:
            sentence += ", on too few patients for a test"
        sentences.append(f"{sentence}.")
    text = _sentences(f"They promise {100 * verdict.level:g}%.", *sentences)
    tone: Tone = "good"
    if verdict.broken:
        headline = "No"
        tone = "bad"
        text += " Bounds hold only for patients like those of the calibration."
    elif len(verdict.untested) == len(verdict.shares):
        headline = CANNOT_TELL
        tone = ""
    elif verdict.untested:
        headline = "Yes, as far as can be tested"
    else:
        headline = "Yes, within chance" if verdict.short else "Yes"
    return Answer("Did its bounds hold?", headline, text, tone, list(verdict.shares))
