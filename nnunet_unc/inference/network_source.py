"""Members that are the networks of an `Ensemble`, run on a folder of images."""

import copy
import itertools
import logging
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from nnunet_unc.errors import UserError
from nnunet_unc.inference.ensemble import Ensemble
from nnunet_unc.inference.out_of_fold import OutOfFold
from nnunet_unc.inference.prepared_case import PreparedCase
from nnunet_unc.inference.source import CaseInput, CaseOutput, MemberSource, SourceDescription, warn_if_alone
from nnunet_unc.io import npz
from nnunet_unc.io.files import digest, sha256
from nnunet_unc.io.readers import Scan
from nnunet_unc.parallel import Progress, Workers, run_all, run_cases
from nnunet_unc.results.provenance import Provenance
from nnunet_unc.results.records import CaseInputs, MemberRecord
from nnunet_unc.results.writer import ResultWriter
from nnunet_unc.uncertainty.prediction import Prediction

logger = logging.getLogger(__name__)
_CHECKED_CASES = 3


@dataclass(frozen=True)
class ImageFolder:
    """The images to predict, and how they relate to the model.

    Attributes:
        images: the folder of files named CASE_0000 and so on.
        previous_stage: the folder of a cascade's earlier masks.
        out_of_fold: whether each case gets only the members that never saw it.
        splits: a stock model's splits_final.json.
    """

    images: Path
    previous_stage: Path | None
    out_of_fold: bool
    splits: Path | None


class NetworkSource(MemberSource[PreparedCase]):
    """An ensemble on a folder of images. With `save_probabilities`, each case also gets nnU-Net's .npz and .pkl."""

    def __init__(self, ensemble: Ensemble, folder: ImageFolder, *, save_probabilities: bool) -> None:
        ensemble.check_previous_stage(given=folder.previous_stage is not None)
        self._ensemble, self._folder, self._save_probabilities = ensemble, folder, save_probabilities
        self._out_of_fold = OutOfFold(ensemble.members, folder.splits) if folder.out_of_fold else None
        self._shortcut: list[dict[str, Any]] = []
        dataset = ensemble.dataset
        self._images, strays = dataset.images(folder.images)
        if strays:
            names = ", ".join(path.name for path in strays[:10])
            logger.warning("Left out, since their names have no channel number: %s.", names)
        self._earlier_masks = dataset.masks(folder.previous_stage) if folder.previous_stage else None
        models = dict.fromkeys(member.fold_folder.parent for member in ensemble.members)
        self.description = SourceDescription(
            command="predict",
            dataset=dataset,
            cases=list(self._images),
            members=[MemberRecord(**member.describe()) for member in ensemble.members],
            ensemble=ensemble.fingerprint,
            settings={**ensemble.settings, "out_of_fold": folder.out_of_fold, "save_probabilities": save_probabilities},
            inputs=[path for path in (folder.images, folder.previous_stage, folder.splits, *models) if path],
            images=folder.images,
        )

    def on(self, device: str) -> Self:
        """Return the same source with its members loaded again on another device."""
        other = copy.copy(self)
        other._ensemble = self._ensemble.on(device)
        return other

    def _files(self, name: str) -> tuple[list[Path], Path | None]:
        """Return a case's images in channel order, and its mask from the previous stage if this is a cascade."""
        dataset = self._ensemble.dataset
        images = dataset.channel_files(name, self._images[name])
        if self._earlier_masks is None:
            return images, None
        if name not in self._earlier_masks:
            raise UserError(
                f"{self._folder.previous_stage} has no mask {name}{dataset.ending}. Predict it with the previous stage."
            )
        return images, self._earlier_masks[name]

    def inspect(self, name: str) -> CaseInput:
        image_format, (images, earlier_mask) = self._ensemble.dataset.reader.format, self._files(name)
        files, grid = [*images, earlier_mask] if earlier_mask else images, image_format.grid(images[0])
        if self._out_of_fold:
            members, provenance = self._out_of_fold.unseen_by(name), Provenance.OUT_OF_FOLD
        else:
            members = self._ensemble.members
            provenance = Provenance.from_training(self._ensemble.was_trained_on(name, members, self._folder.splits))
        numbers = {member: number for number, member in enumerate(self._ensemble.members)}
        context = [sha256(other) for path in files for other in image_format.companions(path)]
        if orientation := self._ensemble.input_orientation(grid):
            context.append(orientation)
        inputs = CaseInputs(
            files=[sha256(path) for path in files],
            members=[numbers[member] for member in members],
            context=digest(context),
        )
        return CaseInput(name, grid, inputs, provenance)

    def start(self, writer: ResultWriter, todo: Sequence[CaseInput], done: int, workers: Workers) -> None:
        ensemble = self._ensemble
        where = f"{ensemble.device} in {ensemble.precision}" if isinstance(workers, int) else "the cluster's workers"
        logger.info("%d member(s) on %s:", len(ensemble.members), where)
        for fold, count in Counter(member.fold_folder for member in ensemble.members).items():
            names = list(dict.fromkeys(m.checkpoint.path.name for m in ensemble.members if m.fold_folder == fold))
            span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
            logger.info("  %s/%s: %d (%s)", fold.parent.name, fold.name, count, span)
        logger.info("%d case(s) to predict, %d done before.", len(todo), done)
        warn_if_alone(min((len(case.inputs.members) for case in todo), default=0))
        if ensemble.fast:
            self._check_shortcut(writer, todo, workers)

    def read(self, case: CaseInput) -> PreparedCase:
        return self._ensemble.prepare(*self._files(case.name), check=True)

    def compute(self, case: CaseInput, loaded: PreparedCase, scratch: Path, progress: Progress) -> CaseOutput:
        ensemble, numbers = self._ensemble, case.inputs.members
        checks = [check for record in self._shortcut if record["members"] == numbers for check in record["checks"]]
        members = [ensemble.members[number] for number in numbers]
        prediction = ensemble.run(loaded, members, checks=checks, scratch=scratch, progress=progress)
        save = partial(_save_as_stock, case.name, loaded.scan, prediction) if self._save_probabilities else None
        return CaseOutput(
            prediction,
            scan=loaded.scan_record,
            device=str(ensemble.device),
            precision=ensemble.precision,
            write_more=save,
        )

    def _check_shortcut(self, writer: ResultWriter, todo: Sequence[CaseInput], workers: Workers) -> None:
        """Check --fast once for each set of members, unless an earlier start or another part of this run has."""
        earlier = writer.earlier_run
        if earlier and earlier.id == writer.run.id and not writer.overwrite:
            self._shortcut = list(earlier.shortcut)
        checked = [record["members"] for record in self._shortcut]
        member_sets = [list(members) for members in dict.fromkeys(tuple(case.inputs.members) for case in todo)]
        if due := [members for members in member_sets if members not in checked]:
            logger.info("Checking --fast against the full computation, on a few tiles.")
            self._shortcut += map(self._check, due) if isinstance(workers, int) else run_all(self._check, due, workers)
        writer.note(shortcut=self._shortcut)
        if todo:
            _announce_shortcut(self._shortcut)

    def _check(self, numbers: list[int]) -> dict[str, Any]:
        """Use the folder's first cases, whichever are left to do, so that parts and reruns decide alike.

        A case that cannot be read is passed over here, and fails later.
        """
        inspected = (run_cases(self.inspect, [name], {}, 0).get(name) for name in self._images)
        suitable = (case for case in inspected if case and case.inputs.members == numbers)
        cases = {case.name: case for case in itertools.islice(suitable, _CHECKED_CASES)}
        prepared = run_cases(lambda name: self.read(cases[name]), cases, {}, 0)
        members = [self._ensemble.members[number] for number in numbers]
        checks = self._ensemble.check_shortcut(list(prepared.values()), members) if prepared else []
        return {"members": numbers, "cases": list(prepared), "checks": checks}


