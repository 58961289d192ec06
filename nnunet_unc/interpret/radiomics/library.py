"""PyRadiomics itself, for a user's own parameter file. It is an extra, since it needs a compiler to install."""

import logging
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import SimpleITK as sitk
from scipy import ndimage

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.lesions.components import Components

_MARGIN = 12  # voxels around a crop for the wavelets and for resampling; a LoG filter adds five sigmas
_TOO_SMALL = ("mask only contains", "too few dimensions", "too small", "not present in mask", "Resegmentation")
_WHOLE_IMAGE = {"Square", "SquareRoot", "Logarithm", "Exponential"}
"""These filters scale by the image's maximum, so a crop would change them."""
_LOCK = threading.Lock()


@contextmanager
def _pyradiomics() -> Iterator[ModuleType]:
    """Yield the library, silenced, and afterwards put back the process-wide settings that it or we changed.

    One thread at a time may use it, since those settings and its YAML parser are shared. It holds the GIL anyway.
    """
    itk = sitk.ProcessObject
    logger = logging.getLogger("radiomics")
    with _LOCK, warnings.catch_warnings(), ExitStack() as restore:
        restore.callback(itk.SetGlobalDefaultCoordinateTolerance, itk.GetGlobalDefaultCoordinateTolerance())
        restore.callback(itk.SetGlobalDefaultDirectionTolerance, itk.GetGlobalDefaultDirectionTolerance())
        try:
            import radiomics.featureextractor
        except ImportError:
            raise UserError(
                "--radiomics-params needs PyRadiomics. Install nnunet-unc with the extra `pyradiomics`, which needs a "
                "C compiler."
            ) from None
        restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", category=RuntimeWarning)  # the features of tiny lesions become NaN
        yield radiomics


def _open_extractor(radiomics: ModuleType, parameters: Path) -> Any:
    import yaml

    with wrap_read_errors(parameters, "Correct it to follow PyRadiomics' parameter format."):
        extractor = radiomics.featureextractor.RadiomicsFeatureExtractor(dict(yaml.safe_load(parameters.read_bytes())))
    extractor.addProvenance(False)
    return extractor


def check_parameters(parameters: Path) -> None:
    """Raise `UserError` unless PyRadiomics is installed and accepts this parameter file."""
    with _pyradiomics() as radiomics:
        _open_extractor(radiomics, parameters)


def library_version() -> str:
    """Return the version of the installed PyRadiomics."""
    with _pyradiomics() as radiomics:
        return str(radiomics.__version__)


def library_table(
    lesions: Components,
    images: Mapping[str, np.ndarray],
    spacing: np.ndarray,
    parameters: Path,
    *,
    planar: bool,
) -> pd.DataFrame:
    """Do what `radiomics_table` does, with PyRadiomics and the parameter file `parameters`.

    A lesion that the library refuses as too small keeps its row, with NaN.
    """
    numbers = lesions.volume()
    rows: dict[int, dict[str, float]] = {number: {} for number in range(1, len(lesions) + 1)}

    def to_itk(array: np.ndarray) -> sitk.Image:
        image = sitk.GetImageFromArray(array[0] if planar else array)
        image.SetSpacing(spacing[::-1][: image.GetDimension()].tolist())
        return image

    with _pyradiomics() as radiomics:
        extractor = _open_extractor(radiomics, parameters)
        normalize = extractor.settings.get("normalize")
        extractor.settings |= {"normalize": False, "label": 1}
        crops = _crops(numbers, spacing, extractor)
        for prefix, image in images.items():
            if normalize:  # over the whole image, not over each crop
                normalized = radiomics.imageoperations.normalizeImage(to_itk(image), **extractor.settings)
                image = sitk.GetArrayFromImage(normalized).reshape(image.shape)
            for number, crop in enumerate(crops, 1):
                mask = (numbers[crop] == number).astype(np.uint8)
                for name, value in _execute(extractor, to_itk(image[crop]), to_itk(mask)).items():
                    rows[number][name if "_shape" in name else prefix + name] = float(value)
    return pd.DataFrame(list(rows.values()), list(rows), dtype=float)


def _execute(extractor: Any, image: sitk.Image, mask: sitk.Image) -> Mapping[str, Any]:
    try:
        return extractor.execute(image, mask)
    except ValueError as error:
        if any(sign in str(error) for sign in _TOO_SMALL):
            return {}
        raise


def _crops(numbers: np.ndarray, spacing: np.ndarray, extractor: Any) -> list[tuple[slice, ...]]:
    """Find a box around each lesion in which the extractor's filters give what they give on the whole image."""
    boxes = ndimage.find_objects(numbers)
    if _WHOLE_IMAGE & set(extractor.enabledImagetypes) or extractor.settings.get("resampledPixelSpacing"):
        return [(slice(None),) * 3] * len(boxes)
    sigma = max(extractor.enabledImagetypes.get("LoG", {}).get("sigma", extractor.settings.get("sigma", [0])))
    margins = [_MARGIN + math.ceil(5 * sigma / step) for step in spacing]
    return [tuple(map(_widened, box, margins, numbers.shape)) for box in boxes]


def _widened(part: slice, margin: int, size: int) -> slice:
    """Add a margin. Wavelets wrap around the image's edge, so near it the whole axis is kept."""
    start = part.start - margin
    stop = part.stop + margin
    return slice(start, stop) if start >= 0 and stop <= size else slice(None)
