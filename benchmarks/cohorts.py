"""Members that scatter around real lesion masks."""

from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage, special


def read_mask(path: Path) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(nibabel.load(path).dataobj).T > 0)


def members(mask: np.ndarray, count: int, seed: int = 0) -> list[np.ndarray]:
    """Probabilities whose background is noisy, as a network's is, so that they are no easier to pack."""
    rng = np.random.default_rng(seed)

    def field() -> np.ndarray:
        coarse = rng.standard_normal([-(-size // 4) for size in mask.shape], np.float32)
        return coarse.repeat(4, 0).repeat(4, 1).repeat(4, 2)[tuple(map(slice, mask.shape))]

    logits = 24 * np.sqrt(ndimage.gaussian_filter(mask.astype(np.float32), 0.7)) - 14 + 2 * field()
    return [special.expit(logits + field() + 0.2 * rng.standard_normal(mask.shape, np.float32)) for _ in range(count)]