def _save_as_stock(case: str, scan: Scan, prediction: Prediction, folder: Path) -> None:
    heads = (scan.frame.view(head) for head in prediction.heads())
    npz.write_heads(folder / f"{case}.npz", heads, (prediction.labels.heads, *scan.frame.shape))
    (folder / f"{case}.pkl").write_bytes(pickle.dumps(scan.properties))


def _announce_shortcut(records: Sequence[Mapping[str, Any]]) -> None:
    for record in records:
        if not record["checks"]:
            logger.warning("--fast has nothing to save here: it needs mirrors, and several snapshots of a fold.")
        for check in record["checks"]:
            groups, found = len(check["anchored"]) + len(check["in_full"]), check["as_used"] or check["one_mirror"]
            figures = f"too little of {', '.join(record['cases'])} is uncertain to check it"
            if found["dice"] is not None:
                figures = (
                    f"on {check['tiles']} tiles, Dice {found['dice']:.4f}, variance correlation "
                    f"{found['variance_correlation']:.4f} and ratio {found['variance_ratio']:.3f}"
                )
            mirrors = f", with {', '.join(map(str, check['mirrors']))} mirror(s) a member" * bool(check["mirrors"])
            logger.log(
                logging.WARNING if check["in_full"] else logging.INFO,
                "--fast holds for %d of %d group(s) of members%s (%s).%s",
                *(len(check["anchored"]), groups, mirrors, figures),
                " The others are computed in full." * bool(check["in_full"]),
            )
