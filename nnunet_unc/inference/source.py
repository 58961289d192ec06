"""Members that are the networks of an `Ensemble`, run on a folder of images."""

import copy
import logging
import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from nnunet_unc.errors import UserError, name_some
from nnunet_unc.inference.ensemble import Ensemble
from nnunet_unc.inference.out_of_fold import OutOfFold
from nnunet_unc.inference.preprocessing import PreparedCase
from nnunet_unc.io.files import digest, sha256
from nnunet_unc.io.nnunet import npz
from nnunet_unc.io.nnunet.readers import Scan
from nnunet_unc.io.output_folder import RUN_FILE
from nnunet_unc.pipeline.source import (
    MemberSource,
    PendingCase,
    warn_if_alone,
)
from nnunet_unc.results.identity import OtherScanError, image_checksums, require_predicted_images
from nnunet_unc.results.maps import CaseMaps
from nnunet_unc.results.records import CaseInputs, CaseRecord, MemberRecord, Provenance
from nnunet_unc.results.result import ResultFolder
from nnunet_unc.runtime.parallel import Progress
from nnunet_unc.uncertainty.prediction import Prediction

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFolder:
    """The images to predict, and how they relate to the model.

    Attributes:
        images: the folder of files named CASE_0000 and so on.
        previous_stage: the folder of a cascade's earlier masks.
        out_of_fold: whether each case gets only the members that never saw it.
        splits: the model's splits_final.json.
    """

    images: Path
    previous_stage: Path | None
    out_of_fold: bool
    splits: Path | None


class NetworkSource(MemberSource[PreparedCase]):
    """An ensemble on a folder of images. With `save_probabilities`, each case also gets nnU-Net's .npz and .pkl."""

    def __init__(self, ensemble: Ensemble, folder: ImageFolder, *, save_probabilities: bool) -> None:
        ensemble.check_previous_stage(given=folder.previous_stage is not None)
        self._ensemble = ensemble
        self._folder = folder
        self._save_probabilities = save_probabilities
        self._out_of_fold = OutOfFold(ensemble.members, folder.splits) if folder.out_of_fold else None
        self._members = self._out_of_fold.members if self._out_of_fold else ensemble.members
        dataset = ensemble.dataset
        self._images, strays = dataset.images(folder.images)
        if strays:
            names = name_some(path.name for path in strays)
            logger.warning("Left out, since their names have no channel number: %s.", names)
        self._earlier_masks = dataset.masks(folder.previous_stage) if folder.previous_stage else None
        self._earlier_stage: ResultFolder | None = None
        if folder.previous_stage and (folder.previous_stage / RUN_FILE).is_file():
            self._earlier_stage = ResultFolder.open(folder.previous_stage)
        models = dict.fromkeys(member.fold_folder.parent for member in ensemble.members)
        self.command = "predict"
        self.dataset = dataset
        self.cases = list(self._images)
        self.members = [MemberRecord(**member.describe()) for member in self._members]
        self.ensemble = ensemble.fingerprint
        self.settings = {
            **ensemble.settings,
            "out_of_fold": folder.out_of_fold,
            "save_probabilities": save_probabilities,
        }
        self.inputs = [path for path in (folder.images, folder.previous_stage, folder.splits, *models) if path]
        self.images = folder.images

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

    def inspect(self, name: str) -> PendingCase:
        image_format = self._ensemble.dataset.reader.format
        (images, earlier_mask) = self._files(name)
        files = [*images, earlier_mask] if earlier_mask else images
        grid = image_format.grid(images[0])
        if self._out_of_fold:
            members = self._out_of_fold.unseen_by(name)
            provenance = Provenance.OUT_OF_FOLD
        else:
            members = self._members
            provenance = Provenance.from_training(self._ensemble.was_trained_on(name, members, self._folder.splits))
        numbers = {member: number for number, member in enumerate(self._members)}
        companions = [other for path in files for other in image_format.companions(path)]
        context = [sha256(path) for path in companions]
        if orientation := self._ensemble.input_orientation(grid):
            context.append(orientation)
        inputs = CaseInputs(
            files=[sha256(path) for path in files],
            members=[numbers[member] for member in members],
            context=digest(context),
        )
        # An image that is one file has been hashed already.
        scans = image_checksums(images, image_format) if companions else inputs.files[: len(images)]
        if self._earlier_stage:
            _require_same_scan(self._earlier_stage, name, images)
        return PendingCase(name, grid, CaseRecord(inputs=inputs, images=scans, provenance=provenance))

    def announce(self, todo: Sequence[PendingCase], done: int, *, on_cluster: bool) -> None:
        ensemble = self._ensemble
        where = "the cluster's workers" if on_cluster else f"{ensemble.device} in {ensemble.precision}"
        logger.info("%d member(s) on %s:", len(self._members), where)
        for fold, count in Counter(member.fold_folder for member in self._members).items():
            names = list(dict.fromkeys(m.checkpoint.path.name for m in self._members if m.fold_folder == fold))
            span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
            logger.info("  %s/%s: %d (%s)", fold.parent.name, fold.name, count, span)
        logger.info("%d case(s) to predict, %d done before.", len(todo), done)
        warn_if_alone(min((len(case.record.inputs.members) for case in todo), default=0))

    def read(self, case: PendingCase) -> PreparedCase:
        return self._ensemble.prepare(*self._files(case.name), check=True)

    def compute(
        self, case: PendingCase, loaded: PreparedCase, scratch: Path, progress: Progress
    ) -> tuple[CaseMaps, CaseRecord]:
        ensemble = self._ensemble
        members = [self._members[number] for number in case.record.inputs.members]
        prediction = ensemble.run(loaded, members, scratch=scratch, progress=progress)
        save = partial(_save_as_stock, case.name, loaded.scan, prediction) if self._save_probabilities else None
        fields = {
            "scan": loaded.scan_record,
            "device": str(ensemble.device),
            "precision": ensemble.precision,
            "network": ensemble.network,
        }
        return replace(CaseMaps.of(prediction, case.grid), save_as_stock=save), case.record.model_copy(update=fields)


def _require_same_scan(earlier_stage: ResultFolder, case: str, images: Sequence[Path]) -> None:
    """Refuse a cascade's earlier mask if it was predicted from other images. Its maps need not be there any more."""
    path = earlier_stage.layout.record_path(case)
    if not path.is_file():
        return
    try:
        require_predicted_images(earlier_stage, case, CaseRecord.read(path, earlier_stage.run), dict(enumerate(images)))
    except OtherScanError:
        remedy = "Predict these images with the previous stage first."
        raise OtherScanError.between(images[0], earlier_stage.mask_path(case), remedy) from None


def _save_as_stock(case: str, scan: Scan, prediction: Prediction, folder: Path) -> None:
    heads = (scan.frame.view(head) for head in prediction.heads())
    npz.write_heads(folder / f"{case}.npz", heads, (prediction.labels.heads, *scan.frame.shape))
    (folder / f"{case}.pkl").write_bytes(pickle.dumps(scan.properties))
