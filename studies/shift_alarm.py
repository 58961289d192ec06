"""How often does the shift alarm cry wolf, and what does it catch? Also runs the checks that need no calibration.

It reads images only, and predicts nothing. The trivial detector is the same alarm with two features, the mean and the
standard deviation of the raw intensities.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import fft, ndimage, stats

from nnunet_unc.evaluation.calibration_images import ENOUGH_PATIENTS
from nnunet_unc.image_checks.features import ImageFeatures, measure_image
from nnunet_unc.image_checks.plausibility import check_scan
from nnunet_unc.image_checks.shift_alarm import (
    ShiftAlarm,
    aspect_distances,
    fit_aspects,
    fit_shift_alarm,
    fit_with_training_images,
)
from nnunet_unc.image_checks.training_images import TrainingImages
from nnunet_unc.io.images.grid import Reorientation
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.readers import Reader, Scan

Corruption = Callable[[np.ndarray, np.random.Generator], np.ndarray]
READER = Reader("SimpleITKIO")


def read_training_images(folder: Path, configuration: str) -> TrainingImages:
    return TrainingImages.of(Dataset.read(folder), folder, configuration)


def remap(image, rng, levels):
    """Give evenly spaced intensities between the 1st and the 99th percentile new `levels` from 0 to 1."""
    low, high = np.percentile(image, [1, 99])
    return np.interp(image, np.linspace(low, high, len(levels)), low + (high - low) * np.array(levels))


def gamma(image, rng, power):
    return image.min() + np.ptp(image) * ((image - image.min()) / np.ptp(image)) ** power


def noise(image, rng, share):
    return image + rng.normal(0, share * image.std(), image.shape)


def blur(image, rng, sigma):
    return ndimage.gaussian_filter(image, sigma)


def bias_field(image, rng):
    return image * np.exp(np.linspace(-0.3, 0.3, image.shape[2]))


def motion(image, rng, interleaved, voxels=5, degrees=10):
    """Put k-space together from several poses: 4 that take its lines in turn, or 8 that each take a block of them."""
    axis = rng.integers(1, 3)
    lines = fft.ifftshift(np.arange(image.shape[axis]))
    poses = lines % 4 if interleaved else lines * 8 // len(lines)
    centre = (np.array(image.shape[1:]) - 1) / 2
    spectrum = np.zeros(image.shape, complex)
    for pose in np.unique(poses):
        angle = np.deg2rad(rng.uniform(-degrees, degrees))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        offset = centre - rotation @ centre + rng.uniform(-voxels, voxels, 2)
        # Cubic, since linear interpolation would add a blur that gives the motion away.
        moved = np.stack([ndimage.affine_transform(plane, rotation, offset, mode="nearest") for plane in image])
        np.moveaxis(spectrum, axis, 0)[poses == pose] = np.moveaxis(fft.fft(moved, axis=axis), axis, 0)[poses == pose]
    return np.abs(fft.ifft(spectrum, axis=axis))


def half(image, rng, axes=(1, 2)):
    """Return a view of one half, along one of the axes. A single slice stays whole."""
    axis = rng.choice(axes)
    return np.array_split(image, 2, axis)[rng.integers(2)] if image.shape[axis] > 1 else image


def fill_half(image, rng, with_zeros):
    filled = image.copy()
    half(filled, rng)[:] = 0 if with_zeros else image.min() + 1
    return filled


# The features were chosen with these, on the training images of the nodules and of the hippocampus.
DEVELOPED: dict[str, Corruption] = {
    "contrast inverted": lambda image, rng: image.max() + image.min() - image,
    "contrast reordered (0.6, 1, 0.1, 0.4)": partial(remap, levels=[0.6, 1, 0.1, 0.4]),
    "noise, 0.5 of the image's SD": partial(noise, share=0.5),
    "blur in plane, sigma 2 voxels": partial(blur, sigma=(0, 2, 2)),
    "motion, 4 interleaved poses": partial(motion, interleaved=True),
    "motion, 8 poses in a row": partial(motion, interleaved=False),
    "half in plane, cropped": half,
    "half in plane, zeros": partial(fill_half, with_zeros=True),
    "half in plane, a dark value": partial(fill_half, with_zeros=False),
}
# These had no part in that choice.
UNSEEN: dict[str, Corruption] = {
    "contrast folded (0, 1, 0.3)": partial(remap, levels=[0, 1, 0.3]),
    "histogram equalised": lambda image, rng: stats.rankdata(image).reshape(image.shape),
    "gamma 0.4": partial(gamma, power=0.4),
    "gamma 2.5": partial(gamma, power=2.5),
    "noise, 1 SD": partial(noise, share=1),
    "noise, 0.15 SD": partial(noise, share=0.15),
    "blur in plane, sigma 1 voxel": partial(blur, sigma=(0, 1, 1)),
    "blur across slices, sigma 2 voxels": partial(blur, sigma=(2, 0, 0)),
    "motion, interleaved, 2 voxels and 3 degrees": partial(motion, interleaved=True, voxels=2, degrees=3),
    "bias field of 30%": bias_field,
    "half of the slices": partial(half, axes=(0,)),
}


def corrupt(scan: Scan, corruption: Corruption, rng: np.random.Generator) -> Scan:
    voxels = corruption(scan.channels[0], rng).astype(np.float32)
    return Scan(voxels[None], scan.properties, replace(scan.grid, shape=voxels.shape), Reorientation(voxels.shape))


def trivial_features(scan: Scan) -> ImageFeatures:
    """Give the mean and the standard deviation the names of the two features that form one aspect."""
    values = {"level:0": float(np.arcsinh(scan.channels.mean())), "spread:0": float(np.log(scan.channels.std()))}
    return ImageFeatures(version=0, values=values)


@dataclass
class Cohort:
    scans: list[Scan]
    patients: list[str]

    @classmethod
    def read(cls, folder: Path, channel: int = 0) -> "Cohort":
        """Read one channel. Without a cases.csv beside the folder, each case is its own patient."""
        paths = sorted(folder.glob(f"*_{channel:04}.nii.gz"))
        patients = [path.name.rpartition("_")[0] for path in paths]
        if (folder.parent / "cases.csv").exists():
            patients = pd.read_csv(folder.parent / "cases.csv", index_col="case").patient[patients].tolist()
        return cls([READER.read([path]) for path in paths], patients)


def alarm_rate(alarm: ShiftAlarm, images: list[ImageFeatures], patients: list[str]) -> float:
    """Return the share of a patient's scans that raise the alarm, averaged over patients."""
    return pd.Series([alarm.judge_scan(image).alarm for image in images]).groupby(np.array(patients)).mean().mean()


