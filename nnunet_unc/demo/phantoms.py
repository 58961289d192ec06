"""Synthetic FLAIR-like heads with lesions of varied size and contrast."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_unc.io.files import write_json
from nnunet_unc.io.images.itk import itk_grid
from nnunet_unc.io.images.medical import Itk

SHAPE = (32, 56, 48)
SPACING_MM = 3.0
_ENDING = ".nii.gz"


def phantom(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw an image and its lesion mask, each (z, y, x). The faintest lesions are near the noise, and so uncertain.

    The mask lacks some of the fainter lesions, as a rater's would. A model that finds those has false lesions.
    """
    position = np.indices(SHAPE) - (np.array(SHAPE)[:, None, None, None] - 1) / 2

    def ripple(smoothness: float) -> np.ndarray:
        field = ndimage.gaussian_filter(rng.normal(size=SHAPE), smoothness)
        return field / field.std()

    def distance(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return the distance from the centre of an ellipsoid, scaled to be 1 on its surface."""
        return np.linalg.norm((position - centre[:, None, None, None]) / radii[:, None, None, None], axis=0)

    depth = distance(np.zeros(3), np.array(SHAPE) * rng.uniform(0.43, 0.48, 3))
    ventricles = np.minimum(*(distance(np.array([0, 0, x]), np.array([3.5, 9, 2])) for x in (-3, 3))) < 1
    white_matter = (depth + 0.05 * ripple(1.5) < 0.8) & ~ventricles
    image = np.select([ventricles, white_matter, depth < 1], [30.0, 100.0, 118.0])
    mask = np.zeros(SHAPE, bool)
    for centre in rng.choice(position[:, white_matter & (depth < 0.72)].T, rng.integers(4, 10)):
        radii = rng.uniform(1.2, 4.2) * rng.uniform(0.75, 1.3, 3)
        lesion = (distance(centre, radii) + 0.15 * ripple(1.2) < 1) & white_matter
        contrast = rng.uniform(18, 75)
        image[lesion] = 100 + contrast
        if contrast > 55 or lesion.sum() > 60 or rng.random() < 0.5:
            mask |= lesion
    image = ndimage.gaussian_filter(image, 0.6) * np.exp(0.04 * ripple(10)) + rng.normal(0, 7, SHAPE)
    return (image * (depth < 1.05)).clip(0).astype(np.int16), mask.astype(np.uint8)


def _write_image(path: Path, voxels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Itk().write(path, voxels, itk_grid(voxels.shape, [SPACING_MM] * 3, [0.0] * 3, np.eye(3).ravel().tolist(), path))


def flip_label(path: Path) -> None:
    """Flip a mask from left to right in its file, as a faulty conversion would."""
    _write_image(path, np.flip(Itk().read(path, Itk().grid(path)), 2).copy())


def write_new_scans(folder: Path, count: int, seed: int = 1) -> None:
    """Write images without masks, as a lab would get them, and one more that covers only half of the head."""
    rng = np.random.default_rng(seed)
    for number in range(1, count + 1):
        _write_image(folder / f"new{number}_0000{_ENDING}", phantom(rng)[0])
    _write_image(folder / f"spoiled_0000{_ENDING}", phantom(rng)[0][:, :, : SHAPE[2] // 2])


def write_dataset(folder: Path, counts: Mapping[str, int], seed: int = 0) -> None:
    """Write a raw nnU-Net dataset. `counts` gives the number of cases for each suffix, such as "Tr" for imagesTr."""
    rng = np.random.default_rng(seed)
    splits = [split for split, count in counts.items() for _ in range(count)]
    for number, split in enumerate(splits, 1):
        image, mask = phantom(rng)
        _write_image(folder / f"images{split}" / f"phantom{number:02d}_0000{_ENDING}", image)
        _write_image(folder / f"labels{split}" / f"phantom{number:02d}{_ENDING}", mask)
    labels = {"background": 0, "lesion": 1}
    description = {
        "channel_names": {"0": "FLAIR"},
        "labels": labels,
        "numTraining": counts["Tr"],
        "file_ending": _ENDING,
    }
    write_json(folder / "dataset.json", description)
