"""A few numbers that describe how an image looks, from which the shift alarm tells whether it is an unusual one.

They are measured on a lattice of at most 40,000 voxels and their neighbours, so a large scan costs little more than a
small one. They do not depend on the axis order of the file, on borders of zeros, or on the scale and the offset of
intensities where the model's normalisation removes those.
"""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy import fft

from nnunet_unc.image_checks.cropped_scan import CroppedScan, spread_indices
from nnunet_unc.image_checks.training_images import TrainingChannel, TrainingImages
from nnunet_unc.io.images.planes import slice_axis
from nnunet_unc.io.nnunet.readers import Scan

VERSION = 1
"""Raise it with any change to a feature: an alarm judges only features of the version that it was fitted on."""

_MAX_SLICES = 12
_MAX_POINTS = 40_000
_MAX_LINE_VOXELS = 256
_MIN_LINE_VOXELS = 16
_REACH = 4
"""The distance in voxels to the farthest neighbour that a feature reads."""
_THICK_SLICE_RATIO = 1.5
_PERCENTILES = (1, 50, 75, 99)
_NEGLIGIBLE = 1e-4
"""In standard deviations of the image. It keeps logarithms and ratios finite."""
_NOISE_SPARSITY = 0.392
"""The `_sparsity` of Gaussian noise."""


@dataclass(frozen=True)
class Aspect:
    """Features that are judged together.

    Attributes:
        title: What they describe, in words that follow "unusual in its".
        features: Their names, without the number of the channel.
        min_scale: The least standard deviation that a feature is taken to have. Without it, a cohort whose images all
            have one size would raise the alarm for a difference of one voxel.
    """

    title: str
    features: tuple[str, ...]
    min_scale: float


ASPECTS = (
    Aspect("spacing or field of view", ("spacing_z", "spacing_y", "spacing_x", "size_z", "size_y", "size_x"), 0.05),
    Aspect("share of blank or saturated voxels", ("flat_share",), 0.03),
    Aspect("level of intensities", ("level", "spread"), 0.05),
    Aspect("change from slice to slice", ("slice_change",), 0.05),
    Aspect(
        "contrast", ("percentile_1", "percentile_50", "percentile_75", "peak_balance", "skew_2", "detail_level"), 0.01
    ),
    Aspect(
        "noise or sharpness",
        ("detail_2", "slope", "edge_sparsity", "structure_1", "line_kurtosis", "percentile_50"),
        0.01,
    ),
    Aspect(
        "fine texture, as with motion or noise",
        (
            "spectral_roughness",
            "echo",
            "skew_fine",
            "structure_fine",
            "structure_1",
            "structure_4",
            "detail_4",
            "percentile_99",
        ),
        0.01,
    ),
)


