"""Checks that a scan is the kind of image that a model was trained on. They need no calibration.

The limits are wide, since the plans say little about how the training images varied. Passing these checks does not make
a scan like the training's: another MR contrast, noise and motion are for the shift alarm of a calibration.
"""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from nnunet_unc.image_checks.cropped_scan import CroppedScan, spread_indices
from nnunet_unc.image_checks.training_images import (
    ForegroundIntensities,
    TrainingChannel,
    TrainingGeometry,
    TrainingImages,
)
from nnunet_unc.io.nnunet.readers import Scan

_SAMPLES_PER_AXIS = 48

# The factors by which a scan may lie beyond the smallest and the largest case of the fingerprint.
_SPACING_MARGIN = 1.5
_FIELD_OF_VIEW_MARGIN = 1.3
# The factors by which it may differ from the plans' median. Protocols differ most in the thickness of their slices and,
# for CT, in how much of the body they cover.
_SPACING_FACTOR = 2
_SLICE_SPACING_FACTOR = 6
_FIELD_OF_VIEW_FACTOR = 1.75
_CT_LENGTH_FACTOR = 4

_FAT_HU = -100
_MAX_CT_SPREAD_HU = 10_000
_MIN_SHARE_OF_WINDOW = 0.05
_MIN_COPY_CORRELATION = 0.999
_MIN_LEVEL_RATIO = 1.5
"""Two channels can be told apart by their level if one is at least this many times as bright as the other."""
_MAX_LEVEL_ERROR = 2
_MAX_LEVEL_SPREAD = 5
"""If the training's 99.5th percentile is more times its median than this, its images share no scale of intensities."""
_MAY_BE_EMPTY = ("NoNormalization", "RGBTo01Normalization")
"""The schemes of masks and of colours. Such a channel may be constant, or equal to another."""


class ImageProblem(BaseModel):
    """One way in which a scan is not what the model knows.

    Attributes:
        code: The kind of problem, for programs.
        verdict: "unusable" if the prediction means nothing, and "review" if someone should look at it.
        message: What was seen and what to do, in whole sentences that do not name the case.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    code: Literal[
        "blank", "constant_channel", "spacing", "field_of_view", "not_hounsfield", "copied_channel", "swapped_channels"
    ]
    verdict: Literal["unusable", "review"]
    message: str


@dataclass(frozen=True, eq=False)
class _Channel:
    """A channel of the scan: its number, a sample of its voxels, and what the model expects of it."""

    index: int
    sample: np.ndarray
    training: TrainingChannel

    def __str__(self) -> str:
        return f"{self.index} ({self.training.name})" if self.training.name else str(self.index)


def check_scan(scan: Scan, training: TrainingImages) -> list[ImageProblem]:
    """Compare a scan with what a model's files say about its training images.

    The result does not depend on the axis order in which the scan is stored. Large images are sampled, and a check is
    skipped if the plans lack what it needs.

    Args:
        scan: The case as the model's reader gives it, before any normalisation.
        training: What the model was trained on.

    Returns:
        The problems, which are none for an ordinary scan.
    """
    cropped = CroppedScan.of(scan)
    lattice = np.ix_(*(spread_indices(size, _SAMPLES_PER_AXIS) for size in cropped.channels.shape[1:]))
    constant = []
    varying = []
    for index, voxels in enumerate(cropped.channels):
        channel = _Channel(index, voxels[lattice].ravel().astype(float), training.channel(index))
        if np.ptp(channel.sample) == 0 and np.ptp(scan.channels[index]) == 0:
            constant.append(channel)
        else:
            varying.append(channel)
    if not varying:
        message = "The image is blank: all its voxels have one value. Export or convert it again."
        return [ImageProblem(code="blank", verdict="unusable", message=message)]

    problems = [_check_constant(channel) for channel in constant]
    problems += [_check_hounsfield(channel) for channel in varying]
    for first, second in itertools.combinations(varying, 2):
        problems.append(_check_copy(first, second) or _check_swap(first, second))
    return [problem for problem in problems if problem is not None] + _check_geometry(cropped, training)


def _check_constant(channel: _Channel) -> ImageProblem | None:
    """Report a constant channel, unless the model may well have been trained on such."""
    foreground = channel.training.foreground
    if channel.training.normalization in _MAY_BE_EMPTY or (foreground and foreground.min == foreground.max):
        return None
    message = f"Channel {channel} is blank: all its voxels have one value. Export or convert it again."
    return ImageProblem(code="constant_channel", verdict="unusable", message=message)


def _check_hounsfield(channel: _Channel) -> ImageProblem | None:
    """Report a CT channel whose intensities cannot be in the training's units."""
    foreground = channel.training.foreground
    if not channel.training.is_ct or foreground is None or _fits_ct_units(channel.sample, foreground):
        return None
    message = (
        f"Channel {channel} does not look like CT in Hounsfield units: its values run from {channel.sample.min():.5g} "
        f"to {channel.sample.max():.5g}, and the model looks at {foreground.percentile_00_5:.5g} to "
        f"{foreground.percentile_99_5:.5g}. Give it the CT with its rescale slope and intercept applied, and without "
        "a window or a normalisation."
    )
    return ImageProblem(code="not_hounsfield", verdict="unusable", message=message)


