"""The concordance index (Harrell's C), which is the AUROC for errors of any size."""

from collections.abc import Iterable

import numpy as np

from nnunet_unc.metrics.additive import ratio
from nnunet_unc.metrics.retention import Retention

_DECIMALS = 9
"""Values are rounded to so many, so that rounding noise does not break a tie."""
_BLOCK = 256
"""So many items are paired with all others at once."""


def concordance(uncertainty: np.ndarray, errors: np.ndarray, samples: Iterable[np.ndarray]) -> np.ndarray:
    """Compute the share of pairs with unequal errors in which the item with the larger error is the more uncertain.

    A tie in uncertainty counts half. For errors of 0 or 1, this is the AUROC.

    Args:
        uncertainty, errors: (items,) without NaN.
        samples: booleans (items,) that choose the items of each sample.

    Returns:
        The share (samples,), which is NaN for a sample whose errors are all equal.
    """
    if np.isin(errors, (0, 1)).all():  # sorting is enough, and lesions are too many to pair
        return np.array([ranking.auroc for ranking in Retention.of_samples(uncertainty, errors, samples)])
    uncertainty = uncertainty.round(_DECIMALS)
    errors = errors.round(_DECIMALS)
    kept = np.array(list(samples), float)
    concordant = np.zeros(len(kept))
    pairs = np.zeros(len(kept))
    for start in range(0, len(errors), _BLOCK):
        block = slice(start, start + _BLOCK)
        is_worse = errors[block, None] > errors
        credit = is_worse * (1 + np.sign(uncertainty[block, None] - uncertainty)) / 2
        concordant += ((kept[:, block] @ credit) * kept).sum(axis=1)
        pairs += ((kept[:, block] @ is_worse) * kept).sum(axis=1)
    return ratio(concordant, pairs)
