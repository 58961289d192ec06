"""The checks of a scan against a model's plans."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from nnunet_unc.image_checks.cropped_scan import CroppedScan
from nnunet_unc.image_checks.plausibility import check_scan
from nnunet_unc.image_checks.training_images import TrainingImages
from nnunet_unc.io.images.grid import Grid, Reorientation, reverse_axes
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.nnunet.readers import Reader, Scan

SPACING = (4.0, 1.0, 1.0)
SHAPE = (12, 40, 48)
LIVER = {"min": -980, "percentile_00_5": -15, "median": 100, "percentile_99_5": 200, "max": 3000}


def read_training_images(folder, configuration):
    return TrainingImages.of(Dataset.read(folder), folder, configuration)


def scan_of(*channels, spacing=SPACING, physical=True):
    shape = channels[0].shape
    grid = Grid(shape, reverse_axes(np.diag([*spacing[::-1], 1])), physical, Path("case"))
    return Scan(np.array(channels, np.float32), {"spacing": spacing}, grid, Reorientation(shape))


def in_every_orientation(scan):
    """Yield the same anatomy in all 48 axis orders of a file, each read by a reader that reorients it once more."""
    rng = np.random.default_rng(0)
    for axes, flips in itertools.product(itertools.permutations(range(3)), itertools.product([False, True], repeat=3)):
        stored = Reorientation(scan.grid.shape, axes, flips)
        affine = scan.grid.affine[:, [*axes, 3]] * [*np.where(flips, -1, 1), 1]
        grid = replace(scan.grid, shape=stored.shape, affine=affine)
        frame = Reorientation(stored.shape, tuple(rng.permutation(3)), tuple(rng.random(3) < 0.5))
        channels = np.array([frame.view(stored.view(channel)) for channel in scan.channels])
        yield Scan(channels, {"spacing": grid.spacing[list(frame.axes)]}, grid, frame)


def tissue(seed=0, shape=SHAPE):
    """Make a smooth image with values from 0.1 to 1."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return 0.1 + 0.9 * (field - field.min()) / np.ptp(field)


def up_to(level):
    return {"min": 0, "percentile_00_5": level / 10, "median": level / 2, "percentile_99_5": level, "max": 2 * level}


