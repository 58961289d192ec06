"""The shift alarm: whether a scan, or a whole cohort, is unlike the images of the calibration.

The calibration's images give the mean and the correlations of each aspect of the image features, and a scan's score is
its largest Mahalanobis distance over the aspects. Cross-validation over the patients says how high the scores of
ordinary scans run. A scan's cross-conformal p-value is

    (1 + sum over patients of the share of their scans that score at least as high) / (patients + 1).

For a new patient who is exchangeable with those of the calibration, about 5% of the scans have p <= 0.05, or fewer.
That is an average over calibration sets too. Calibrations up to format 3 fitted on one half of their patients, and
scored the other.

Training images may stand in for further patients. They can differ from the calibration's in ways too slight to detect.
So the p-value is then at least the share of the calibration's own scans that score as high.

Only means, standard deviations, correlations and counts are kept: no row of a scan or of a patient.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nnunet_unc.image_checks.features import ASPECTS, ImageFeatures
from nnunet_unc.io.json_model import Part

FALSE_ALARM_RATE = 0.05
"""The rate of false alarms for a scan, and also for a cohort."""
MIN_PATIENTS = 30
"""With fewer, the false alarm rate differs too much from one calibration to the next."""
_FOLDS = 30

_MAX_ROBUST_Z = 10
"""Features are clipped at this many robust standard deviations, so that one broken scan does not blunt the alarm."""
_NORMAL_INTERDECILE_RANGE = 2.563
_STEPS_PER_UNIT = 20
_MAX_SCORE = 20
_COHORT_Z = 0.5
_COHORT_SCORES = (1, 3)


class AspectModel(Part):
    """The distribution of the features of one aspect of one channel.

    Attributes:
        title: What the features describe, such as "contrast (channel 1)".
        features: Their names.
        mean: The mean of each.
        scale: The standard deviation of each.
        correlation: Their correlation matrix, shrunk towards the identity.
    """

    title: str
    features: Annotated[tuple[str, ...], Field(min_length=1)]
    mean: tuple[float, ...]
    scale: tuple[PositiveFloat, ...]
    correlation: tuple[tuple[float, ...], ...]

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        sizes = {len(self.mean), len(self.scale), len(self.correlation), *map(len, self.correlation)}
        if sizes != {len(self.features)} or np.linalg.eigvalsh(self.correlation).min() <= 0:
            raise ValueError("each feature needs a mean, a scale and a row of a positive definite correlation matrix")
        return self

    @classmethod
    def fit(cls, title: str, names: Sequence[str], images: Sequence[ImageFeatures], min_scale: float) -> "AspectModel":
        """Estimate the distribution of the features `names`, taking none to vary by less than `min_scale`."""
        values = _table(images, names)
        # Not the median absolute deviation, which is 0 if half of the images lie at a feature's floor.
        low, median, high = np.quantile(values, [0.1, 0.5, 0.9], axis=0)
        reach = _MAX_ROBUST_Z * np.maximum((high - low) / _NORMAL_INTERDECILE_RANGE, min_scale)
        values = values.clip(median - reach, median + reach)
        mean = values.mean(axis=0)
        scale = np.maximum(values.std(axis=0), min_scale)
        z_scores = (values - mean) / scale
        shrinkage = 0.01 + len(names) / (len(images) + len(names)) / 2
        correlation = (1 - shrinkage) * z_scores.T @ z_scores / len(images)
        np.fill_diagonal(correlation, 1)
        return cls(
            title=title,
            features=tuple(names),
            mean=mean.round(3).tolist(),
            scale=scale.round(3).tolist(),
            correlation=correlation.round(3).tolist(),
        )

    def z_scores(self, images: Sequence[ImageFeatures]) -> np.ndarray:
        """Standardise the features, and return them with the shape (images, features)."""
        return (_table(images, self.features) - self.mean) / self.scale

    def distances(self, images: Sequence[ImageFeatures]) -> np.ndarray:
        """Return each image's Mahalanobis distance less the usual one, so that aspects of any size compare."""
        z_scores = self.z_scores(images)
        squares = np.sum(z_scores * np.linalg.solve(self.correlation, z_scores.T).T, axis=1)
        return np.sqrt(squares) - math.sqrt(len(self.features))


