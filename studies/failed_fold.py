"""How often is a healthy fold named as failed, and how often is a failed one missed?

Random sets of a result's cases are judged as they are, and again with the first fold's Dice with the others set to 0.
"""

import argparse
from pathlib import Path

import numpy as np
from paired import print_table
from scipy.spatial.distance import squareform

from nnunet_unc import open_result
from nnunet_unc.uncertainty.fold_agreement import outlying_folds

SIZES = (2, 5, 10, 20, 50)


def share_named(dice: np.ndarray, size: int, draws: int) -> str:
    """Format the share of random sets of `size` cases in which a fold is named. `dice` is (cases, folds, folds)."""
    rng, folds = np.random.default_rng(0), [f"fold {number}" for number in range(dice.shape[1])]
    named = [bool(outlying_folds(rng.choice(dice, size, replace=False), folds)) for _ in range(draws)]
    return f"{np.mean(named):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path, help="a result of at least three healthy folds")
    parser.add_argument("--draws", type=int, default=2000)
    arguments = parser.parse_args()
    result = open_result(arguments.result)
    triangles = [result.record(case).group_dice[result.labels[0]] for case in result.cases]
    healthy = np.array([1 - squareform(1 - np.array(triangle)) for triangle in triangles])
    failed = healthy.copy()
    failed[:, 0, 1:] = failed[:, 1:, 0] = 0
    models = {"healthy": healthy, "one fold failed": failed}
    rows = {name: {f"{n} cases": share_named(dice, n, arguments.draws) for n in SIZES} for name, dice in models.items()}
    print_table("a fold is named", rows)


if __name__ == "__main__":
    main()
