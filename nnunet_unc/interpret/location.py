"""Where in the brain each lesion lies."""

import numpy as np
import pandas as pd

from nnunet_unc.interpret.atlas import Atlas, apply_affine
from nnunet_unc.io.grid import Grid
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.intervals import Estimate, patient_groups

PREFIX = "location_"
OUTSIDE = "(none)"


def location_table(lesions: Components, grid: Grid, atlas: Atlas, transform: np.ndarray | None) -> pd.DataFrame:
    """`structure` is the one that a lesion overlaps most. Its column holds the millimetres between the two centroids,
    in the atlas' space, and the other structures' hold 0. Without a transform everything is missing.
    """
    index, columns = pd.RangeIndex(1, len(lesions) + 1), [PREFIX + name for name in atlas.names]
    if transform is None or not len(lesions):
        return pd.DataFrame(np.nan, index, columns).assign(structure="")
    points = apply_affine(np.linalg.solve(transform, grid.affine), lesions.coordinates())
    overlaps = np.zeros((len(lesions), len(columns) + 1))
    np.add.at(overlaps, (lesions.numbers - 1, atlas.labels.at(points)), 1)
    overlaps[:, 0] = 0.5  # less than any structure that is touched at all
    structure = overlaps.argmax(axis=1)
    centroids = np.array([lesions.means(axis) for axis in points]).T
    distances = np.linalg.norm(centroids - atlas.centroids[structure - 1], axis=1)
    table = pd.DataFrame(distances[:, None] * (structure[:, None] == np.arange(1, len(columns) + 1)), index, columns)
    return table.assign(structure=np.array([OUTSIDE, *atlas.names])[structure])


def by_structure(lesions: pd.DataFrame, target: str) -> pd.DataFrame:
    """The mean of a column in each structure, with its interval over patients."""
    rows = []
    for structure, own in lesions[(lesions["structure"] != "") & lesions[target].notna()].groupby("structure"):
        values, groups = own[target], patient_groups(list(own["patient"]))
        mean = Estimate(values.mean(), np.array([values[groups != group].mean() for group in np.unique(groups)]))
        rows.append((structure, len(own), own["patient"].nunique(), mean.value, mean.low, mean.high))
    return pd.DataFrame(rows, columns=["structure", "lesions", "patients", "mean", "low", "high"])