@dataclass(frozen=True)
class ShiftResult:
    """How a scan or a cohort compares with the calibration.

    Attributes:
        p_value: The chance of one at least as unusual, if it were like the calibration. It errs on the high side.
        aspects: Each aspect that raises the alarm by itself, in words that follow "unusual in its", such as "contrast".
            They say what looks different, which need not be the cause: noise changes the histogram too.
        false_alarm_rate: The share of ordinary scans or cohorts that raise the alarm.
    """

    p_value: float
    aspects: tuple[str, ...]
    false_alarm_rate: float

    @classmethod
    def of(cls, titles: Sequence[str], p_values: Sequence[float], false_alarm_rate: float) -> "ShiftResult":
        """Join p-values that already allow for their number. Each has the title of its aspect."""
        unusual = [title for title, p_value in zip(titles, p_values, strict=True) if p_value <= FALSE_ALARM_RATE]
        return cls(min(float(min(p_values)), 1.0), tuple(dict.fromkeys(unusual)), false_alarm_rate)

    @property
    def alarm(self) -> bool:
        """Whether it is unlike the calibration, at the `FALSE_ALARM_RATE`."""
        return self.p_value <= FALSE_ALARM_RATE


class ShiftAlarm(Part):
    """A fitted shift alarm, as the calibration file holds it. `fit_shift_alarm` makes one.

    Attributes:
        feature_version: The version of the image features that it was fitted on.
        aspects: The distribution of the features.
        held_out_patients: The number of patients whom the counts below describe. Each was scored by a fit to others.
        score_histogram: For each step of the score, the number of held-out patients there. A patient is shared evenly
            among their scans.
        own_score_histogram: The same without the training images, if the alarm has learnt from any.
        trait_counts: For each trait that the test of a cohort compares, the number of held-out patients who have it.
    """

    feature_version: int
    aspects: Annotated[tuple[AspectModel, ...], Field(min_length=1)]
    held_out_patients: PositiveInt
    score_histogram: dict[int, PositiveFloat]
    own_score_histogram: Annotated[dict[int, PositiveFloat], Field(min_length=1)] | None = None
    trait_counts: tuple[NonNegativeInt, ...]

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        traits = 2 * sum(len(aspect.features) for aspect in self.aspects) + len(_COHORT_SCORES)
        if len(self.trait_counts) != traits or max(self.trait_counts) > self.held_out_patients:
            raise ValueError(f"there must be {traits} trait counts, and none above the number of held-out patients")
        if sum(self.score_histogram.values()) < self.held_out_patients - 1e-6:
            raise ValueError("the histogram must hold all held-out patients")
        return self

    def can_judge(self, image: ImageFeatures | None) -> bool:
        """Tell whether a case has features, and whether they are the ones that the alarm was fitted on."""
        names = {name for aspect in self.aspects for name in aspect.features}
        return image is not None and image.version == self.feature_version and image.values.keys() == names

    def judge_scan(self, image: ImageFeatures | None) -> ShiftResult | None:
        """Compare a scan with the calibration. Return None if that cannot be told from its features."""
        if image is None or not self.can_judge(image):
            return None
        distances = aspect_distances(self.aspects, [image])[0]
        p_values = [self._p_value(distance) for distance in distances]
        ranks = self.held_out_patients + 1
        false_alarm_rate = math.floor(FALSE_ALARM_RATE * ranks) / ranks
        return ShiftResult.of([aspect.title for aspect in self.aspects], p_values, false_alarm_rate)

    def judge_cohort(self, images: Sequence[ImageFeatures | None], patients: Sequence[str]) -> ShiftResult | None:
        """Test whether a cohort as a whole differs from the calibration's.

        One scan of each patient is drawn. For each trait, such as a feature well above its mean or a high score,
        Fisher's exact test asks whether it is more common than among the held-out patients, and Bonferroni's correction
        joins the tests. Both cohorts count as samples, so the false rate holds however large the new one is.

        Args:
            images: The features of each case, or None for a case that has none.
            patients: The patient of each case.

        Returns:
            The result, or None if no case can be judged.
        """
        scans = _by_patient(
            [
                (patient, image)
                for patient, image in zip(patients, images, strict=True)
                if image and self.can_judge(image)
            ]
        )
        if not scans:
            return None
        from scipy import stats  # which is slow to import, and every command reads calibrations

        drawn = _draw_one_each(scans)
        counts = _count_traits(self.aspects, drawn)
        total = len(drawn) + self.held_out_patients
        p_values = stats.hypergeom.sf(counts - 1, total, counts + self.trait_counts, len(drawn))
        titles = [aspect.title for aspect in self.aspects for _ in range(2 * len(aspect.features))]
        farthest = self.aspects[aspect_distances(self.aspects, drawn).mean(axis=0).argmax()]
        titles += [farthest.title] * len(_COHORT_SCORES)
        return ShiftResult.of(titles, p_values * len(p_values), FALSE_ALARM_RATE)

    def _p_value(self, score: float) -> float:
        """Return the conformal p-value of a score."""
        p_value = (1 + _count_from(self.score_histogram, score)) / (self.held_out_patients + 1)
        if own := self.own_score_histogram:
            return max(p_value, _count_from(own, score) / math.fsum(own.values()))
        return p_value


