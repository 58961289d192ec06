"""PyRadiomics itself, for a user's own parameter file. It is an extra, since it needs a compiler to install."""

import logging
import math
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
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
_parsing = threading.Lock()  # the library checks parameters with one global YAML parser


def open_extractor(parameters: Path) -> Any:
    try:
        import yaml
        from radiomics.featureextractor import RadiomicsFeatureExtractor
    except ImportError:
        raise UserError(
            "--radiomics-params needs PyRadiomics. Install nnunet-unc with the extra `pyradiomics`, which needs a C "
            "compiler."
        ) from None
    logging.getLogger("radiomics").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="radiomics")  # tiny lesions' features become NaN
    with wrap_read_errors(parameters, "Correct it to follow PyRadiomics' parameter format."), _parsing:
        extractor = RadiomicsFeatureExtractor(dict(yaml.safe_load(parameters.read_bytes())))
    extractor.addProvenance(False)
    return extractor


def _widened(part: slice, margin: int, size: int) -> slice:
    """Wavelets wrap around the image's edge, so near it the whole axis is kept."""
    start, stop = part.start - margin, part.stop + margin
    return slice(start, stop) if start >= 0 and stop <= size else slice(None)


def library_table(
    lesions: Components, images: Mapping[str, np.ndarray], spacing: np.ndarray, parameters: Path
) -> pd.DataFrame:
    """As `radiomics_table`. A lesion that the library refuses as too small keeps its row, with NaN."""
    from radiomics import imageoperations

    extractor, flat = open_extractor(parameters), lesions.shape[0] == 1

    def itk(array: np.ndarray) -> sitk.Image:
        image = sitk.GetImageFromArray(array[0] if flat else array)
        image.SetSpacing(spacing[::-1][: 3 - flat].tolist())
        return image

    sigma = max(extractor.enabledImagetypes.get("LoG", {}).get("sigma", extractor.settings.get("sigma", [0])))
    margins = [_MARGIN + math.ceil(5 * sigma / step) for step in spacing]
    numbers, normalize = lesions.volume(), extractor.settings.get("normalize")
    extractor.settings |= {"normalize": False, "label": 1}
    rows: dict[int, dict[str, float]] = {number: {} for number in range(1, len(lesions) + 1)}
    for prefix, image in images.items():
        if normalize:  # over the whole image, not over each crop
            normalized = imageoperations.normalizeImage(itk(image), **extractor.settings)
            image = sitk.GetArrayFromImage(normalized).reshape(image.shape)
        for number, box in enumerate(ndimage.find_objects(numbers), 1):
            crop = tuple(map(_widened, box, margins, lesions.shape))
            if _WHOLE_IMAGE & set(extractor.enabledImagetypes) or extractor.settings.get("resampledPixelSpacing"):
                crop = (slice(None),) * 3
            try:
                found = extractor.execute(itk(image[crop]), itk((numbers[crop] == number).astype(np.uint8)))
            except ValueError as error:
                if not any(sign in str(error) for sign in _TOO_SMALL):
                    raise
                continue
            rows[number] |= {("" if "_shape" in name else prefix) + name: float(value) for name, value in found.items()}
    return pd.DataFrame(list(rows.values()), list(rows), dtype=float)
