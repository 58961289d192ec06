"""How closely one result folder follows another, such as --fast the full computation, or bf16 fp32.

    python benchmarks/agreement.py EXACT OTHER

Voxels and lesions are pooled over the cases of OTHER. Variances count where the exact mean exceeds 0.01, and each exact
lesion is paired with the one that overlaps it most.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

from nnunet_unc import open_result
from nnunet_unc.lesions.components import Overlaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs=2, type=Path)
    runs = [open_result(folder) for folder in parser.parse_args().folders]
    shared, voxels, lesions, variances, lsu = 0, 0, 0, [], []
    for name in runs[1].cases:
        cases = [run.case(name) for run in runs]
        for label in runs[0].labels:
            counted = cases[0].map("probability", label) > 0.01
            variances.append([case.map("variance", label)[counted] for case in cases])
            exact, other = (case.assessment(label).lesions for case in cases)
            overlaps = Overlaps.between(exact.components, other.components)
            shared, lesions = shared + overlaps.shared.sum(), lesions + len(exact.table)
            voxels += len(exact.components.indices) + len(other.components.indices)
            partners = dict(
                np.c_[overlaps.predicted_index, overlaps.reference_index][np.argsort(overlaps.shared)].tolist()
            )
            lsu += [(exact.table["lsu"].iloc[a], other.table["lsu"].iloc[b]) for a, b in partners.items()]
    exact, other = np.concatenate(variances, axis=1)
    print(
        f"mask Dice {2 * shared / voxels:.4f}, variance correlation {np.corrcoef(exact, other)[0, 1]:.4f} and ratio "
        f"{other.sum() / exact.sum():.3f}, LSU Spearman {stats.spearmanr(lsu).statistic:.4f} "
        f"({len(lsu)} of {lesions} lesions paired)"
    )


if __name__ == "__main__":
    main()
