"""What a reader must know before trusting a report's numbers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnunet_unc.evaluation.case import RunCase
from nnunet_unc.evaluation.cohort import CohortScore
from nnunet_unc.evaluation.study import MIN_RATERS, ReferenceFiles, Study
from nnunet_unc.results.records import Provenance
from nnunet_unc.results.result import Result

_NOT_COMPARED = {"maps", "labels", "save_probabilities", "calibration", "from_masks"}
"""The settings that only choose which files are written, or that are compared in another form."""


@dataclass(frozen=True)
class Notice:
    """One caution, as plain text.

    Attributes:
        text: whole sentences.
        cases: the cases that it is about, which a page names after the text.
        serious: whether the numbers may mislead, as opposed to merely leaving something out.
    """

    text: str
    cases: Sequence[str] = ()
    serious: bool = False


def about_folds(scores: Sequence[CohortScore]) -> Iterator[Notice]:
    """Name each fold that disagrees with the rest, once: for the label in which it does so most."""
    outliers = [(score, fold) for score in scores for fold in score.failed_folds]
    outliers.sort(key=lambda outlier: outlier[1].agreement - outlier[1].others)
    named = set()
    for score, fold in outliers:
        if (score.run, fold.name) not in named:
            named.add((score.run, fold.name))
            yield Notice(f"{score.run}, {score.label}: {fold}", serious=True)


def about_runs(study: Study, scored: Mapping[str, Mapping[str, RunCase]]) -> Iterator[Notice]:
    """Say where a run's scores are, or may be, too good. `scored` holds each run's cases."""
    for run, cases in scored.items():
        if fitted := [name for name, case in cases.items() if case.calibrated_on]:
            yield Notice(
                f"{run}: its calibration was fitted on {len(fitted)} of these cases (or on cases of the same name), so "
                "these scores are too good. Report on other patients.",
                fitted,
                serious=True,
            )
        if seen := [name for name, case in cases.items() if case.provenance == Provenance.TRAINED_ON]:
            yield Notice(
                f"{run}: {len(seen)} case(s) have the name of a training case of its members. If they are the same "
                f"scans, these scores are too good. {how_to_get_unseen_cases(study.runs[run])}",
                seen,
                serious=True,
            )
        if edited := [name for name, case in cases.items() if case.edited]:
            yield Notice(
                f"{run}: the masks of {len(edited)} case(s) were edited by hand, so their accuracy is not the model's "
                "alone. The probabilities are still the model's.",
                edited,
                serious=True,
            )
        if study.runs[run].run.settings.reviewed:
            yield Notice(
                f"{run}: a reader's decisions changed its masks, so their accuracy is not the model's alone.",
                serious=True,
            )
        if unknown := [name for name, case in cases.items() if case.provenance == Provenance.UNKNOWN]:
            yield Notice(
                f"{run}: whether the model was trained on {len(unknown)} of these cases could not be checked; if it "
                f"was, these scores are too good. To have it checked, {_how_to_check(study.runs[run])}."
            )
        for caveat in study.runs[run].run.caveats:
            yield Notice(f"{run}: {caveat}")


def how_to_get_unseen_cases(result: Result) -> str:
    """Say in one sentence how a run's model can be scored on cases that it has not seen."""
    has_fold_all = any(member.fold == "all" for member in result.run.members)
    if has_fold_all or any(folder.parent.name == "fold_all" for folder in result.input_folders):
        return "A model of fold all has seen every training case, so use held-out patients."
    if result.run.knows_checkpoints:
        return "Use held-out patients, or give nnunet-unc predict --out-of-fold the cases that its folds held out."
    return "Use held-out patients, or the fold_N/validation folders of a cross-validation."


def _how_to_check(result: Result) -> str:
    environment = "set nnUNet_preprocessed to the folder that holds the dataset's splits_final.json"
    if result.run.command == "stock":
        return f"keep the model's plans.json beside the masks, {environment}, and report again"
    return f"{environment} (or give `predict` that file with --splits), and make the result again"


def _settings(result: Result) -> dict[str, Any]:
    """Return the settings that a run records, as far as they bear on its numbers."""
    settings = result.run.settings
    if result.run.command == "stock":
        return {"connectivity": settings.connectivity, "min_lesion_voxels": settings.min_lesion_voxels}
    recorded = settings.model_dump(exclude=_NOT_COMPARED) | {"calibrated": settings.calibration is not None}
    recorded.pop("precision", None)  # the setting may be "auto", which says nothing
    if result.run.precision:
        recorded["precision"] = result.run.precision
    recorded["members"] = len(result.run.members)
    recorded["threshold"] = None if result.dataset.labels.several_classes else _distinct(result.thresholds.members)
    return recorded


def _distinct(values: Collection[float]) -> str:
    return " and ".join(f"{value:g}" for value in dict.fromkeys(values))


def about_settings(study: Study) -> Iterator[Notice]:
    """Name the settings that differ between the runs, since a difference in their scores may come from those."""
    settings = {run: _settings(result) for run, result in study.runs.items()}
    differences = []
    for name in dict.fromkeys(name for recorded in settings.values() for name in recorded):
        values = {run: recorded[name] for run, recorded in settings.items() if name in recorded}
        if len({repr(value) for value in values.values()}) > 1:
            differences.append(f"{name} ({'; '.join(f'{run}: {value}' for run, value in values.items())})")
    if differences:
        yield Notice(f"The runs differ in these settings: {', '.join(differences)}.")
    stock = [run for run, result in study.runs.items() if result.run.command == "stock"]
    if stock and len(study.runs) > 1:
        yield Notice(
            f"Stock nnU-Net does not record the folds, mirroring and step size of {' and '.join(stock)}. Check that "
            "they are those of the other runs."
        )


def about_missing_cases(files: ReferenceFiles, failed: Mapping[str, Collection[str]]) -> Iterator[Notice]:
    """Name the cases that are left out, and say why. `failed` holds the cases that each run could not score."""
    study = files.study
    paired = " Paired differences use the cases that both runs have." if len(study.runs) > 1 else ""
    for run, result in study.runs.items():
        if failed[run]:
            text = f"{run}: {len(failed[run])} case(s) are left out, since they could not be scored.{paired}"
            yield Notice(text, sorted(failed[run]), serious=True)
        if lacking := sorted(set(study.cases) - set(result.cases)):
            yield Notice(f"{run} lacks {len(lacking)} case(s) that another run has.{paired}", lacking, serious=True)
    if study.unreferenced:
        yield Notice(f"{len(study.unreferenced)} case(s) have no reference and are not scored.", study.unreferenced)
    if unpredicted := sorted(study.references.keys() - set(study.cases)):
        yield Notice(f"{len(unpredicted)} reference mask(s) have no prediction and are not counted.", unpredicted)
    if incomplete := [case for case in study.cases if len(files.rater_files(case)) < len(files.raters)]:
        yield Notice(
            f"{len(incomplete)} case(s) lack the mask of some rater. They are compared with the other raters, if those "
            f"are at least {MIN_RATERS}. Where a rater saw nothing, give an empty mask.",
            incomplete,
        )