def _fits_ct_units(sample: np.ndarray, foreground: ForegroundIntensities) -> bool:
    """Tell whether voxels can be in the units of a CT model's training.

    Each rule asks the training's own values too, since nnU-Net's CT normalisation is also used for PET and for CT that
    was windowed before training.
    """
    lowest = sample.min()
    highest = sample.max()
    if lowest == highest:  # the sample missed the few voxels that differ
        return True
    low, upper_quartile, high = np.percentile(sample[sample > lowest], [1, 75, 99])  # the lowest may be padding
    is_normalized = highest - lowest < _MIN_SHARE_OF_WINDOW * (foreground.percentile_99_5 - foreground.percentile_00_5)
    is_stretched = high - low > max(_MAX_CT_SPREAD_HU, 2 * (foreground.max - foreground.min))
    lacks_negatives = lowest >= 0 and (foreground.min < _FAT_HU or upper_quartile > foreground.max)
    return not (is_normalized or is_stretched or lacks_negatives or lowest > foreground.percentile_99_5)


def _check_copy(first: _Channel, second: _Channel) -> ImageProblem | None:
    """Report two channels that are equal but for their scale, unless they were equal in the training too."""
    if first.training.normalization in _MAY_BE_EMPTY or second.training.normalization in _MAY_BE_EMPTY:
        return None
    if first.training.foreground == second.training.foreground and first.training.foreground is not None:
        return None
    pairs = np.stack([first.sample, second.sample])
    pairs = pairs[:, pairs.any(axis=0)]  # a shared background of zeros would make any two channels correlate
    if pairs.size == 0 or not np.ptp(pairs, axis=1).all() or np.corrcoef(pairs)[0, 1] < _MIN_COPY_CORRELATION:
        return None
    message = f"Channels {first} and {second} are copies of one image. Give each channel its own image."
    return ImageProblem(code="copied_channel", verdict="unusable", message=message)


def _check_swap(first: _Channel, second: _Channel) -> ImageProblem | None:
    """Report two channels of which each has the level of intensity that the other had in the training."""
    levels = []
    expected_levels = []
    for channel in (first, second):
        foreground = channel.training.foreground
        positive = channel.sample[channel.sample > 0]
        if foreground is None or len(positive) == 0:
            return None
        if not 0 < foreground.percentile_99_5 <= _MAX_LEVEL_SPREAD * foreground.median:
            return None
        levels.append(np.percentile(positive, 99))
        expected_levels.append(foreground.percentile_99_5)
    dim, bright = np.argsort(expected_levels)
    is_reversed = min(expected_levels[bright] / expected_levels[dim], levels[dim] / levels[bright]) >= _MIN_LEVEL_RATIO
    error_if_swapped = np.abs(np.log(levels) - np.log(expected_levels[::-1])).max()
    if not is_reversed or error_if_swapped > np.log(_MAX_LEVEL_ERROR):
        return None
    message = (
        f"Channels {first} and {second} look swapped: they reach about {levels[0]:.4g} and {levels[1]:.4g}, and in the "
        f"training they reached {expected_levels[0]:.4g} and {expected_levels[1]:.4g}. Check the numbers at the end "
        "of the files' names."
    )
    return ImageProblem(code="swapped_channels", verdict="review", message=message)


