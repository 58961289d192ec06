"""The AUROCs with which measures find false lesions or poor cases, all on the same items, and their gains over size."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnunet_unc.metrics.concordance import concordance
from nnunet_unc.metrics.intervals import Estimate, Jackknife
from nnunet_unc.metrics.measure import Scale
from nnunet_unc.metrics.table import AUROC_PREDICTORS, MEASURES, SIZE_BASELINES


@dataclass(frozen=True)
class Discrimination:
    """How well the `AUROC_PREDICTORS` of one scale order its items by their errors.

    Attributes:
        predictors: those that any item has, in the order of the table.
        n_lacking: the number of items that lack each predictor, if any do.
        n_compared: the number of items that have all of them. Every AUROC is computed on these.
        n_left_out: the number of the other items.
        estimates: the rows of metrics.csv by name.
    """

    predictors: tuple[str, ...]
    n_lacking: Mapping[str, int]
    n_compared: int
    n_left_out: int
    estimates: Mapping[str, Estimate]


def discriminate(
    scale: Scale, items: Mapping[str, np.ndarray], errors: np.ndarray, cases: np.ndarray, jackknife: Jackknife
) -> Discrimination:
    """Estimate each predictor's AUROC, and its paired difference from that of size.

    Args:
        items: the columns (items,) of lesions or cases.
        errors: (items,) from 0 to 1. An item with NaN is not counted at all.
        cases: (items,) the position of each item's case.
    """
    counted = ~np.isnan(errors)
    has = {name: counted & ~np.isnan(items[name]) for name in AUROC_PREDICTORS[scale] if name in items}
    predictors = tuple(name for name in has if has[name].any())
    compared = np.logical_and.reduce([counted, *(has[name] for name in predictors)])
    aurocs = {}
    for name in predictors:
        uncertainty = MEASURES[name].uncertainty_sign[scale] * items[name][compared]
        aurocs[name] = concordance(uncertainty, errors[compared], jackknife.samples(cases[compared]))

    size = SIZE_BASELINES[scale]
    samples = {f"auroc_{scale}_{name}": values for name, values in aurocs.items()}
    samples |= {f"auroc_{scale}_{name}_minus_size": aurocs[name] - aurocs[size] for name in predictors if name != size}
    estimates: dict[str, Estimate] = {name: MEASURES[name].estimate(values) for name, values in samples.items()}
    n_compared = int(compared.sum())
    n_left_out = int(counted.sum()) - n_compared
    estimates[f"auroc_{scale}_compared"] = Estimate.exact(n_compared)
    estimates[f"auroc_{scale}_left_out"] = Estimate.exact(n_left_out)
    n_lacking = {name: count for name in predictors if (count := int((counted & ~has[name]).sum()))}
    return Discrimination(predictors, n_lacking, n_compared, n_left_out, estimates)