@pytest.fixture
def model(tmp_path):
    """Writes a model's folder, and reads it. Each channel is a normalisation scheme with its foreground."""

    def write(*channels, dimensions=3, fingerprint=None, without=(), **changes):
        channels = channels or [("ZScoreNormalization", up_to(1))]
        names = {str(index): f"C{index}" for index in range(len(channels))}
        dataset = {"channel_names": names, "labels": {"background": 0, "a": 1}, "file_ending": ".nii.gz"}
        parent = {"normalization_schemes": [scheme for scheme, _ in channels], "patch_size": [8] * dimensions}
        plans = {
            "image_reader_writer": "SimpleITKIO",
            "original_median_spacing_after_transp": SPACING,
            "original_median_shape_after_transp": SHAPE,
            "transpose_forward": [0, 1, 2],
            "foreground_intensity_properties_per_channel": dict(enumerate(values for _, values in channels)),
            "configurations": {"parent": parent, "used": {"inherits_from": "parent"}},
        } | changes
        (tmp_path / "dataset.json").write_text(json.dumps(dataset))
        (tmp_path / "plans.json").write_text(json.dumps({key: plans[key] for key in plans if key not in without}))
        if fingerprint:
            (tmp_path / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
        return read_training_images(tmp_path, "used")

    return write


def codes(scan, training):
    return [problem.code for problem in check_scan(scan, training)]


@pytest.mark.parametrize("value", [0, -1024, 0.1])
def test_a_blank_image_is_unusable(model, value):
    (problem,) = check_scan(scan_of(np.full(SHAPE, value)), model())
    assert (problem.code, problem.verdict) == ("blank", "unusable")


def test_one_voxel_that_the_sample_misses_is_not_blank():
    image = np.ones((100, 100, 100))
    image[0, 0, 0] = 2
    assert codes(scan_of(image), TrainingImages()) == []


def test_a_constant_channel_is_unusable_unless_it_is_a_mask(model):
    scan, mr = scan_of(tissue(), np.zeros(SHAPE)), ("ZScoreNormalization", up_to(1))
    (problem,) = check_scan(scan, model(mr, ("ZScoreNormalization", up_to(2))))
    assert (problem.code, problem.verdict) == ("constant_channel", "unusable")
    assert "Channel 1 (C1)" in problem.message
    assert codes(scan, model(mr, ("NoNormalization", up_to(1)))) == []
    assert codes(scan, model(mr, ("ZScoreNormalization", up_to(0)))) == []


@pytest.mark.parametrize(
    ("image", "spacing", "expected"),
    [
        (tissue(), SPACING, []),
        (np.pad(tissue(), 30), SPACING, []),
        (tissue(shape=(30, 50, 60)), (1.5, 0.8, 0.8), []),
        (tissue(), (0.004, 0.001, 0.001), ["spacing", "field_of_view"]),
        (tissue(shape=(12, 13, 16)), (4, 3, 3), ["spacing"]),
        (tissue()[:, :20], SPACING, ["field_of_view"]),
        (tissue()[:6], SPACING, ["field_of_view"]),
        (np.pad(tissue()[:, :20], [(0, 0), (0, 20), (0, 0)]), SPACING, ["field_of_view"]),
    ],
)
def test_geometry_in_any_axis_order(model, image, spacing, expected):
    training = model()
    for scan in itertools.islice(in_every_orientation(scan_of(image, spacing=spacing)), 0, None, 5):
        assert codes(scan, training) == expected


def test_the_message_gives_both_sizes(model):
    (problem,) = check_scan(scan_of(tissue()[:, :20]), model())
    assert problem.verdict == "review"
    assert "48 x 20 x 48 mm, far from the training's, whose median is 48 x 40 x 48 mm" in problem.message


def test_the_cropped_scan_is_the_same_in_every_orientation():
    scan = scan_of(np.pad(tissue(shape=(3, 4, 5)), [(0, 1), (2, 0), (1, 3)]), spacing=(3, 2, 1))
    for other in in_every_orientation(scan):
        cropped = CroppedScan.of(other)
        np.testing.assert_array_equal(cropped.channels[0], np.flip(tissue(shape=(3, 4, 5)).astype(np.float32)))
        assert cropped.field_of_view.tolist() == [9, 8, 5]


def test_a_2d_model_takes_any_slices(model):
    scan = scan_of(tissue()[:1], spacing=(0.2, 1, 1))
    assert codes(scan, model(dimensions=2)) == []
    assert codes(scan, model(dimensions=3)) == ["spacing", "field_of_view"]
    assert codes(scan_of(tissue()[:1, :15]), model(dimensions=2)) == ["field_of_view"]


def test_pictures_may_have_any_size_unless_the_fingerprint_says_otherwise(model):
    geometry = {"original_median_spacing_after_transp": [999, 1, 1], "original_median_shape_after_transp": [1, 99, 99]}
    grey = tissue()[:1]
    scan = scan_of(grey, grey, grey, spacing=(999, 1, 1), physical=False)
    colours = [("RGBTo01Normalization", up_to(level)) for level in (1, 2, 3)]
    assert codes(scan, model(*colours, dimensions=2, **geometry)) == []
    fingerprint = {"spacings": [[999, 1, 1]] * 10, "shapes_after_crop": [[1, 99, 99]] * 10}
    (problem,) = check_scan(scan, model(*colours, dimensions=2, fingerprint=fingerprint, **geometry))
    assert problem.code == "field_of_view" and " mm" not in problem.message


def test_the_fingerprint_replaces_the_median_and_is_transposed(model):
    fingerprint = {"spacings": [[1, 4, 1]] * 10, "shapes_after_crop": [[40, 12, 48]] * 9 + [[15, 12, 48]]}
    training = model(dimensions=2, fingerprint=fingerprint, transpose_forward=[1, 0, 2])
    assert codes(scan_of(tissue()[:1, :15]), training) == []
    assert codes(scan_of(tissue()[:1, :24, :28], spacing=(4, 1.7, 1.7)), training) == ["spacing"]


NOT_HOUNSFIELD = {
    "without the intercept": lambda ct: (ct + 1024).clip(0),
    "windowed to 8 bits": lambda ct: ((ct + 160) / 400).clip(0, 1) * 255,
    "from 0 to 1": lambda ct: (ct - ct.min()) / np.ptp(ct),
    "z-scored": lambda ct: (ct - ct.mean()) / ct.std(),
    "stretched to 16 bits": lambda ct: (ct - ct.min()) / np.ptp(ct) * 65535 - 32768,
}


@pytest.mark.parametrize("change", NOT_HOUNSFIELD.values(), ids=NOT_HOUNSFIELD)
def test_ct_in_other_units_is_unusable(model, change):
    training, ct = model(("CTNormalization", LIVER)), tissue() * 2000 - 1200
    assert codes(scan_of(ct), training) == []
    (problem,) = check_scan(scan_of(change(ct)), training)
    assert (problem.code, problem.verdict) == ("not_hounsfield", "unusable")


def test_padding_and_other_uses_of_the_ct_scheme_pass(model):
    padded = tissue() * 2000 - 1200
    padded[:, :8] = -32768
    assert codes(scan_of(padded), model(("CTNormalization", LIVER))) == []
    assert codes(scan_of(tissue() * 10), model(("CTNormalization", up_to(30)))) == []  # PET


def test_copied_and_swapped_channels(model):
    training = model(("ZScoreNormalization", up_to(800)), ("ZScoreNormalization", up_to(300)))
    bright, dim = tissue(0) * 900, tissue(1) * 350
    assert codes(scan_of(bright, dim), training) == []
    assert codes(scan_of(dim, bright), training) == ["swapped_channels"]
    assert codes(scan_of(bright, bright / 3 + 7), training) == ["copied_channel"]
    assert codes(scan_of(bright, dim * 20), training) == []  # another scanner's scale
    equal_in_training = model(*[("ZScoreNormalization", up_to(800))] * 2)
    assert codes(scan_of(bright, bright), equal_in_training) == []


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("original_median_spacing_after_transp", ["not_hounsfield"]),
        ("original_median_shape_after_transp", ["not_hounsfield"]),
        ("transpose_forward", ["not_hounsfield", "field_of_view"]),
        ("foreground_intensity_properties_per_channel", ["field_of_view"]),
        ("configurations", ["field_of_view"]),
    ],
)
def test_a_missing_key_skips_only_its_check(model, key, expected):
    assert codes(scan_of(tissue()[:, :10]), model(("CTNormalization", LIVER), without=[key])) == expected


def test_a_damaged_fingerprint_is_named_and_stops_nothing(model, caplog):
    model(fingerprint={"spacings": [[1, 1, 1]] * 10, "shapes_after_crop": [[1, 1]]})
    assert "dataset_fingerprint.json" in caplog.text


def test_real_ct(real_data):
    scan = Reader("SimpleITKIO").read([real_data / "abdomen" / "example_ct_sm.nii.gz"])
    for name in ("liver_cascade", "flare23_cascade_oldformat", "kits23_regions_cascade_reorient"):
        training = replace(read_training_images(real_data / "plans" / name, "3d_cascade_fullres"), geometry=None)
        assert codes(scan, training) == []
        for change in NOT_HOUNSFIELD.values():
            assert codes(replace(scan, channels=change(scan.channels)), training) == ["not_hounsfield"]
