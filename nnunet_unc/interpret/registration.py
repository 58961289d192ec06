"""Affine registration of a head to a brain template, and whether to believe it.

Transforms are 4 x 4 matrices from the template's RAS millimetres to the case's.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.linalg import polar

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.interpret.atlas import apply_affine
from nnunet_unc.interpret.brain import LPS, Brain
from nnunet_unc.interpret.groups import Groups
from nnunet_unc.io.grid import Grid

_SCALES = (0.6, 1.3)
_MIN_COVERED, _MIN_FILLED, _MIN_OVERLAP, _MIN_SIMILARITY = 0.5, 0.5, 0.85, 0.1
_MAX_OFFSET_MM = 15


def _matrix(transform: sitk.Transform) -> np.ndarray:
    origin, *ends = (np.array(transform.TransformPoint(point)) for point in [[0.0] * 3, *np.eye(3).tolist()])
    lps = np.eye(4)
    lps[:3] = np.column_stack([*(ends - origin), origin])
    return LPS @ lps @ LPS


def _optimise(
    fixed: tuple[sitk.Image, sitk.Image], moving: sitk.Image, transform: sitk.Transform, step: float, steps: int
) -> float:
    """Move `transform` to where the mutual information is highest, and return minus that."""
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfThreads(1)  # so that the result does not depend on the machine
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(24)
    method.SetMetricFixedMask(fixed[1])
    method.MetricUseFixedImageGradientFilterOff()
    method.MetricUseMovingImageGradientFilterOff()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(step, step / 40, steps, 0.6, 1e-8)
    # A parameter that turns or scales moves the brain's edge by about 60 mm for each unit.
    shifts = {7: (3, 4, 5), 12: (9, 10, 11)}[count := transform.GetNumberOfParameters()]
    method.SetOptimizerScales([1 if index in shifts else 60.0**2 for index in range(count)])
    method.SetInitialTransform(transform, inPlace=True)
    try:
        method.Execute(fixed[0], moving)
    except RuntimeError:  # the images came to lie apart
        return np.inf
    return float(method.GetMetricValue())


def register(brain: Brain, template: Brain) -> np.ndarray:
    """From several tilts of the head. Its header must say which way is up."""
    if not brain.points.size:
        return np.eye(4)
    centre, target = (each.points.mean(axis=1) * LPS.diagonal()[:3] for each in (template, brain))
    size = np.clip(np.cbrt(brain.points.size / template.points.size), *_SCALES)
    fixed, moving, starts = (template.level(3), template.surroundings(3)), brain.level(2), []
    for pitch in (-0.35, 0, 0.35):
        start = sitk.Similarity3DTransform(size, (1, 0, 0), pitch, (target - centre).tolist(), centre.tolist())
        starts.append((_optimise(fixed, moving, start, 3, 40), start))
    best = min(starts, key=lambda start: start[0])[1]
    affine = sitk.AffineTransform(best.GetMatrix(), best.GetTranslation(), best.GetCenter())
    _optimise((template.level(2), template.surroundings(2)), brain.level(1), affine, 2, 40)
    # The rough outline has brought it near. The ventricles and the fissures are more exact.
    _optimise((template.level(2), template.surroundings(2, 0)), brain.level(1), affine, 1, 60)
    return _matrix(affine)


def read_transform(path: Path) -> np.ndarray:
    """An ITK or ANTs transform with which the case would be resampled onto the template."""
    with wrap_read_errors(path, "Save it as an ITK transform (.tfm, .txt, .h5, or ANTs' .mat)."):
        transform = sitk.ReadTransform(str(path))
        if not transform.IsLinear() or transform.GetDimension() != 3:
            raise UserError(f"{path} is no 3D affine. Pass its affine part, or warp the images and use --in-mni.")
        return _matrix(transform)


@dataclass(frozen=True)
class Fit:
    covered: float
    """The share of the template's brain that lies within the image."""
    filled: float
    """Of that, the share that lies on the case's brain."""
    similarity: float
    """Where both are brain, how much of the template's variance the case's intensity explains."""
    least_scale: float
    most_scale: float
    """The least and the most that the transform stretches; negative if it mirrors."""
    offset_mm: float | None = None
    """How far a user's transform that fits loosely lies from a registration that fits well, apart from its scale."""

    @classmethod
    def of(cls, brain: Brain, grid: Grid, template: Brain, transform: np.ndarray) -> "Fit":
        stretches = np.linalg.svd(transform[:3, :3])[1] * np.sign(np.linalg.det(transform))
        points = apply_affine(transform, template.points)
        indices = apply_affine(np.linalg.inv(grid.affine), points).T
        within = ((indices >= 0) & (indices <= np.array(grid.shape) - 1)).all(axis=1)
        both, similarity = brain.mask.at(points, 1) > 0, 0.0
        if both.sum() > 1000:
            mine, theirs = brain.image.at(points[:, both], 1), template.image.at(template.points[:, both])
            bins = Groups(np.searchsorted(np.quantile(mine, np.linspace(0, 1, 17)[1:-1]), mine), 16)
            similarity = 1 - bins.centred(theirs).var() / theirs.var()
        filled = both[within].mean() if within.any() else 0
        return cls(float(within.mean()), float(filled), float(similarity), *map(float, sorted(stretches)[::2]))

    @classmethod
    def of_given(cls, brain: Brain, grid: Grid, template: Brain, transform: np.ndarray) -> "Fit":
        """A loose fit may be an alignment without scaling, or a wrong one. Only a registration tells them apart."""
        fit = cls.of(brain, grid, template, transform)
        if fit.problem(ours=False) or not fit.problem(ours=True):
            return fit
        if cls.of(brain, grid, template, own := register(brain, template)).problem(ours=True):
            return fit
        between, centre = np.linalg.solve(transform, own), template.points.mean(axis=1, keepdims=True)
        turned = polar(between[:3, :3])[0] @ (template.points - centre) + apply_affine(between, centre)
        return replace(fit, offset_mm=float(np.linalg.norm(turned - template.points, axis=0).mean()))

    def problem(self, *, ours: bool) -> str | None:
        """Why the transform cannot be right. A user's own is doubted only if it is far off."""
        if not _SCALES[0] <= self.least_scale <= self.most_scale <= _SCALES[1]:
            return f"it scales the brain by {self.least_scale:.2f} to {self.most_scale:.2f}"
        if self.covered < _MIN_COVERED:
            return f"the image holds only {self.covered:.0%} of the template's brain"
        if self.filled < (_MIN_OVERLAP if ours else _MIN_FILLED):
            return f"{1 - self.filled:.0%} of the template's brain lies outside the case's"
        if self.offset_mm is not None and self.offset_mm > _MAX_OFFSET_MM:
            return f"the brain lies {self.offset_mm:.0f} mm from where a registration puts it"
        if ours and self.similarity < _MIN_SIMILARITY:
            return f"the two brains are too unlike (similarity {self.similarity:.2f}, below {_MIN_SIMILARITY})"
        return None
