"""Where in the brain each lesion lies, and the mean of a measure in each structure."""

import numpy as np
import pandas as pd

from nnunet_unc.interpret.glossary import describe_target
from nnunet_unc.interpret.location.atlas import Atlas
from nnunet_unc.interpret.location.points import apply_affine, values_at
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.lesions.components import Components
from nnunet_unc.metrics.intervals import Estimate, patient_groups

PREFIX = "location_"
OUTSIDE = "(none)"
MIN_LESIONS_TO_RANK = 5
"""The mean of a structure with fewer lesions says too little to be set beside the others."""


def structure_name(structure: str) -> str:
    """Return a value of the column `structure` as a page shows it."""
    return "outside the atlas" if structure == OUTSIDE else structure.replace("_", " ")


def location_table(lesions: Components, grid: Grid, atlas: Atlas, transform: np.ndarray | None) -> pd.DataFrame:
    """Locate each lesion as Molchanova et al. do.

    Args:
        lesions: the lesions of a case.
        grid: their geometry.
        atlas: the structures.
        transform: the affine from the atlas' RAS millimetres to the case's. With None, everything is missing.

    Returns:
        A row for each lesion number. `structure` names the one that it overlaps most. That structure's column holds
        the millimetres between the two centroids, in the atlas' space, and the other structures' columns hold 0.
    """
    index = pd.RangeIndex(1, len(lesions) + 1)
    columns = [PREFIX + name for name in atlas.names]
    if transform is None or not len(lesions):
        return pd.DataFrame(np.nan, index, columns).assign(structure="")
    points = apply_affine(np.linalg.solve(transform, grid.affine), lesions.coordinates())
    overlaps = np.zeros((len(lesions), len(columns) + 1))
    np.add.at(overlaps, (lesions.numbers - 1, values_at(atlas.labels, points)), 1)
    overlaps[:, 0] = 0.5  # less than any structure that is touched at all
    structure = overlaps.argmax(axis=1)
    centroids = np.array([lesions.means(axis) for axis in points]).T
    inside = np.flatnonzero(structure)
    column = structure[inside] - 1
    distances = np.zeros((len(lesions), len(columns)))
    distances[inside, column] = np.linalg.norm(centroids[inside] - atlas.centroids[column], axis=1)
    return pd.DataFrame(distances, index, columns).assign(structure=np.array([OUTSIDE, *atlas.names])[structure])


def by_structure(lesions: pd.DataFrame, target: str) -> pd.DataFrame:
    """Average a column over the lesions of each structure.

    Args:
        lesions: a row for each lesion, with its `patient`, the column `target`, and its `structure` if it has one.
        target: the column to average.

    Returns:
        A row for each `structure`, with its numbers of `lesions` and `patients`, the `mean`, and the 95% interval over
        patients from `low` to `high`, which is NaN for too few patients.
    """
    located = lesions.reindex(columns=["structure", "patient", target]).replace({"structure": {"": None}}).dropna()
    rows = []
    for structure, table in located.groupby("structure"):
        values = table[target]
        groups = patient_groups(list(table["patient"]))
        replicates = np.array([values[groups != group].mean() for group in np.unique(groups)])
        mean = values.mean()
        # Each end of the t interval moves out by as much as the most extreme patient moves the mean that way.
        margin = Estimate(mean, replicates).margin
        pulls = mean - replicates
        ends = [mean - (margin - pulls.min(initial=0)), mean + (margin + pulls.max(initial=0))]
        low, high = np.clip(ends, *describe_target(target).limits)
        rows.append((structure, len(table), table["patient"].nunique(), mean, low, high))
    return pd.DataFrame(rows, columns=["structure", "lesions", "patients", "mean", "low", "high"])
