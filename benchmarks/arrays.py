"""The public functions on arrays, beside their peers."""

import itertools
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cohorts
import numpy as np
from measure import call, show
from scipy import ndimage

import nnunet_unc

Work = Callable[[], Any]
_RESCANNED = 3


def _members(source: Path | int, count: int) -> list[np.ndarray]:
    """Make members' probabilities around a real mask, or around so many cubes."""
    if isinstance(source, Path):
        return cohorts.members(cohorts.read_mask(source), count)
    mask = np.zeros((182, 218, 182), bool)
    for corner in np.random.default_rng(0).permutation(list(np.ndindex(14, 17, 14)))[:source] * 12 + 4:
        mask[tuple(slice(start, start + 5) for start in corner)] = True
    return cohorts.members(mask, count)


def _lesions(source: Path | int, count: int) -> Work:
    members = list(itertools.islice(itertools.cycle(_members(source, 10)), count))
    return lambda: len(nnunet_unc.lesion_uncertainty(members).lesions)


def _rescanning(source: Path) -> Work:
    """Compute LSU and the voxel means of a few lesions, each by passes over the whole volume."""
    members, cube = np.array(_members(source, 10)), ndimage.generate_binary_structure(3, 2)
    maps = vars(nnunet_unc.ensemble_moments(members, regions=True))
    lesions = ndimage.label(maps["mean"] > 0.5, cube)[0]
    member_lesions = [ndimage.label(member > 0.5, cube)[0] for member in members]

    def row(lesion: np.ndarray) -> list[float]:
        def best(numbers: np.ndarray) -> float:
            parts = (numbers == number for number in np.unique(numbers * lesion)[1:])
            return max(((part & lesion).sum() / (part | lesion).sum() for part in parts), default=0)

        lsu = 1 - np.mean([best(numbers) for numbers in member_lesions])
        return [lsu, *(values[lesion].mean() for values in maps.values())]

    return lambda: len([row(lesions == number) for number in range(1, min(lesions.max(), _RESCANNED) + 1)])


def lesions(data: Path) -> None:
    """Time `lesion_uncertainty` on real masks, and as lesions and members grow in number."""
    for kind in ("ms", "stroke"):
        path = sorted((data / "masks" / kind).glob("*.nii.gz"))[0]
        ours, loop = call(_lesions, path, 10, repeats=3), call(_rescanning, path)
        name = f"lesion_uncertainty, {kind}, {ours.result} lesions"
        show(name, ours, "rescanning loop, scaled", loop * (ours.result / loop.result))
    for count, members in ((20, 10), (400, 10), (400, 100)):
        show(f"lesion_uncertainty, {count} lesions, {members} members", call(_lesions, count, members, repeats=3))


def _moments(ours: bool) -> Work:
    from scipy.special import entr

    members = _members(100, 10)

    def stacked() -> None:
        stack = np.array(members)
        mean, _ = stack.mean(axis=0), stack.var(axis=0)
        entr(mean) + entr(1 - mean) - (entr(stack) + entr(1 - stack)).mean(axis=0)

    return (lambda: nnunet_unc.ensemble_moments(members, regions=True) and None) if ours else stacked


def _calibration(path: Path, ours: bool) -> Work:
    mask = cohorts.read_mask(path)
    (probability,) = cohorts.members(mask, 1)
    if ours:
        return lambda: nnunet_unc.reliability(probability, mask).ece
    import torch
    from torchmetrics.functional.classification import binary_calibration_error

    return lambda: float(binary_calibration_error(torch.from_numpy(probability), torch.from_numpy(mask).long(), 10))


def calibration(data: Path) -> None:
    """Time `reliability` and `ensemble_moments` on a brain."""
    path = sorted((data / "masks/ms").glob("*.nii.gz"))[0]
    ours, peer = (call(_calibration, path, side, repeats=5) for side in (True, False))
    show("reliability, 182x218x182", ours, "torchmetrics", peer)
    show("ensemble_moments, 10 x 182x218x182", call(_moments, True), "NumPy on the stack", call(_moments, False))


