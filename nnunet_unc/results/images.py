"""The images that a result was predicted from."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.image_checks.training_images import TrainingImages
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.images.grid import Grid, alignment
from nnunet_unc.results.identity import require_predicted_images
from nnunet_unc.results.records import CaseRecord
from nnunet_unc.results.result import Result

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResultImages:
    """A result's images, as far as they are available. Every command finds a case's images through this.

    Attributes:
        folder: where they are, or None if that is unknown.
        files: each case's files by channel number.
        named_by_user: whether the user named the folder. Its images must then be there and fit.
    """

    result: Result
    folder: Path | None
    files: Mapping[str, Mapping[int, Path]]
    named_by_user: bool

    @classmethod
    def find(cls, result: Result, folder: StrPath | None) -> "ResultImages":
        """List the images in `folder` or, if that is None, in the folder that the result has on record."""
        if folder is not None:
            return cls(result, Path(folder).absolute(), result.dataset.images(Path(folder).absolute())[0], True)
        recorded = result.image_folder()
        try:
            return cls(result, recorded, result.dataset.images(recorded)[0] if recorded else {}, False)
        except (UserError, OSError):  # the folder has moved, or has been emptied
            return cls(result, None, {}, False)

    def of_case(self, case: str, record: CaseRecord) -> Mapping[int, Path]:
        """Return a case's files by channel number. There are none if the folder on record no longer holds them.

        Raises:
            UserError: if the user named the folder, and its files are missing or are not those that were predicted.
        """
        try:
            if case not in self.files:
                raise UserError(f"{self.folder} has no image {case}_0000{self.result.dataset.ending}. Add it.")
            files = self.files[case]
            alignment(self.result.dataset.reader.format.grid(files[min(files)]), self.result.grid(case))
            require_predicted_images(self.result, case, record, files)
        except UserError:
            if self.named_by_user:
                raise
            return {}
        return files

    def changed_since_prediction(self, case: str) -> Path | None:
        """Return an image of a case that was modified after its mask, if there is one.

        Without checksums, this is the only sign of a replaced image. The time of the last change of status would
        also count a new hard link or other permissions.
        """
        image_format = self.result.dataset.reader.format
        for image in self.files.get(case, {}).values():
            with suppress(UserError, OSError):
                predicted = self.result.mask_path(case).stat().st_mtime
                if any(path.stat().st_mtime > predicted for path in (image, *image_format.companions(image))):
                    return image
        return None

    def check_not_replaced(self, case: str, record: CaseRecord) -> None:
        """Refuse another scan under a case's name in a folder that the user named, and warn of one on record."""
        if not record.images and not self.named_by_user and (later := self.changed_since_prediction(case)):
            logger.warning(
                "%s has changed since %s was written, so it may be another scan. Name the right folder with --images.",
                later,
                self.result.mask_path(case),
            )
        try:
            require_predicted_images(self.result, case, record, self.files.get(case, {}))
        except UserError as error:
            if self.named_by_user:
                raise
            logger.warning("%s", error)

    def channel_files(self, case: str, record: CaseRecord) -> list[Path]:
        """Return the same files in order, and refuse them unless they are all of the model's channels."""
        files = self.of_case(case, record)
        return self.result.dataset.channel_files(case, files) if files else []

    @cached_property
    def _training(self) -> TrainingImages:
        """A stock folder does not say which configuration predicted it, so that is taken to be the usual one."""
        dataset = self.result.dataset
        planned = (dataset.plans or {}).get("configurations", {})
        model = self.result.run.members[0].fold_id.partition("/")[0] if self.result.run.knows_checkpoints else ""
        named = model.rpartition("__")[2]
        configuration = next((name for name in (named, "3d_fullres", *planned) if name in planned), "")
        return TrainingImages.of(dataset, self.result.folder, configuration)

    def scan_record(self, case: str, record: CaseRecord) -> ScanRecord | None:
        """Return what `predict` recorded about a case's image, or else check the image now if it is available."""
        if record.scan or not (files := self.channel_files(case, record)):
            return record.scan
        return self.check_image(files)

    def check_image(self, files: list[Path]) -> ScanRecord:
        """Read any image of the model's channels as `predict` did for this result, and check and measure it."""
        is_corrected = dict(self.result.run.settings).get("bias_corrected")
        scan = self.result.dataset.reader.read(files, None if is_corrected else self.result.dataset.bias)
        return ScanRecord.of(scan, self._training)

    def first_channel(self, case: str, record: CaseRecord, grid: Grid) -> np.ndarray | None:
        """Read a case's first channel (z, y, x) on `grid`, for display. Returns None if it is not available."""
        files = self.of_case(case, record)
        return self.result.dataset.reader.format.read_grey(files[min(files)], grid) if files else None
