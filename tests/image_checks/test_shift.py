"""The image features and the shift alarm."""

import json

import numpy as np
import pytest
from pydantic import ValidationError
from scipy import ndimage, stats
from scipy.spatial.distance import mahalanobis
from test_input_checks import LIVER, in_every_orientation, scan_of

from nnunet_unc.image_checks.features import ASPECTS, VERSION, ImageFeatures, measure_image
from nnunet_unc.image_checks.shift_alarm import MIN_PATIENTS, AspectModel, ShiftAlarm, fit_shift_alarm
from nnunet_unc.image_checks.training_images import ForegroundIntensities, TrainingChannel, TrainingImages

MR = TrainingImages((TrainingChannel("T1", "ZScoreNormalization"),))
CT = TrainingImages((TrainingChannel("CT", "CTNormalization", ForegroundIntensities(**LIVER)),))


def phantom(rng, shape=(4, 48, 48)):
    """Make bright spots on a darker, slightly noisy ground."""
    spots = ndimage.gaussian_filter((rng.random(shape) < 0.02).astype(float), (0.5, 1.2, 1.2))
    return 20 + 1500 * spots + ndimage.gaussian_filter(rng.normal(0, 4, shape), (0, 0.6, 0.6))


def values(*channels, training=MR):
    return measure_image(scan_of(*channels), training).values


def test_features_do_not_depend_on_the_axis_order():
    scan = scan_of(phantom(np.random.default_rng(0), (4, 21, 26)))
    expected = measure_image(scan, MR)
    assert all(measure_image(other, MR) == expected for other in in_every_orientation(scan))


def test_features_ignore_what_the_preprocessing_removes():
    image = phantom(np.random.default_rng(0)).round()
    assert values(image * 1e-6) == pytest.approx(values(image), abs=2e-3)
    assert values(image * 37.3 + 500) == pytest.approx(values(image), abs=2e-3)
    assert values(np.pad(image, 5)) == values(image)
    assert values(np.where(image > 200, 3000, image), training=CT) == values(image, training=CT)


def test_ct_keeps_its_scale():
    image = phantom(np.random.default_rng(0)).clip(1, 100)
    plain, doubled, raised = (values(changed, training=CT) for changed in (image, image * 2, image + 50))
    assert doubled["spread:0"] - plain["spread:0"] == pytest.approx(np.log(2), abs=1e-3)
    assert raised["level:0"] > plain["level:0"] + 0.3


def test_features_have_their_known_values_on_white_noise():
    noise = values(np.random.default_rng(0).normal(10, 1, (6, 80, 90)))
    assert noise["size_x"] == pytest.approx(np.log(90), abs=1e-4)
    assert noise["percentile_75:0"] == pytest.approx(np.arcsinh(stats.norm.ppf(0.75)), abs=0.02)
    typical = stats.halfnorm.expect(np.sqrt) ** 2
    assert noise["detail_2:0"] == pytest.approx(np.log(np.sqrt(6) * typical), abs=0.02)
    assert noise["structure_1:0"] == pytest.approx(np.log(0.01), abs=0.4)
    for name in ("slope", "slice_change", "peak_balance", "flat_share"):
        assert noise[f"{name}:0"] == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 40), (2, 3, 2), (1, 30, 30), (30, 1, 30), (3, 20, 20)])
def test_any_image_has_exactly_the_features_that_the_aspects_name(shape):
    one_voxel, ramp = np.zeros(shape), np.arange(np.prod(shape)).reshape(shape)
    one_voxel.flat[0] = 1
    for image in (np.zeros(shape), np.full(shape, 0.1), one_voxel, ramp, ramp * 1e30):
        names = {name.removesuffix(":0") for name in values(image, training=CT)}
        assert names == {name for aspect in ASPECTS for name in aspect.features}
        assert len(values(image)) == len(names) - 2