def _radiomics(image_path: Path, mask_path: Path, ours: bool) -> Work:
    import SimpleITK as sitk

    source = sitk.ReadImage(image_path, sitk.sitkFloat64)
    image, spacing = sitk.GetArrayFromImage(source), source.GetSpacing()
    numbers = ndimage.label(cohorts.read_mask(mask_path), ndimage.generate_binary_structure(3, 2))[0]
    image = (image - image[image > 0].mean()) / image[image > 0].std()
    if ours:
        return lambda: len(nnunet_unc.lesion_radiomics(image, numbers, spacing=spacing[::-1], bin_width=0.1))
    from radiomics.featureextractor import RadiomicsFeatureExtractor

    logging.getLogger("radiomics").setLevel(logging.ERROR)
    extractor = RadiomicsFeatureExtractor(binWidth=0.1, minimumROIDimensions=1, additionalInfo=False)

    def work() -> None:
        for number, box in enumerate(ndimage.find_objects(numbers), 1):
            if image[box].size > 1:
                crops = [sitk.GetImageFromArray(a) for a in (image[box], (numbers[box] == number).astype(np.uint8))]
                for crop in crops:
                    crop.SetSpacing(spacing)
                extractor.execute(*crops)

    warnings.simplefilter("ignore")
    return work


def radiomics(data: Path) -> None:
    """Time `lesion_radiomics` on real lesions."""
    for dataset in ("Dataset501_MSFlair", "Dataset502_MSMNI"):
        for mask in sorted((data / "raw" / dataset / "labelsTr").iterdir())[:3:2]:
            image = mask.parent.with_name("imagesTr") / mask.name.replace(".nii", "_0000.nii")
            ours, peer = (call(_radiomics, image, mask, side, repeats=2) for side in (True, False))
            show(f"lesion_radiomics, {mask.name[:4]}, {ours.result} lesions", ours, "PyRadiomics on crops", peer)


def _regression(ours: bool) -> Work:
    import pandas as pd

    from nnunet_unc.interpret.regression.fit import regress
    from nnunet_unc.interpret.regression.sample import Sample
    from nnunet_unc.interpret.regression.search import SearchGrid
    from nnunet_unc.interpret.regression.size import size_terms
    from nnunet_unc.runtime.parallel import default_workers

    rng = np.random.default_rng(0)
    causes = rng.normal(size=(1200, 15))  # real features are few causes in many guises
    x = pd.DataFrame(causes @ rng.normal(size=(15, 130)) + rng.normal(size=(1200, 130))).add_prefix("f")
    y = 0.3 + 0.05 * causes[:, :3].sum(axis=1) + 0.07 * rng.normal(size=1200)
    voxels, patients = np.ceil(np.exp(3 + causes[:, 0])), np.arange(1200) // 15
    sample = Sample(x.rename(columns={"f0": "iou_adj"}), y, patients, size_terms(voxels, voxels / 1000))
    if ours:
        return lambda: regress(sample, None, "lesions", workers=default_workers()) and None
    from sklearn.feature_selection import RFE
    from sklearn.linear_model import ElasticNet
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.tree import DecisionTreeRegressor

    def one_fit_for_each_share() -> None:
        for share in SearchGrid().shares:
            elimination = RFE(DecisionTreeRegressor(), n_features_to_select=share)
            make_pipeline(StandardScaler(), elimination, ElasticNet(0.1)).fit(x[:960], y[:960])

    return one_fit_for_each_share


def regression(data: Path) -> None:
    """Time the regression of `explain` against a literal grid search, which is scaled from a few fits."""
    from nnunet_unc.runtime.parallel import default_workers

    literal = call(_regression, False) * (50 * 5 * 10 * 2 / default_workers())  # grid points, folds, seeds, sets; cores
    show("the regression, 1,200 x 130", call(_regression, True), "GridSearchCV, scaled", literal)