class ImageFeatures(BaseModel):
    """The features of one scan, as a case's record stores them.

    Attributes:
        version: The `VERSION` of their definitions.
        values: Each feature by its name. Those of a channel end in its number, as in "echo:0".
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: int
    values: dict[str, float]


def measure_image(scan: Scan, training: TrainingImages) -> ImageFeatures:
    """Measure the features of a scan.

    Args:
        scan: The case as the model's reader gives it, before any normalisation.
        training: What the model was trained on. Only the normalisation of each channel is used.

    Returns:
        Six features of the geometry and about twenty of each channel. They are finite for any image, even a blank one.
    """
    cropped = CroppedScan.of(scan)
    values: dict[str, float] = {}
    for axis, spacing, size in zip("zyx", cropped.spacing, cropped.field_of_view, strict=True):
        values |= {f"spacing_{axis}": math.log(spacing), f"size_{axis}": math.log(size)}
    across = slice_axis(cropped.channels.shape[1:], cropped.spacing, _THICK_SLICE_RATIO)
    for index, voxels in enumerate(cropped.channels):
        features = _channel_features(np.moveaxis(voxels, across, 0), training.channel(index))
        values |= {f"{name}:{index}": value for name, value in features.items()}
    return ImageFeatures(version=VERSION, values={name: round(float(value), 4) for name, value in values.items()})


class _Lattice:
    """Evenly spread voxels of a channel of shape (slices, rows, columns), with their neighbours and their lines."""

    def __init__(self, voxels: np.ndarray, channel: TrainingChannel) -> None:
        self._voxels = voxels
        self._channel = channel
        slices = spread_indices(max(len(voxels) - 1, 1), _MAX_SLICES)  # each has a next one
        count = math.isqrt(_MAX_POINTS // len(slices))
        rows, columns = (_REACH + spread_indices(max(size - 2 * _REACH, 1), count) for size in voxels.shape[1:])
        self._indices = [slices, rows, columns]

    def at(self, offset: tuple[int, int, int]) -> np.ndarray:
        """Return the voxel at an offset from each point, as a flat array."""
        return self._read([indices + step for indices, step in zip(self._indices, offset, strict=True)]).ravel()

    def line_differences(self, axis: int) -> np.ndarray:
        """Return the mixed second difference along the lines of axis 1 or 2 through the points, as (lines, voxels).

        Differencing in both directions whitens the lines, and removes the anatomy that neighbouring lines share.
        """
        size = self._voxels.shape[axis]
        length = min(size, _MAX_LINE_VOXELS)
        indices = list(self._indices)
        indices[axis] = (size - length) // 2 + np.arange(length)
        lines = self._read(indices)
        indices[3 - axis] = indices[3 - axis] + 1
        differences = np.moveaxis(np.diff(self._read(indices) - lines, axis=axis), axis, -1)
        return np.concatenate(differences)

    def _read(self, indices: list[np.ndarray]) -> np.ndarray:
        """Read the voxels at all combinations of three indices, clipped to the window of a CT model as it does."""
        inside = [np.clip(index, 0, size - 1) for index, size in zip(indices, self._voxels.shape, strict=True)]
        values = self._voxels[np.ix_(*inside)].astype(float)
        foreground = self._channel.foreground
        if self._channel.is_ct and foreground is not None:
            return values.clip(foreground.percentile_00_5, foreground.percentile_99_5)
        return values


def _channel_features(voxels: np.ndarray, channel: TrainingChannel) -> dict[str, float]:
    """Measure one channel of shape (slices, rows, columns). Flat areas are counted, and then left out."""
    lattice = _Lattice(voxels, channel)
    centre = lattice.at((0, 0, 0))
    neighbours = {  # each has the shape (2 axes, 2 sides, points)
        step: np.array(
            [[lattice.at((0, side, 0)) for side in (-step, step)], [lattice.at((0, 0, side)) for side in (-step, step)]]
        )
        for step in (1, 2, _REACH)
    }
    is_flat = (neighbours[1] == centre).all(axis=(0, 1))
    is_used = np.ones_like(is_flat) if is_flat.all() else ~is_flat
    mean = centre[is_used].mean()
    deviation = centre[is_used].std() or 1.0

    def standardize(values: np.ndarray) -> np.ndarray:
        return (values.compress(is_used, axis=-1) - mean) / deviation

    features = {"flat_share": is_flat.mean()}
    if channel.keeps_scale:
        features |= {"level": np.arcsinh(mean / deviation), "spread": np.log(deviation)}
    features |= _texture_features(
        standardize(centre),
        {step: standardize(values) for step, values in neighbours.items()},
        next_slice=standardize(lattice.at((1, 0, 0))) if len(voxels) > 1 else None,
    )
    by_axis = [_ghosting(lattice.line_differences(axis) / deviation) for axis in (1, 2)]
    roughness, echoes, kurtoses = zip(*by_axis, strict=True)
    return features | {"spectral_roughness": max(roughness), "echo": min(echoes), "line_kurtosis": min(kurtoses)}


def _texture_features(
    centre: np.ndarray, neighbours: dict[int, np.ndarray], next_slice: np.ndarray | None
) -> dict[str, float]:
    """Describe the histogram, and the detail at several scales.

    Args:
        centre: The z-scores of the points, of shape (points,).
        neighbours: For 1, 2 and 4 voxels, the z-scores at that distance, of shape (2 axes, 2 sides, points).
        next_slice: The z-scores of the same points in the next slice, or None if there is only one slice.
    """
    # Detail is minus the second difference along each axis, and the finest is the fourth difference.
    detail = {step: 2 * centre - values.sum(axis=1) for step, values in neighbours.items()}
    finest = 4 * detail[1] - detail[2]
    peaks = detail[2].sum(axis=0)  # positive on bright spots, and negative on dark ones
    edges = np.hypot(*(neighbours[1][:, 1] - neighbours[1][:, 0]))
    percentiles = {
        f"percentile_{rank}": value
        for rank, value in zip(_PERCENTILES, np.arcsinh(np.percentile(centre, _PERCENTILES)), strict=True)
    }
    strength = np.sqrt(np.hypot(*detail[1]))
    slice_change = 0.0
    if next_slice is not None:
        slice_change = _log_size(next_slice - centre) - _log_size(neighbours[1][:, 1] - centre)
    return percentiles | {
        # Another contrast turns bright spots into dark ones, and moves the detail to other intensities.
        "peak_balance": np.mean(peaks * np.abs(peaks)) / _rms(peaks) ** 2,
        "skew_2": _skew(peaks),
        "detail_level": np.mean(strength * centre) / (strength.std() + _NEGLIGIBLE),
        # Noise adds fine detail, evenly spread; blur removes it.
        "detail_2": _log_size(detail[2]),
        "detail_4": _log_size(detail[4]),
        "slope": _log_size(detail[1]) - _log_size(detail[2]),
        "edge_sparsity": _sparsity(edges),
        "slice_change": slice_change,
        # Motion smears the detail of a few structures over the image.
        "skew_fine": _skew(finest.sum(axis=0)),
        "structure_fine": _structure(finest),
        "structure_1": _structure(detail[1]),
        "structure_4": _structure(detail[4]),
    }


def _ghosting(lines: np.ndarray) -> tuple[float, float, float]:
    """Measure the traces that motion between the lines of k-space leaves along the phase-encoding axis.

    Args:
        lines: Whitened lines of the image, of shape (lines, voxels).

    Returns:
        The logarithms of how jagged the lines' mean log spectrum is, of their autocorrelation at long distances, and
        of a typical line's kurtosis. All are 0 if the lines are too short or flat.
    """
    length = lines.shape[1]
    lines = lines[np.abs(lines).sum(axis=1) > _NEGLIGIBLE * length]
    if length < _MIN_LINE_VOXELS or len(lines) == 0:
        return 0.0, 0.0, 0.0
    power = np.abs(fft.rfft(lines * np.sqrt(np.hanning(length + 2)[1:-1]))) ** 2
    log_spectrum = np.log(power + 1e-6 * power.mean()).mean(axis=0)[2:-1]
    roughness = np.abs(np.diff(log_spectrum, 2)).mean()

    padded_power = np.abs(fft.rfft(lines, fft.next_fast_len(2 * length, real=True))) ** 2
    autocorrelation = fft.irfft((padded_power / padded_power.sum(axis=1, keepdims=True)).mean(axis=0))
    echo = _rms(autocorrelation[6 : length * 3 // 4] / autocorrelation[0])
    squares = lines**2
    kurtosis = np.mean(squares**2, axis=1) / squares.mean(axis=1) ** 2
    return math.log(roughness + _NEGLIGIBLE), math.log(echo), np.log(kurtosis).mean()


def _rms(values: np.ndarray) -> float:
    """Return the root mean square, kept above zero."""
    return math.sqrt(np.mean(values**2)) + _NEGLIGIBLE


def _log_size(values: np.ndarray) -> float:
    """Return the logarithm of the values' typical size. Unlike a median, it is not stepped for 8-bit images."""
    return math.log(np.sqrt(np.abs(values)).mean() ** 2 + _NEGLIGIBLE)


def _sparsity(values: np.ndarray) -> float:
    """Return how much a few large values outweigh the typical one, as the logarithm of a ratio."""
    return math.log(_rms(values)) - _log_size(values)


def _structure(detail: np.ndarray) -> float:
    """Return how much sparser than noise the detail of shape (2 axes, points) is, on a logarithmic scale."""
    excess = np.mean([_sparsity(along_axis) for along_axis in detail]) - _NOISE_SPARSITY
    return math.log(max(excess, 0) + 0.01)


def _skew(values: np.ndarray) -> float:
    """Return the skewness about zero, with large values compressed."""
    return math.asinh(3 * np.mean(values * values**2) / _rms(values) ** 3)