def test_a_huge_scan_is_only_sampled():
    plane = np.random.default_rng(0).random((1, 1, 1, 2000), np.float32)
    small = scan_of(np.ones((1, 1, 1)))
    huge = type(small)(np.broadcast_to(plane, (1, 4000, 4000, 2000)), small.properties, small.grid, small.frame)
    assert measure_image(huge, MR).values["size_y"] == pytest.approx(np.log(4000), abs=1e-4)  # a copy takes 128 GB


@pytest.fixture(scope="module")
def phantom_alarm():
    rng = np.random.default_rng(0)
    images = [measure_image(scan_of(phantom(rng), phantom(rng)), MR) for _ in range(44)]
    return fit_shift_alarm(images, [f"patient{index}" for index in range(44)])


@pytest.mark.parametrize(
    ("spoil", "aspect"),
    [
        (lambda image, rng: 500 - image, "contrast (channel 1)"),
        (lambda image, rng: image + rng.normal(0, image.std() / 2, image.shape), "noise"),
        (lambda image, rng: ndimage.gaussian_filter(image, (0, 2, 2)), "sharpness (channel 1)"),
        (lambda image, rng: image + 0.7 * np.roll(image, 12, axis=1), "motion"),
        (lambda image, rng: np.where(np.arange(48) < 24, image, 0), "blank"),
    ],
    ids=["contrast", "noise", "blur", "ghost", "half"],
)
def test_a_spoiled_channel_raises_the_alarm(phantom_alarm, spoil, aspect):
    rng = np.random.default_rng(1)
    result = phantom_alarm.judge_scan(measure_image(scan_of(phantom(rng), spoil(phantom(rng), rng)), MR))
    assert result.alarm and aspect in ", ".join(result.aspects)


def test_whole_scans_pass_and_half_scans_do_not(phantom_alarm):
    rng = np.random.default_rng(2)
    whole = [measure_image(scan_of(phantom(rng), phantom(rng)), MR) for _ in range(10)]
    assert sum(phantom_alarm.judge_scan(image).alarm for image in whole) <= 2
    half = phantom_alarm.judge_scan(measure_image(scan_of(phantom(rng)[:, :24], phantom(rng)[:, :24]), MR))
    assert half.alarm and half.aspects[0] == "spacing or field of view"


def test_other_features_cannot_be_judged(phantom_alarm):
    image = phantom(np.random.default_rng(0))
    newer = ImageFeatures(version=VERSION + 1, values=values(image, image))
    others = [None, newer, measure_image(scan_of(image), MR)]
    assert [phantom_alarm.judge_scan(other) for other in others] == [None] * 3
    assert phantom_alarm.judge_cohort(others, ["a", "b", "c"]) is None


def test_the_alarm_survives_json_and_refuses_damage(phantom_alarm):
    content = json.loads(phantom_alarm.model_dump_json())
    assert ShiftAlarm.model_validate(content) == phantom_alarm
    aspect = content["aspects"][0]
    for damage in (
        {"score_histogram": {}},
        {"trait_counts": content["trait_counts"][1:]},
        {"aspects": [aspect | {"mean": [0]}, *content["aspects"][1:]]},
        {"aspects": [aspect | {"correlation": [[0] * 6] * 6}, *content["aspects"][1:]]},
    ):
        with pytest.raises(ValidationError):
            ShiftAlarm.model_validate(content | damage)


def cohort(rng, patients, scans=(1,), shift=0.0, spread=0.05):
    """Draw skewed features. The scans of a patient are nearly equal, which a test by scans would not survive."""
    images, names = [], []
    for patient in range(patients):
        centre = rng.lognormal(0, 0.7, 2) + shift
        for level, width in centre + rng.normal(0, spread, (rng.choice(scans), 2)):
            images.append(ImageFeatures(version=VERSION, values={"level:0": level, "spread:0": width}))
            names.append(f"patient{patient}")
    return images, names