def fit_shift_alarm(
    images: Sequence[ImageFeatures | None], patients: Sequence[str], training: Sequence[ImageFeatures] = ()
) -> ShiftAlarm | None:
    """Fit the alarm on the cases of a calibration. Their order does not matter.

    Args:
        images: The features of each case, or None for a case that has none. If they are not all of one version and one
            set of names, only the commonest kind is used.
        patients: The patient of each case.
        training: The features of training images, each of which counts as one more patient.

    Returns:
        The alarm, or None if fewer than `MIN_PATIENTS` patients have features.
    """
    cases = [(patient, image) for patient, image in zip(patients, images, strict=True) if image is not None]
    kinds = Counter(sorted(_kind(image) for _, image in cases))
    commonest = max(kinds, key=kinds.__getitem__, default=None)
    own = _by_patient([(patient, image) for patient, image in cases if _kind(image) == commonest])
    scans = own + [[image] for image in training if _kind(image) == commonest]
    if len(scans) < MIN_PATIENTS:
        return None
    drawn = _draw_one_each(scans)
    trait_counts = []
    scores = [np.zeros(0)] * len(scans)
    for fold in range(_FOLDS):
        others = [image for index, images in enumerate(scans) if index % _FOLDS != fold for image in images]
        aspects = fit_aspects(others)
        trait_counts.append(_count_traits(aspects, drawn[fold::_FOLDS]))
        scores[fold::_FOLDS] = [aspect_distances(aspects, images).max(axis=1) for images in scans[fold::_FOLDS]]
    return ShiftAlarm(
        feature_version=scans[0][0].version,
        aspects=fit_aspects([image for images in scans for image in images]),
        held_out_patients=len(scans),
        score_histogram=_histogram(scores),
        own_score_histogram=_histogram(scores[: len(own)]) if len(own) < len(scans) else None,
        trait_counts=np.sum(trait_counts, axis=0).tolist(),
    )


