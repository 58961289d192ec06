"""Do the conformal bounds hold? Halve a result's cases many times, `calibrate` on one half and `apply` to the other."""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk

import nnunet_unc


def subset(result: Path, cases: list[str], folder: Path) -> Path:
    """A result folder that lists only some cases. A case without its record in members/ is not there."""
    run = json.loads((result / "run.json").read_text())
    records = {f"{case}{ending}" for case in set(run["cases"]) - set(cases) for ending in (".json", ".npz")}
    shutil.copytree(result, folder, ignore=lambda *_: {*records, "run.json"}, copy_function=os.link)
    (folder / "run.json").write_text(json.dumps(run | {"cases": cases}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="of held-out 3D cases with exclusive labels")
    parser.add_argument("reference", type=Path)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--level", type=float, default=0.9)
    arguments = parser.parse_args()
    result, rng, rows = arguments.result, np.random.default_rng(0), []
    dataset, cases = (
        json.loads((result / "dataset.json").read_text()),
        json.loads((result / "run.json").read_text())["cases"],
    )
    for split in range(arguments.splits):
        fit, new = (sorted(half.tolist()) for half in np.array_split(rng.permutation(cases), 2))
        with tempfile.TemporaryDirectory(dir=result.parent) as name:
            work = Path(name)
            nnunet_unc.calibrate(
                subset(result, fit, work / "fit"), arguments.reference, work / "c.json", level=arguments.level
            )
            nnunet_unc.apply(subset(result, new, work / "new"), work / "out", calibration=work / "c.json")
            for row in pd.read_csv(work / "out/cases.csv", dtype={"case": str}).itertuples():
                file = f"{row.case}{dataset['file_ending']}"
                reference, generous = (
                    sitk.ReadImage(arguments.reference / file),
                    sitk.ReadImage(work / "out/generous" / row.label / file),
                )
                truth = sitk.GetArrayFromImage(reference) == dataset["labels"][row.label]
                volume = truth.sum() * np.prod(reference.GetSpacing()) / 1000
                covered = row.volume_low_ml - 1e-9 <= volume <= row.volume_high_ml + 1e-9
                width = (row.volume_high_ml - row.volume_low_ml) / volume
                rows.append((row.label, split, covered, width, sitk.GetArrayFromImage(generous)[truth].mean()))
    table = pd.DataFrame(rows, columns=["label", "split", "volume covered", "width / volume", "within generous mask"])
    print(table.groupby(["label", "split"]).mean().groupby("label").agg(["mean", "sem"]).round(3).to_string())


if __name__ == "__main__":
    main()