def test_the_distance_is_mahalanobis():
    images, _ = cohort(np.random.default_rng(0), 20)
    model = AspectModel.fit("level", ["level:0", "spread:0"], images, 0.01)
    precision = np.linalg.inv(np.outer(model.scale, model.scale) * model.correlation)
    expected = [mahalanobis(list(image.values.values()), model.mean, precision) for image in images]
    assert model.distances(images) + np.sqrt(2) == pytest.approx(expected)


def test_it_needs_enough_patients_and_not_scans():
    rng = np.random.default_rng(0)
    assert fit_shift_alarm([], []) is None
    assert fit_shift_alarm(*cohort(rng, MIN_PATIENTS - 1, scans=[5])) is None
    images, patients = cohort(rng, MIN_PATIENTS, scans=[3])
    assert fit_shift_alarm([None] * 3 + images[3:], patients) is None
    alarm = fit_shift_alarm(images, patients)
    assert alarm.judge_scan(cohort(rng, 1, shift=100)[0][0]).p_value == 1 / 31
    assert fit_shift_alarm(images[::-1], patients[::-1]) == alarm
    assert fit_shift_alarm([ImageFeatures(version=0, values={"a": 1}), *images], ["other", *patients]) == alarm


def test_the_file_holds_no_patient_and_does_not_grow_with_them():
    images, patients = cohort(np.random.default_rng(0), 3000)
    text = fit_shift_alarm(images, patients).model_dump_json()
    assert len(text) < 2000
    assert not any(patient in text for patient in patients)


def test_one_broken_calibration_scan_does_not_blunt_the_alarm():
    images, _ = cohort(np.random.default_rng(0), 50)
    broken = cohort(np.random.default_rng(0), 1, shift=1e6)[0]
    clean, spoiled = (AspectModel.fit("level", ["level:0"], cases, 0.01) for cases in (images, images + broken))
    assert spoiled.scale[0] < 2 * clean.scale[0]


def test_the_false_rate_of_scans_is_five_percent():
    rng, rates = np.random.default_rng(0), []
    for _ in range(60):
        alarm = fit_shift_alarm(*cohort(rng, 40, scans=[1, 1, 6]))
        results = [alarm.judge_scan(image) for image in cohort(rng, 60)[0]]
        rates += [result.alarm for result in results]
    assert results[0].false_alarm_rate == 2 / 41 and 0.03 < np.mean(rates) < 0.06


def test_training_images_that_differ_slightly_do_not_raise_the_false_rate():
    rng = np.random.default_rng(0)
    rates = []
    for _ in range(40):
        own, patients = cohort(rng, 25, spread=0.9)
        training = cohort(rng, 75)[0]
        new = cohort(rng, 60, spread=0.9)[0]
        with_own = fit_shift_alarm(own, patients, training)
        pooled = with_own.model_copy(update={"own_score_histogram": None})
        rates.append([np.mean([alarm.judge_scan(image).alarm for image in new]) for alarm in (with_own, pooled)])
    with_own_rate, pooled_rate = np.mean(rates, axis=0)
    assert with_own_rate < 0.07 < pooled_rate


def test_a_large_ordinary_cohort_passes_and_a_shifted_one_does_not():
    rng = np.random.default_rng(0)
    ordinary, shifted = cohort(rng, 600), cohort(rng, 40, shift=1.5)
    alarms = [fit_shift_alarm(*cohort(rng, 40, scans=[1, 4])) for _ in range(60)]
    assert sum(alarm.judge_cohort(*ordinary).alarm for alarm in alarms) <= 3
    assert sum(alarm.judge_cohort(*shifted).alarm for alarm in alarms) >= 54
    several = [fit_shift_alarm(*cohort(rng, 30, scans=[8], spread=1)) for _ in range(20)]
    assert sum(alarm.judge_cohort(*cohort(rng, 200, scans=[8], spread=1)).alarm for alarm in several) <= 2
    one_odd_patient = cohort(rng, 1, scans=[200], shift=5)
    assert not alarms[0].judge_cohort(*one_odd_patient).alarm