def catch_rates(calibration: Cohort, test: Cohort, training: TrainingImages) -> pd.DataFrame:
    detectors = {"alarm": partial(measure_image, training=training), "mean and SD": trivial_features}
    alarms = {
        name: fit_shift_alarm([measure(scan) for scan in calibration.scans], calibration.patients)
        for name, measure in detectors.items()
    }
    rows = {}
    for title, corruption in ({"unchanged": lambda image, rng: image} | DEVELOPED | UNSEEN).items():
        rng = np.random.default_rng(1)
        scans = [corrupt(scan, corruption, rng) for scan in test.scans]
        images = {name: [measure(scan) for scan in scans] for name, measure in detectors.items()}
        rows[title] = {name: alarm_rate(alarms[name], images[name], test.patients) for name in detectors} | {
            "input checks": np.mean([bool(check_scan(scan, training)) for scan in scans]),
            "cohort p": alarms["alarm"].judge_cohort(images["alarm"], test.patients).p_value,
        }
    return pd.DataFrame(rows).T


def false_rates(
    cohort: Cohort, trained_on: Cohort, training: TrainingImages, sizes: list[int], splits: int
) -> pd.DataFrame:
    """Draw calibrations of several sizes from a cohort's patients, and judge the others."""
    training_images = [measure_image(scan, training) for scan in trained_on.scans]
    images = pd.Series([measure_image(scan, training) for scan in cohort.scans], cohort.patients)
    rng, rows = np.random.default_rng(0), []
    for size in sizes:
        for _ in range(splits):
            is_fitted = images.index.isin(rng.choice(images.index.unique(), size, replace=False))
            fitted, new = images[is_fitted], images[~is_fitted]
            alarms = {"no": fit_shift_alarm(fitted.tolist(), fitted.index.tolist())}
            if size < ENOUGH_PATIENTS:
                sample = rng.permutation(training_images)[: ENOUGH_PATIENTS - size].tolist()
                alarms["yes"] = fit_with_training_images(fitted.tolist(), fitted.index.tolist(), sample) or alarms["no"]
            for name, alarm in alarms.items():
                if alarm:
                    scans = alarm_rate(alarm, new.tolist(), new.index.tolist())
                    whole = alarm.judge_cohort(new.tolist(), new.index.tolist()).alarm
                    rows.append((size, name, scans, scans > 0.1, whole))
    table = pd.DataFrame(rows, columns=["patients", "training images", "scans", "above 10%", "cohorts"])
    summaries = {"scans": ["count", "mean", "max"], "above 10%": "mean", "cohorts": "mean"}
    return table.groupby(["patients", "training images"]).agg(summaries)