def _check_geometry(scan: CroppedScan, training: TrainingImages) -> list[ImageProblem]:
    """Report a spacing or a field of view far from the training's. A 2D model's slices may be of any number or size."""
    geometry = training.geometry
    if geometry is None:
        return []
    checked = slice(1, None) if training.is_2d else slice(None)
    spacing_factors, field_factors = _allowed_factors(geometry, training)

    def excess(values: np.ndarray, known: np.ndarray, factors: np.ndarray) -> float:
        """Return how far the values lie beyond the known ones, where 1 is the limit."""
        ratios = np.maximum(known.min(axis=0) / values, values / known.max(axis=0))
        return float((np.log(ratios) / np.log(factors))[checked].max())

    def mismatch(axes: list[int]) -> tuple[int, float]:
        """Rank an axis order by the number of limits that it breaks, and then by how far it is from the training."""
        spacing = excess(scan.spacing[axes], geometry.spacings, spacing_factors)
        field = excess(scan.field_of_view[axes], geometry.fields_of_view, field_factors)
        return [spacing > 1, field > 1].count(True), spacing + field

    # The plans do not say how the training images were oriented, so the scan's axes are taken in their best order.
    axes = min(map(list, itertools.permutations(range(3))), key=mismatch)

    def compare(values: np.ndarray, known: np.ndarray) -> str:
        """Word a scan's three sizes beside the training's median."""
        sizes = [" x ".join(f"{size:.4g}" for size in row[checked][::-1]) for row in (values, np.median(known, axis=0))]
        unit = " mm" if scan.physical else ""
        return f"{sizes[0]}{unit}, far from the training's, whose median is {sizes[1]}{unit}"

    problems = []
    if excess(scan.spacing[axes], geometry.spacings, spacing_factors) > 1:
        message = (
            f"The spacing is {compare(scan.spacing[axes], geometry.spacings)}. Check the header's spacing and unit, "
            "and that this is the right series."
        )
        problems.append(ImageProblem(code="spacing", verdict="review", message=message))
    has_usual_size = scan.physical or not geometry.is_median  # pictures come in any size, so a median says little
    if has_usual_size and excess(scan.field_of_view[axes], geometry.fields_of_view, field_factors) > 1:
        message = (
            f"The field of view, without zero borders, is {compare(scan.field_of_view[axes], geometry.fields_of_view)}"
            ". Check that the scan is whole, and cropped as the training images were."
        )
        problems.append(ImageProblem(code="field_of_view", verdict="review", message=message))
    return problems


def _allowed_factors(geometry: TrainingGeometry, training: TrainingImages) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of the network's axes, the factors by which the spacing and the field of view may differ."""
    if not geometry.is_median:
        return np.full(3, _SPACING_MARGIN), np.full(3, _FIELD_OF_VIEW_MARGIN)
    is_ct = any(channel.is_ct for channel in training.channels)
    length_factor = _CT_LENGTH_FACTOR if is_ct else _FIELD_OF_VIEW_FACTOR
    return (
        np.array([_SLICE_SPACING_FACTOR, _SPACING_FACTOR, _SPACING_FACTOR]),
        np.array([length_factor, _FIELD_OF_VIEW_FACTOR, _FIELD_OF_VIEW_FACTOR]),
    )
