"""Affine registration of a head to a brain template, with the measures and the picture by which to judge it.

Transforms are 4 x 4 matrices from the template's RAS millimetres to the case's.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.linalg import polar

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.interpret.location.brain import Brain
from nnunet_unc.interpret.location.points import apply_affine, values_at
from nnunet_unc.interpret.radiomics.groups import Groups
from nnunet_unc.io.images.grid import LPS_TO_RAS, Grid
from nnunet_unc.io.images.itk import ITK_FILE_LOCK, readable_path
from nnunet_unc.io.images.planes import grey_window, outlined_png
from nnunet_unc.io.images.volume import Volume

_MIN_SCALE = 0.6
_MAX_SCALE = 1.3
_MIN_COVERED = 0.5
_MIN_FILLED = 0.5
_MIN_FILLED_CLOSELY = 0.85
_MIN_SIMILARITY = 0.1
_MAX_OFFSET_MM = 15
_PITCHES = (-0.35, 0, 0.35)  # radians
_MARGIN_VOXELS = 8
_INTENSITY_BINS = 16


def _to_matrix(transform: sitk.Transform) -> np.ndarray:
    """Convert any linear ITK transform, by seeing where it takes the origin and the unit vectors."""
    origin = np.array(transform.TransformPoint([0.0] * 3))
    axes = [np.array(transform.TransformPoint(unit)) - origin for unit in np.eye(3).tolist()]
    in_lps = np.eye(4)
    in_lps[:3] = np.column_stack([*axes, origin])
    return LPS_TO_RAS @ in_lps @ LPS_TO_RAS


@dataclass(frozen=True)
class _Stage:
    """One level of the registration. `step_mm` is the first step of the gradient descent."""

    fixed: sitk.Image
    fixed_mask: sitk.Image
    moving: sitk.Image
    step_mm: float
    iterations: int

    def optimise(self, transform: sitk.Transform) -> float:
        """Move `transform`, in place, to where the mutual information is highest, and return minus that."""
        method = sitk.ImageRegistrationMethod()
        method.SetNumberOfThreads(1)  # so that the result does not depend on the machine
        method.SetNumberOfWorkUnits(1)
        method.SetMetricAsMattesMutualInformation(24)
        method.SetMetricFixedMask(self.fixed_mask)
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(
            learningRate=self.step_mm,
            minStep=self.step_mm / 40,
            numberOfIterations=self.iterations,
            relaxationFactor=0.6,
            gradientMagnitudeTolerance=1e-8,
        )
        # A parameter that turns or scales moves the brain's edge by about 60 mm for each unit.
        shifts = (9, 10, 11) if isinstance(transform, sitk.AffineTransform) else (3, 4, 5)
        parameters = range(transform.GetNumberOfParameters())
        method.SetOptimizerScales([1 if index in shifts else 60.0**2 for index in parameters])
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(self.fixed, self.moving)
        except RuntimeError:  # the images came to lie apart
            return np.inf
        return float(method.GetMetricValue())


def register(brain: Brain, template: Brain) -> np.ndarray:
    """Find the transform from `template` to `brain`, whose header must say which way is up.

    A similarity transform is fitted from several tilts of the head, and the best is refined to an affine.
    """
    if not brain.points.size:
        return np.eye(4)
    centre, target = (each.points.mean(axis=1) * LPS_TO_RAS.diagonal()[:3] for each in (template, brain))
    scale = np.clip(np.cbrt(brain.points.size / template.points.size), _MIN_SCALE, _MAX_SCALE)
    shift = (target - centre).tolist()
    starts = [sitk.Similarity3DTransform(scale, (1, 0, 0), pitch, shift, centre.tolist()) for pitch in _PITCHES]
    coarse = _Stage(
        template.itk_image(3), template.itk_mask(3, _MARGIN_VOXELS), brain.itk_image(2), step_mm=3, iterations=40
    )
    best = min(starts, key=coarse.optimise)

    affine = sitk.AffineTransform(best.GetMatrix(), best.GetTranslation(), best.GetCenter())
    fine = _Stage(
        template.itk_image(2), template.itk_mask(2, _MARGIN_VOXELS), brain.itk_image(1), step_mm=2, iterations=40
    )
    fine.optimise(affine)
    # The rough outline has brought it near. The ventricles and the fissures within are more exact.
    replace(fine, fixed_mask=template.itk_mask(2, dilation=0), step_mm=1, iterations=60).optimise(affine)
    return _to_matrix(affine)


def read_transform(path: Path) -> np.ndarray:
    """Read the ITK or ANTs transform with which a case would be resampled onto the template."""
    with wrap_read_errors(path, "Save it as an ITK transform (.tfm, .txt, .h5, or ANTs' .mat)."):
        with readable_path(path) as readable, ITK_FILE_LOCK:
            transform = sitk.ReadTransform(str(readable))
        if not transform.IsLinear() or transform.GetDimension() != 3:
            raise UserError(f"{path} is no 3D affine. Pass its affine part, or warp the images and use --in-mni.")
        return _to_matrix(transform)


def offset_between(given: np.ndarray, registered: np.ndarray, template: Brain) -> float:
    """Return the mean distance in millimetres between where two transforms put the brain, apart from their scale."""
    between = np.linalg.solve(given, registered)
    centre = template.points.mean(axis=1, keepdims=True)
    rotation, _ = polar(between[:3, :3])
    moved = rotation @ (template.points - centre) + apply_affine(between, centre)
    return float(np.linalg.norm(moved - template.points, axis=0).mean())


@dataclass(frozen=True)
class Fit:
    """How well a transform lays the template on a case. The attributes are the columns of registration.csv.

    Attributes:
        covered: the share of the template's brain that lies within the image.
        filled: of that, the share that lies on the case's brain.
        similarity: where both are brain, the share of the template's variance that the case's intensity explains.
        least_scale, most_scale: the least and the most that the transform stretches; negative if it mirrors.
        offset_mm: how far a user's transform that fits loosely lies from a registration that fits closely, apart from
            its scale. It is None in any other case.
    """

    covered: float
    filled: float
    similarity: float
    least_scale: float
    most_scale: float
    offset_mm: float | None = None

    @classmethod
    def of(cls, brain: Brain, grid: Grid, template: Brain, transform: np.ndarray) -> "Fit":
        """Measure the fit. `grid` is that of the image that `brain` was extracted from."""
        stretches = np.linalg.svdvals(transform[:3, :3]) * np.sign(np.linalg.det(transform))
        points = apply_affine(transform, template.points)
        indices = apply_affine(np.linalg.inv(grid.affine), points).T
        in_image = ((indices >= 0) & (indices <= np.array(grid.shape) - 1)).all(axis=1)
        on_brain = values_at(brain.mask, points, linear=True) > 0
        similarity = 0.0
        if on_brain.sum() > 1000:
            case_values = values_at(brain.image, points[:, on_brain], linear=True)
            similarity = _correlation_ratio(case_values, values_at(template.image, template.points[:, on_brain]))
        return cls(
            covered=float(in_image.mean()),
            filled=float(on_brain[in_image].mean()) if in_image.any() else 0.0,
            similarity=similarity,
            least_scale=float(stretches.min()),
            most_scale=float(stretches.max()),
        )

    @classmethod
    def of_given(cls, brain: Brain, grid: Grid, template: Brain, transform: np.ndarray) -> "Fit":
        """Measure the fit of a user's transform.

        A loose fit may be an alignment without scaling, or a wrong one. Only a registration tells them apart.
        """
        fit = cls.of(brain, grid, template, transform)
        if fit.problem(strict=False) or not fit.problem(strict=True):
            return fit
        registered = register(brain, template)
        if cls.of(brain, grid, template, registered).problem(strict=True):
            return fit
        return replace(fit, offset_mm=offset_between(transform, registered, template))

    def problem(self, *, strict: bool) -> str | None:
        """Say why the transform cannot be right, as a clause, or return None.

        Our own registration is judged strictly. A user's transform is doubted only if it is far off.
        """
        if not _MIN_SCALE <= self.least_scale <= self.most_scale <= _MAX_SCALE:
            return f"it scales the brain by {self.least_scale:.2f} to {self.most_scale:.2f}"
        if self.covered < _MIN_COVERED:
            return f"the image holds only {self.covered:.0%} of the template's brain"
        if self.filled < (_MIN_FILLED_CLOSELY if strict else _MIN_FILLED):
            return f"{1 - self.filled:.0%} of the template's brain lies outside the case's"
        if self.offset_mm is not None and self.offset_mm > _MAX_OFFSET_MM:
            return f"the brain lies {self.offset_mm:.0f} mm from where a registration puts it"
        if strict and self.similarity < _MIN_SIMILARITY:
            return f"the two brains are too unlike (similarity {self.similarity:.2f}, below {_MIN_SIMILARITY})"
        return None


def _correlation_ratio(predictor: np.ndarray, values: np.ndarray) -> float:
    """Return the share of the variance of `values` that lies between equally full bins of `predictor`."""
    edges = np.quantile(predictor, np.linspace(0, 1, _INTENSITY_BINS + 1)[1:-1])
    bins = Groups(np.searchsorted(edges, predictor), _INTENSITY_BINS)
    return float(1 - bins.centred(values).var() / values.var())


_PIXELS = 110
_FIELD_MM = 220


def registration_thumbnail(head: Volume, template: Brain, transform: np.ndarray) -> bytes:
    """Draw a head in the template's axial, coronal and sagittal plane, under the template's outline. Returns a PNG."""
    steps = np.linspace(_FIELD_MM / 2, -_FIELD_MM / 2, _PIXELS)
    down, across = np.meshgrid(steps, steps, indexing="ij")
    flat = np.zeros_like(down)
    planes = [(across, down, flat + 12), (across, flat, down), (flat + 8, across, down)]  # these cut the ventricles
    points = np.concatenate(planes, axis=2) + template.points.mean(axis=1)[:, None, None]
    low, high = grey_window(head.voxels)
    intensities = values_at(head, apply_affine(transform, points), linear=True)
    inside = values_at(template.mask, points) > 0
    return outlined_png(np.nan_to_num((intensities - low) / (high - low)), inside & ~ndimage.binary_erosion(inside))
