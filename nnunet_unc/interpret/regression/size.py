"""Size as the baseline of every explanation.

Small lesions are uncertain in any model, since one voxel is much of them, and most radiomic features change with size.
So the "texture" of pure noise seems to explain uncertainty, unless it is judged by what it adds to size.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.pipeline import Pipeline, make_pipeline

from nnunet_unc.interpret.regression.sample import Sample
from nnunet_unc.interpret.regression.search import ElasticNets, GridPoint, standardiser

_PENALTIES = (2, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01)
"""The elastic net's alphas, in standard deviations of what size leaves unexplained. The first selects no feature."""
_L1_RATIO = 0.5


def size_terms(voxels: np.ndarray, volume_ml: np.ndarray, lesions: np.ndarray | None = None) -> np.ndarray:
    """Build the terms of the size baseline: a cubic in the log of the voxel count, and the log of a voxel's volume.

    Args:
        voxels: (rows,) the size of each lesion, or of all lesions of each case.
        volume_ml: (rows,) the same in millilitres, or NaN for images without units.
        lesions: (rows,) the number of lesions in each case. Its log is one more term.

    Returns:
        (rows, terms), with no NaN. The first term is log(1 + voxels).
    """
    log_voxels = np.log1p(voxels)
    voxel_ml = pd.Series(volume_ml) / pd.Series(voxels)
    log_voxel_ml = np.log(voxel_ml.fillna(voxel_ml.median()).fillna(1)).round(2)  # headers round in their own ways
    terms = [log_voxels, log_voxels**2, log_voxels**3, log_voxel_ml]
    if lesions is not None:
        terms.append(np.log1p(lesions))
    return np.column_stack(terms)


def size_model() -> Pipeline:
    """Make the baseline: least squares on the size terms, with just enough penalty for terms that coincide."""
    return make_pipeline(standardiser(), Ridge(alpha=1e-3))


def remove_size(size: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return how far each of `values` (rows,) lies from what is usual at its row's size. NaN stays NaN."""
    defined = ~np.isnan(values)
    design = np.column_stack([np.ones(len(size)), size])[defined]
    residuals = np.full(len(values), np.nan)
    residuals[defined] = values[defined] - design @ np.linalg.lstsq(design, values[defined], rcond=1e-10)[0]
    return residuals


@dataclass(frozen=True)
class SizeAndFeatures:
    """The size baseline plus elastic nets that fit what it leaves, on features from which size is removed too.

    Size is never penalised or dropped, so a difference from the baseline's score is what the features add.

    Attributes:
        scaler: the fitted `standardiser` of the features.
        baseline: the `size_model` of the target and of every standardised feature, in that order.
        nets: one elastic net for each penalty.
    """

    scaler: Pipeline
    baseline: Pipeline
    nets: ElasticNets

    @classmethod
    def fit(cls, sample: Sample) -> "SizeAndFeatures":
        """Fit the baseline, and then an elastic net at each penalty."""
        scaler = standardiser()
        columns = np.column_stack([sample.target, scaler.fit_transform(sample.features.to_numpy(float))])
        baseline = size_model().fit(sample.size, columns)
        residuals = columns - baseline.predict(sample.size)
        # With a unit variance, the penalties and the balance of L1 and L2 mean the same for every target.
        spread = residuals[:, 0].std() or 1
        rest = replace(sample, features=pd.DataFrame(residuals[:, 1:]), target=residuals[:, 0] / spread)
        points = [GridPoint(share=1, alpha=alpha, l1_ratio=_L1_RATIO, fit_intercept=False) for alpha in _PENALTIES]
        nets = ElasticNets.fit(rest, points, seed=0)
        return cls(scaler, baseline, replace(nets, coefficients=nets.coefficients * spread))

    def __call__(self, sample: Sample) -> np.ndarray:
        """Predict the target at each penalty. Returns (penalties, rows)."""
        usual = self.baseline.predict(sample.size)
        residuals = self.scaler.transform(sample.features.to_numpy(float)) - usual[:, 1:]
        return usual[:, 0] + self.nets(replace(sample, features=pd.DataFrame(residuals)))
