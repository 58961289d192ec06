"""N4 bias field correction (Tustison et al. 2010), as SimpleITK implements it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_unc.errors import UserError

_NOTE = "nnunet-unc N4"
_MIN_VOXELS = 16
"""The fewest voxels that shrinking leaves along an axis."""
_OTSU_BINS = 200


@dataclass(frozen=True)
class BiasCorrection:
    """The settings of N4. The field is fitted within the Otsu foreground of a shrunken copy of the image.

    The `repr` of these settings is hashed into stored calibrations, so the class and its fields must keep their names.

    Attributes:
        channels: The numbers of the channels to correct.
        resolution_mm: About how large the voxels of the shrunken copy are.
        levels: The number of fitting levels, each with twice the control points of the one before.
        iterations: The most iterations at each level.
    """

    channels: tuple[int, ...]
    resolution_mm: float = 4.0
    levels: int = 4
    iterations: int = 50

    def __post_init__(self) -> None:
        if not (0.5 <= self.resolution_mm <= 50 and 1 <= self.levels <= 6 and 1 <= self.iterations <= 1000):
            raise UserError(
                f"N4 takes a resolution of 0.5 to 50 mm, 1 to 6 levels and 1 to 1000 iterations, not {self}."
            )

    @property
    def note(self) -> str:
        """What the header of a corrected image says."""
        return f"{_NOTE} resolution {self.resolution_mm:g} levels {self.levels} iterations {self.iterations}"

    def is_due(self, note: str, path: Path) -> bool:
        """Tell whether the image `path`, whose header has `note`, still needs the correction.

        An image that was corrected with other settings is refused.
        """
        if note.startswith(_NOTE) and note != self.note:
            raise UserError(f"{path} has had '{note}', not '{self.note}'. Use the uncorrected image.")
        return note != self.note

    def apply(self, image: np.ndarray, spacing: np.ndarray, path: Path) -> np.ndarray:
        """Correct one channel. The field's geometric mean over the foreground is 1, so the intensity scale stays.

        Args:
            image: The voxels, of shape (z, y, x).
            spacing: The size of a voxel along (z, y, x), in millimetres.
            path: The file of the image, for messages.

        Returns:
            The corrected voxels, as float32 of the same shape.
        """
        axes = [axis for axis, size in enumerate(image.shape) if size > 1]
        voxels = np.ascontiguousarray(image, np.float32).squeeze()
        if len(axes) < 2 or not np.isfinite(voxels).all():
            raise UserError(f"{path} is a single line or holds NaN, so N4 cannot correct it.")
        full = sitk.GetImageFromArray(voxels)
        full.SetSpacing(spacing[axes][::-1].tolist())
        factors = np.minimum((self.resolution_mm / spacing[axes]).round(), np.array(voxels.shape) // _MIN_VOXELS)
        small = sitk.Shrink(full, factors.clip(1).astype(int)[::-1].tolist())
        dark = 0
        bright = 1
        foreground = sitk.OtsuThreshold(small, dark, bright, _OTSU_BINS) * (small > 0)
        inside = sitk.GetArrayFromImage(foreground) > 0
        if inside.sum() < 2 or np.ptp(sitk.GetArrayFromImage(small)[inside]) == 0:
            raise UserError(f"{path} has no positive, varying foreground, so N4 cannot correct it. Check the image.")
        n4 = sitk.N4BiasFieldCorrectionImageFilter()
        n4.SetMaximumNumberOfIterations([self.iterations] * self.levels)
        n4.SetNumberOfThreads(1)  # the result would otherwise depend on the machine; files run side by side instead
        n4.SetNumberOfWorkUnits(1)
        n4.Execute(small, foreground)
        mean_log_field = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(small))[inside].mean()
        log_field = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(full))
        return (voxels * np.exp(mean_log_field - log_field)).reshape(image.shape)
