"""Does `calibrate` do harm? Simulated patients, whose true probabilities are known.

A voxel belongs to the lesion with probability expit(z). Patients differ in their lesion load, and each leans one way.
Each of five folds says expit(scale * (z + shift + its own error)).
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
from calibration_resampling import HEADER, SIZES, Scored, markdown_rows, resample
from scipy.special import expit, ndtr, ndtri

FOLDS = 5
LEAN = 0.1
"""The share of the variance of a voxel's outcome that all voxels of a patient have in common."""


@dataclass(frozen=True)
class Model:
    """How the folds' logits differ from the true ones."""

    scale: float = 1
    shift: float = 0
    fold_error: float = 0


MODELS = {
    "perfect": Model(),
    "slightly overconfident": Model(scale=1.3, fold_error=0.5),
    "overconfident": Model(scale=2.5, fold_error=1),
    "too large": Model(scale=1.5, shift=1.5, fold_error=0.5),
    "noisy folds": Model(scale=1.5, fold_error=2),
}


def patient(model: Model, rng: np.random.Generator, voxels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the folds' logits (folds, 1, 1, voxels) and the reference (1, 1, voxels), of about so many voxels."""
    count = 50 + int(voxels * rng.lognormal(0, 0.8))
    background = -4 * np.log1p(rng.random(count) * np.expm1(3))  # from -12 to 0, and denser far from the lesion
    z = np.where(rng.random(count) < 0.1, rng.uniform(0, 8, count), background)
    truth = rng.random(count) < ndtr((ndtri(expit(z)) - np.sqrt(LEAN) * rng.normal()) / np.sqrt(1 - LEAN))
    logits = model.scale * (z + model.shift + model.fold_error * rng.normal(size=(FOLDS, count)))
    return logits.astype(np.float32)[:, None, None], truth[None, None]


def simulate(
    model: Model, *, out_of_fold: bool, sizes: tuple[int, ...] = SIZES, repeats: int, pool: int, voxels: int
) -> pd.DataFrame:
    """Draw cohorts from a pool of patients, and score each fit on the ensemble's predictions for as many others."""
    rng = np.random.default_rng(0)
    patients = []
    test = []
    for _ in range(pool):
        logits, truth = patient(model, rng, voxels)
        patients.append(Scored.of(expit(logits[0]) if out_of_fold else expit(logits).mean(axis=0), None, truth))
        logits, truth = patient(model, rng, voxels)
        test.append(Scored.of(expit(logits).mean(axis=0), expit(logits.mean(axis=0)) if out_of_fold else None, truth))
    return resample(patients, sum(test), out_of_fold=out_of_fold, sizes=sizes, repeats=repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50)
    repeats = parser.parse_args().repeats
    for out_of_fold in (False, True):
        print("\nOut of fold\n" if out_of_fold else "Held out\n", HEADER, sep="\n")
        for name, model in MODELS.items():
            rows = simulate(model, out_of_fold=out_of_fold, repeats=repeats, pool=400, voxels=8000)
            print(markdown_rows(name, rows), flush=True)


if __name__ == "__main__":
    main()