def fit_with_training_images(
    images: Sequence[ImageFeatures | None], patients: Sequence[str], training: Sequence[ImageFeatures]
) -> ShiftAlarm | None:
    """Fit the alarm on the cases of a calibration together with training images, if those are like them.

    Returns:
        The alarm, or None if the training images are too few, or the test of a cohort tells the calibration from them.
    """
    of_training = fit_shift_alarm(training, [str(number) for number in range(len(training))])
    shift = of_training and of_training.judge_cohort(images, patients)
    return fit_shift_alarm(images, patients, training) if shift and not shift.alarm else None


def fit_aspects(images: Sequence[ImageFeatures]) -> tuple[AspectModel, ...]:
    """Fit a model to each aspect of the geometry and of each channel. The images must have the same features."""
    names = images[0].values.keys()
    channels = sorted({name.partition(":")[2] for name in names} - {""}, key=int)
    models = []
    for channel in ["", *channels]:
        for aspect in ASPECTS:
            features = [f"{name}:{channel}" if channel else name for name in aspect.features]
            if names >= set(features):
                title = f"{aspect.title} (channel {channel})" if channel and len(channels) > 1 else aspect.title
                models.append(AspectModel.fit(title, features, images, aspect.min_scale))
    return tuple(models)


def aspect_distances(aspects: Sequence[AspectModel], images: Sequence[ImageFeatures]) -> np.ndarray:
    """Return the distances, of shape (images, aspects). The largest of an image is its score."""
    return np.column_stack([aspect.distances(images) for aspect in aspects])


def _step(score: float) -> int:
    """Round a score to its step in the histogram. Scores that tie count against an alarm, so this loses no validity."""
    return math.floor(min(score, _MAX_SCORE) * _STEPS_PER_UNIT)


def _histogram(scores: Sequence[np.ndarray]) -> dict[int, float]:
    """Count patients by step, from the scores (scans,) of each. Rounding up keeps the p-values on the high side."""
    counts: defaultdict[int, float] = defaultdict(float)
    for patient_scores in scores:
        for score in patient_scores:
            counts[_step(score)] += 1 / len(patient_scores)
    return {step: math.ceil(round(100 * counts[step], 6)) / 100 for step in sorted(counts)}


def _count_from(histogram: Mapping[int, float], score: float) -> float:
    """Count the patients whose scores are at least as high as this one."""
    return math.fsum(count for step, count in histogram.items() if step >= _step(score))


def _count_traits(aspects: Sequence[AspectModel], images: Sequence[ImageFeatures]) -> np.ndarray:
    """Count the images with each trait: aspect by aspect its features high and then low, and last the score high."""
    traits = []
    for aspect in aspects:
        z_scores = aspect.z_scores(images)
        traits += [z_scores > _COHORT_Z, z_scores < -_COHORT_Z]
    traits.append(aspect_distances(aspects, images).max(axis=1, keepdims=True) > _COHORT_SCORES)
    return np.count_nonzero(np.hstack(traits), axis=0)


def _by_patient(cases: Sequence[tuple[str, ImageFeatures]]) -> list[list[ImageFeatures]]:
    """List the scans of each patient, in an order that does not depend on that of the cases."""
    scans = defaultdict(list)
    for patient, image in sorted(cases, key=lambda case: (case[0], sorted(case[1].values.items()))):
        scans[patient].append(image)
    return list(scans.values())


def _draw_one_each(scans: Sequence[Sequence[ImageFeatures]]) -> list[ImageFeatures]:
    """Draw one scan of each patient, the same ones each time."""
    rng = np.random.default_rng(0)
    return [patient_scans[int(rng.integers(len(patient_scans)))] for patient_scans in scans]


def _kind(image: ImageFeatures) -> tuple[int, tuple[str, ...]]:
    """Return what two images must share to be compared: the version and the names of their features."""
    return image.version, tuple(sorted(image.values))


def _table(images: Sequence[ImageFeatures], names: Sequence[str]) -> np.ndarray:
    """Gather features in an array of shape (images, names)."""
    return np.array([[image.values[name] for name in names] for image in images])
