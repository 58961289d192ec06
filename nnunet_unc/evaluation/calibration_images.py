"""The images that `calibrate` fits the shift alarm on: those of its cases and, if they are few, the training images."""

import logging
import random
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.image_checks.features import ImageFeatures
from nnunet_unc.image_checks.record import ScanRecord
from nnunet_unc.image_checks.shift_alarm import MIN_PATIENTS, ShiftAlarm, fit_shift_alarm, fit_with_training_images
from nnunet_unc.io.files import StrPath
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.folders import dataset_folder
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.records import CaseRecord
from nnunet_unc.results.result import Result
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
ENOUGH_PATIENTS = 100
"""Training images fill the calibration's patients up to this number."""


def find_images(result: Result, folder: StrPath | None, training_folder: Path | None) -> ResultImages:
    """Find the images of the calibration's cases. Those of validation folders are the training images."""
    images = ResultImages.find(result, folder)
    if images.folder or not result.run.settings.out_of_fold:
        return images
    if training_folder:
        return ResultImages.find(result, training_folder)
    with suppress(UserError, OSError):
        return replace(ResultImages.find(result, _images_tr(result.dataset)), named_by_user=False)
    return images


def _images_tr(dataset: Dataset) -> Path:
    return dataset_folder("nnUNet_raw", dataset.name or "") / "imagesTr"


def fit_alarm(
    images: ResultImages,
    records: Mapping[str, CaseRecord],
    patients: Mapping[str, str],
    training_folder: Path | None,
    runner: CaseRunner,
) -> ShiftAlarm | None:
    """Fit the shift alarm on the images that are known and usable, or say why there is none.

    Args:
        training_folder: that of the training images, or None to look for it in nnUNet_raw.
    """
    count = len(set(patients.values()))
    training = _training_features(images, training_folder, records, ENOUGH_PATIENTS - count, runner)
    alarm = None
    if training or count >= MIN_PATIENTS:
        features = runner.run_all(lambda case: _usable_features(images.scan_record(case, records[case])), records)
        names = [patients[case] for case in records]
        alarm = fit_with_training_images(features, names, training)
        if alarm:
            logger.info("The shift alarm has also learnt from %d training images.", len(training))
        elif len(training) >= MIN_PATIENTS and any(features):
            logger.warning("These images are unlike the training images, so the shift alarm learns only from these.")
        alarm = alarm or fit_shift_alarm(features, names)
    if alarm is None:
        logger.log(
            logging.WARNING if count >= MIN_PATIENTS else logging.INFO,
            "The shift alarm is left out: it needs usable images of %d patients, or that many training images beside "
            "some of these. Name the folders with --images and --training-images.",
            MIN_PATIENTS,
        )
    return alarm


def _training_features(
    images: ResultImages, folder: Path | None, calibration_cases: Collection[str], most: int, runner: CaseRunner
) -> list[ImageFeatures]:
    """Measure a seeded sample of the training images. Only a folder that the user named must be there and readable."""
    dataset = images.result.dataset
    if most <= 0:
        return []
    try:
        files = dataset.images(folder or _images_tr(dataset))[0]
        cases = [case for case in files if case not in calibration_cases]
        cases = random.Random(0).sample(cases, min(max(most, MIN_PATIENTS), len(cases)))
        scans = runner.run_all(lambda case: images.check_image(dataset.channel_files(case, files[case])), cases)
    except (UserError, OSError) as error:
        if folder:
            raise
        logger.debug("The training images are not used: %s", error)
        return []
    return [features for scan in scans if (features := _usable_features(scan))]


def _usable_features(scan: ScanRecord | None) -> ImageFeatures | None:
    return scan.features if scan and not scan.is_unusable else None
