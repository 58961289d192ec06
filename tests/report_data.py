"""A small cohort with an ensemble, its members and references, for the tests of `report`."""

import fakes
import numpy as np

import nnunet_unc
from nnunet_unc.calibration import mask_fitting

AFFINE = fakes.oblique((1, 1.5, 2))
CASES = [f"{number:03d}" for number in range(12)]


def make_study(root):
    """Write truth/, images/, the stock members m0/ to m3/ and their ensemble out/. Returns the maps and the truths."""
    members = {case: fakes.blobs(seed=seed) for seed, case in enumerate(CASES)}
    truths = {
        case: fakes.noise((10, 24, 22), seed, 1.2) + 0.6 * fakes.noise((10, 24, 22), 50 + seed) > 1.3
        for seed, case in enumerate(CASES)
    }
    for case, truth in truths.items():
        fakes.save(root / "truth" / f"{case}.nii.gz", truth.astype(np.uint8), AFFINE)
    fakes.make_images(root / "images", CASES, shape=(10, 24, 22), affine=AFFINE)
    nnunet_unc.combine(fakes.make_members(root, members, affine=AFFINE), root / "out")
    return members, truths


def keep_every_bound(monkeypatch):
    """The cases are so alike that `calibrate` would leave their bounds out, as no better than a constant."""
    monkeypatch.setattr(mask_fitting, "without_uninformative", lambda limits, *_: limits)