def real_shifts(raw: Path, training: TrainingImages) -> pd.DataFrame:
    """Rank Dataset502's scans among Dataset501's, which are too few for an alarm.

    Each of Dataset501's scans is scored by a fit to the others. No rank can give a p-value below 1/13.
    """
    known = [Cohort.read(raw / "Dataset501_MSFlair" / folder) for folder in ("imagesTr", "imagesTs")]
    scans = [
        scan
        for cohort in known
        for scan, patient in zip(cohort.scans, cohort.patients, strict=True)
        if patient != "ms12"  # the same person as ms15
    ]
    images = [measure_image(scan, training) for scan in scans]
    left_out = np.vstack(
        [aspect_distances(fit_aspects(images[:i] + images[i + 1 :]), [image]) for i, image in enumerate(images)]
    )
    aspects = fit_aspects(images)
    rows = {"Dataset501, the highest": [*left_out.max(axis=0), np.nan, ""]}
    for channel, contrast in enumerate(["FLAIR", "T1"]):
        other = Cohort.read(raw / "Dataset502_MSMNI" / "imagesTr", channel)
        for scan, patient in zip(other.scans, other.patients, strict=True):
            distances = aspect_distances(aspects, [measure_image(scan, training)])[0]
            p_value = (1 + np.count_nonzero(left_out.max(axis=1) >= distances.max())) / (len(images) + 1)
            codes = ", ".join(problem.code for problem in check_scan(scan, training))
            rows[f"{patient} {contrast}"] = [*distances, p_value, codes]
    return pd.DataFrame.from_dict(rows, "index", columns=[*(aspect.title for aspect in aspects), "p", "input checks"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with raw/, results/ and plans/")
    parser.add_argument("--splits", type=int, default=100)
    arguments = parser.parse_args()
    raw, results = arguments.data / "raw", arguments.data / "results"

    def show(title: str, table: pd.DataFrame) -> None:
        print(f"\n{title}\n{table.round(3).to_string()}", flush=True)

    training = read_training_images(results / "Dataset503_LungNodules" / "nnUNetTrainer__smallPlans__2d", "2d")
    calibration, test = (Cohort.read(raw / "Dataset503_LungNodules" / name) for name in ("imagesCal", "imagesTs"))
    for function in (measure_image, check_scan):
        start = time.process_time()
        for scan in test.scans:
            function(scan, training)
        print(f"{function.__name__}: {(time.process_time() - start) / len(test.scans) * 1000:.1f} ms of CPU a nodule")
    show("Nodules: fitted on imagesCal, scored on imagesTs", catch_rates(calibration, test, training))
    both = Cohort(calibration.scans + test.scans, calibration.patients + test.patients)
    show(
        "Nodules: false alarms over random splits",
        false_rates(
            both, Cohort.read(raw / "Dataset503_LungNodules" / "imagesTr"), training, [10, 30, 169], arguments.splits
        ),
    )

    training = read_training_images(arguments.data / "plans" / "hippocampus", "3d_fullres")
    both = Cohort.read(raw / "Dataset004_Hippocampus" / "imagesTs")
    calibration, test = (Cohort(both.scans[part], both.patients[part]) for part in (slice(50), slice(50, None)))
    show("Hippocampus: fitted on the first half of imagesTs", catch_rates(calibration, test, training))
    show(
        "Hippocampus: false alarms over random splits",
        false_rates(
            both, Cohort.read(raw / "Dataset004_Hippocampus" / "imagesTr"), training, [10, 30], arguments.splits
        ),
    )

    training = read_training_images(results / "Dataset505_Glioma" / "nnUNetTrainer__smallPlans__2d", "2d")
    calibration, test = (Cohort.read(raw / "Dataset505_Glioma" / name) for name in ("imagesCal", "imagesTs"))
    both = Cohort(calibration.scans + test.scans, calibration.patients + test.patients)
    show(
        "Gliomas: false alarms over random splits",
        false_rates(both, Cohort.read(raw / "Dataset505_Glioma" / "imagesTr"), training, [10, 30], arguments.splits),
    )

    model = results / "Dataset501_MSFlair" / "nnUNetTrainer__smallPlans__3d_fullres"
    show("Distances from Dataset501", real_shifts(raw, read_training_images(model, "3d_fullres")))


if __name__ == "__main__":
    main()
